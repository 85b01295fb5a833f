"""Runs a Ray node with token authentication and no connections outside the cluster."""

import os
import sys
from pathlib import Path

from sonant.errors import SonantError
from sonant_pipelines.integrations.ray.cluster import (
    RAY_ENVIRONMENT,
    create_isolated_home,
    create_ray_temp_directory,
    get_network_interface,
)
from sonant_pipelines.runtime.supervisor import run_supervised

MIN_TOKEN_LENGTH = 16


def run_node(ip: str, join: str | None, port: int, options: list[str]) -> int:
    """Block until Ray exits, and return its exit status."""
    if len(os.environ.get("RAY_AUTH_TOKEN", "")) < MIN_TOKEN_LENGTH:
        raise SonantError(
            "a Ray node executes code for any client, so set RAY_AUTH_TOKEN to the same secret of at "
            f"least {MIN_TOKEN_LENGTH} characters on every node. `openssl rand -hex 32` generates one."
        )
    get_network_interface(ip)
    role = [f"--address={join}"] if join else ["--head", f"--port={port}", "--include-dashboard=false"]
    command = ["start", "--block", "--disable-usage-stats", f"--node-ip-address={ip}", *role, *options]
    with create_ray_temp_directory() as temp_directory:
        env = RAY_ENVIRONMENT | create_isolated_home(Path(temp_directory))
        env |= {"RAY_AUTH_MODE": "token", "RAY_TMPDIR": temp_directory}
        with run_supervised(__name__, ip, *command, env=env) as process:
            return process.wait()


def _start_ray(ip: str, arguments: list[str]) -> None:
    """Run `ray start` without its IP detection, which connects a socket to a public DNS server."""
    from ray._private import services
    from ray.scripts.scripts import cli

    services.node_ip_address_from_perspective = lambda address=None: ip
    # Set after import, as `ray start` would reject it. It disables IP detection in the child processes.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    cli(arguments)


if __name__ == "__main__":
    _start_ray(sys.argv[1], sys.argv[2:])
