"""Runs the services of compose.yaml as local processes on loopback, without Docker."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from sonant_pipelines.runtime import telemetry

COMPOSE_FILE = Path(__file__).with_name("compose.yaml")
PATH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
POSTGRES_PORT = 54329  # avoids a system server on the default port
START_TIMEOUT_S, STOP_TIMEOUT_S = 180, 5


def make_isolated_env(home: Path) -> dict[str, str]:
    """Inherits only PATH, so that child processes cannot use the caller's servers or credentials."""
    return {"PATH": PATH, "HOME": str(home), "LANG": "C.UTF-8"}


@contextmanager
def run_stack(directory: Path, passwords: dict[str, str]) -> Iterator[None]:
    """Run the default services, with their logs and disposable data in `directory`."""
    compose = _load_local_compose(directory, passwords)
    services = {name: service for name, service in compose["services"].items() if "profiles" not in service}
    _require_programs_and_ports(services)
    order = TopologicalSorter({name: service.get("depends_on", ()) for name, service in services.items()})
    with ExitStack() as stack:
        for name in order.static_order():
            print(f"starting {name}", file=sys.stderr)
            service, log_path = services[name], directory / f"{name}.log"
            env = make_isolated_env(directory) | telemetry.OPT_OUT_ENVIRONMENT | service["environment"]
            env["PGPORT"] = str(POSTGRES_PORT)
            if name == "postgres":
                stack.enter_context(
                    _run_postgres(service, compose["configs"]["databases"]["content"], env, log_path)
                )
            else:
                entrypoint = ["weed"] if name == "s3" else []
                stack.enter_context(_run_service([*entrypoint, *service["command"]], service, env, log_path))
        yield


def _load_local_compose(directory: Path, passwords: dict[str, str]) -> dict[str, Any]:
    """Load compose.yaml, interpolate its variables, and map container addresses and paths to local ones."""
    (directory / "s3").mkdir(exist_ok=True)
    mapping = {"0.0.0.0": "127.0.0.1", "//s3:": "//127.0.0.1:", "@postgres/": "@127.0.0.1/"}
    mapping |= {"=/data": f"={directory}/s3", "/home/sonant": str(directory)}
    text = re.sub(
        "|".join(map(re.escape, mapping)), lambda match: mapping[match[0]], COMPOSE_FILE.read_text()
    )
    text = re.sub(r"\$\{\w+:-(.*?)}", r"\1", text)
    text = re.sub(r"\$\{(\w+):\?.*?}", lambda match: passwords[match[1]], text)
    return YAML(typ="safe").load(text)


def _require_programs_and_ports(services: dict[str, Any]) -> None:
    for program in "initdb", "postgres", "pg_isready", "psql", "weed", "wget":
        if not shutil.which(program):
            sys.exit(f"{program} is not in PATH")
    published = [
        int(port.split(":")[1]) for service in services.values() for port in service.get("ports", ())
    ]
    for port in POSTGRES_PORT, *published:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            sys.exit(f"port {port} is in use")


@contextmanager
def _run_postgres(
    service: dict[str, Any], script: str, env: dict[str, str], log_path: Path
) -> Iterator[None]:
    """Initialise and start PostgreSQL as the official image's entrypoint does."""
    data, name, password = log_path.with_name("postgres"), env["POSTGRES_USER"], env["POSTGRES_PASSWORD"]
    env = env | {"PGDATA": f"{data}/data", "PGHOST": "127.0.0.1", "PGUSER": name, "PGPASSWORD": password}
    data.mkdir(mode=0o700)
    (data / "password").write_text(password)
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    if user:
        log_path.parent.chmod(0o711)
        for path in data, data / "password":
            shutil.chown(path, user)
    initdb = ["initdb", f"--username={name}", f"--pwfile={data}/password", "--auth=scram-sha-256"]
    with (
        _run_service(initdb, {}, env, log_path, user),
        _run_service(["postgres", "-k", ""], service, env, log_path, user),
    ):
        psql = ["psql", "--quiet", "--set=ON_ERROR_STOP=1", "postgres"]
        subprocess.run(psql, input=script, text=True, env=env, check=True)
        yield


@contextmanager
def _run_service(
    command: list[str], service: dict[str, Any], env: dict[str, str], log_path: Path, user: str | None = None
) -> Iterator[None]:
    """Start `command` and wait until its health check passes or, without one, it exits with status 0."""
    options: dict[str, Any] = {"env": env, "cwd": log_path.parent, "stderr": subprocess.STDOUT}
    with log_path.open("a") as output:
        process = subprocess.Popen(command, stdout=output, user=user, start_new_session=True, **options)
    try:
        if "healthcheck" in service:
            probe, deadline = service["healthcheck"]["test"][1:], time.monotonic() + START_TIMEOUT_S
            while failed := subprocess.run(probe, stdout=subprocess.DEVNULL, **options).returncode:
                if process.poll() is not None or time.monotonic() > deadline:
                    break
                time.sleep(1)
        else:
            failed = process.wait(START_TIMEOUT_S)
        if failed:
            sys.exit(f"{log_path.read_text()}\n{log_path.stem} did not start")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            os.killpg(process.pid, signal.SIGKILL)
