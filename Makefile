PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install run test drills lint gpu-check

# Named by path because make looks a plain command up in the PATH that it was started with.
run: install
	.venv/bin/dvc repro

test: install
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

drills: install
	.venv/bin/pytest -m drill tests/pipeline

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The packages that a machine with torch and transformers may lack, for its Python version.
GPU_CHECK_PACKAGES = pydantic pydantic-core annotated-types typing-inspection rapidfuzz soundfile cffi pycparser \
    soxr xxhash threadpoolctl sentencepiece
GPU_CHECK_PYTHON ?= 3.12
AN4 ?= ../shared/data/an4
LIBRISPEECH ?= ../shared/data/librispeech/dev-clean-sample

gpu-check: install
	rm -rf dist/site
	.venv/bin/uv pip freeze -p .venv/bin/python --exclude-editable | .venv/bin/uv pip install -q -p .venv/bin/python \
	    --constraint - --target dist/site --no-deps --no-build --python-version $(GPU_CHECK_PYTHON) \
	    --python-platform x86_64-manylinux_2_28 $(GPU_CHECK_PACKAGES)
	.venv/bin/python benchmarks/gpu_check/pack.py "$(AN4)" "$(LIBRISPEECH)" dist/site dist/gpu-check.tar.gz

install: .venv/.installed

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/.installed: pyproject.toml uv.lock | .venv/bin/uv
	.venv/bin/uv sync --frozen --python .venv/bin/python
	touch $@
