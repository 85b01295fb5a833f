"""Connects to the Ray cluster at RAY_ADDRESS, or starts a local one on loopback, without telemetry."""

import os
import site
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import psutil

from sonant.errors import SonantError
from sonant.training.settings import ComputeSettings
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_release
from sonant_pipelines.runtime import telemetry

# Ray reads these at import time.
RAY_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, workers would each build an environment
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # Ray reports even that reporting is disabled
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_BACKEND_LOG_LEVEL": "error",
}

CONNECT_TIMEOUT_S = 10

_INIT_OPTIONS = {"logging_level": "error", "log_to_driver": False}


def get_cluster_address() -> str:
    return os.environ.get("RAY_ADDRESS", "")


def get_local_device(compute: ComputeSettings) -> Literal["auto", "cpu", "cuda"]:
    """On a cluster, `cuda` applies to the workers: the driver may have no GPU."""
    return "auto" if get_cluster_address() and compute.device == "cuda" else compute.device


@contextmanager
def connect_cluster(workers: int = 1) -> Iterator[None]:
    """Enter before Ray is first imported. A local cluster has at least one CPU per worker."""
    telemetry.disable_telemetry()
    os.environ.update(RAY_ENVIRONMENT)
    with _join_cluster(get_cluster_address()) if get_cluster_address() else _start_local_cluster(workers):
        import ray

        try:
            yield
        finally:
            ray.shutdown()


def get_node_capacities(resource: str) -> list[int]:
    """Amount of `resource` (`CPU` or `GPU`) on each live node that has any."""
    import ray

    return [
        size for node in ray.nodes() if node["Alive"] and (size := int(node["Resources"].get(resource, 0)))
    ]


def make_worker_initializer() -> Callable[[], None]:
    """Return a function that checks a worker's code version and changes to the project directory."""
    project, release = Path.cwd(), hash_release()

    def initialize_worker() -> None:
        telemetry.disable_telemetry()
        node = f"the Ray node {socket.gethostname()}"
        if not (project / layout.PARAMS).exists():
            raise SonantError(f"{node} cannot access {project}. Mount it at that path on every node.")
        if hash_release() != release:
            raise SonantError(f"{node} has different Sonant code than the driver. Install the same version.")
        os.chdir(project)

    return initialize_worker


def get_network_interface(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if address in (entry.address for entry in addresses):
            return name
    raise SonantError(f"no network interface of this machine has the address {address}")


def create_isolated_home(directory: Path) -> dict[str, str]:
    """Return its environment. Only this file in HOME stops Ray from probing cloud-metadata addresses."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache_home = os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache")
    return {"HOME": str(directory), "XDG_CACHE_HOME": cache_home, "PYTHONUSERBASE": site.getuserbase()}


def create_ray_temp_directory() -> tempfile.TemporaryDirectory[str]:
    """Use /tmp, since Ray's Unix socket paths have a length limit."""
    return tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)


@contextmanager
def _start_local_cluster(workers: int) -> Iterator[None]:
    import torch

    # Despite its name, this keeps Ray on 127.0.0.1 on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    cpus, home = max(workers, torch.get_num_threads()), str(Path.home())
    with create_ray_temp_directory() as temp_directory:
        os.environ.update(create_isolated_home(Path(temp_directory)))
        try:
            import ray

            ray.init(
                "local", num_cpus=cpus, include_dashboard=False, _temp_dir=temp_directory, **_INIT_OPTIONS
            )
        finally:
            os.environ["HOME"] = home
        yield


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    if "://" in address:
        raise SonantError(f"RAY_ADDRESS is {address}. Run on a node of the cluster, with HOST:PORT or auto.")
    if "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    try:
        if address != "auto":  # Ray would retry for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), CONNECT_TIMEOUT_S).close()
        ray.init(address, **_INIT_OPTIONS)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SonantError(
            f"cannot join the Ray cluster at {address}: {error}. "
            "Check that its head node is running, and that RAY_AUTH_TOKEN is the cluster's token."
        ) from error
    yield
