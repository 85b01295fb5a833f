# Sonant with the versions in uv.lock, for CPU or GPU training, KubeRay, and the services in compose.yaml.
#   docker build --file infra/Dockerfile --tag sonant .
# torch's wheels bundle CUDA, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm AS build
COPY --from=ghcr.io/astral-sh/uv:0.14.0 /uv /usr/local/bin/uv
ENV VIRTUAL_ENV=/opt/sonant UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN --mount=type=cache,target=/root/.cache/uv \
    uv venv "$VIRTUAL_ENV" \
    && uv export --quiet --frozen --no-dev --all-extras --no-emit-project --output-file requirements.txt \
    && uv pip install --no-deps --requirements requirements.txt
COPY README.md LICENSE dvc.yaml ./
COPY components components
COPY pipelines pipelines
RUN --mount=type=cache,target=/root/.cache/uv uv pip install --no-deps .

FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends espeak-ng git \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 sonant \
    && install --directory --owner sonant --group sonant /work
COPY --from=build /opt/sonant /opt/sonant

# GKE mounts NVIDIA's driver under /usr/local/nvidia.
ENV PATH=/opt/sonant/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# KubeRay may start Ray in a login shell, which resets PATH.
RUN echo "PATH=$PATH" > /etc/profile.d/sonant.sh

# Disable telemetry for tools that are started directly, not through Sonant.
ENV DO_NOT_TRACK=1 \
    DVC_NO_ANALYTICS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    ORT_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1

USER 1000:1000
# Without this file, Ray probes cloud-metadata endpoints even when usage statistics are disabled.
RUN echo "{}" > /home/sonant/ray_bootstrap_config.yaml
WORKDIR /work
CMD ["sonant", "--help"]
