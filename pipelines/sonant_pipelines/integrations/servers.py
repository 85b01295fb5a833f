"""Runs the Prefect and MLflow servers on loopback, unless external ones are configured."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

from sonant.errors import SonantError
from sonant.utils.console import log_message
from sonant_pipelines.integrations.mlflow.tracking import (
    connect_mlflow,
    get_external_tracking_uri,
    get_tracking_uri,
    redact_credentials,
)
from sonant_pipelines.project import layout
from sonant_pipelines.runtime.supervisor import run_supervised

HOST = "127.0.0.1"

MLFLOW_PORT_VARIABLE = "SONANT_MLFLOW_PORT"

STARTUP_TIMEOUT_S = 180

PREFECT_RESTART_TIMEOUT_S = 60


def get_mlflow_ui_url() -> str:
    if get_external_tracking_uri().startswith("http"):
        return redact_credentials(get_external_tracking_uri()).rstrip("/")
    return f"http://{HOST}:{os.environ.get(MLFLOW_PORT_VARIABLE, 5000)}"


@contextmanager
def run_mlflow_server(port: int) -> Iterator[str]:
    if get_external_tracking_uri().startswith("http"):
        yield get_mlflow_ui_url()
        return
    os.environ[MLFLOW_PORT_VARIABLE] = str(port := _require_free_port(port, "--mlflow-port"))
    with connect_mlflow():  # creates or relocates the embedded store
        env = {
            "MLFLOW_BACKEND_STORE_URI": get_tracking_uri(),
            "MLFLOW_ENABLE_AI_GATEWAY": "false",  # would proxy any client's requests to other hosts
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # spawns several unused processes
        }
    options = ["--workers=1", "--no-serve-artifacts", f"--host={HOST}", f"--port={port}"]
    with _run_server(["mlflow", "server", *options], env, f"{get_mlflow_ui_url()}/health"):
        yield get_mlflow_ui_url()


@contextmanager
def run_prefect_server(port: int = 0, ui: bool = True) -> Iterator[str]:
    """Yield the UI URL, with this process and its children configured as clients. Port 0 selects any."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    if api_url := get_current_settings().api.url:
        wait_for_prefect()
        yield redact_credentials(get_current_settings().ui_url or api_url)
        return
    port = _require_free_port(port, "--prefect-port")
    address = f"http://{HOST}:{port}"
    env = {
        "PREFECT_API_URL": (api := f"{address}/api"),
        # The defaults let any page in the user's browser call the API, and so execute code.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    options = [f"--host={HOST}", f"--port={port}", "--ui" if ui else "--no-ui"]
    with (
        _run_server(["prefect", "server", "start", *options], env, f"{api}/health"),
        temporary_settings({PREFECT_API_URL: api}),
    ):
        try:
            yield address
        finally:
            EventsWorker.drain_all()
            APILogWorker.drain_all()


def wait_for_prefect() -> None:
    """Wait up to `PREFECT_RESTART_TIMEOUT_S` for the configured Prefect server, which may be restarting."""
    from prefect import get_client

    deadline, is_first_attempt = time.monotonic() + PREFECT_RESTART_TIMEOUT_S, True
    with get_client(sync_client=True) as client:
        while error := client.api_healthcheck():
            message = redact_credentials(f"Prefect at {client.api_url} cannot be reached: {error}")
            if time.monotonic() > deadline:
                raise SonantError(message)
            if is_first_attempt:
                log_message(f"{message}. Retrying for {PREFECT_RESTART_TIMEOUT_S} s.")
            is_first_attempt = False
            time.sleep(1)


def _require_free_port(port: int, option: str) -> int:
    try:
        with socket.create_server((HOST, port)) as server:
            return server.getsockname()[1]
    except OSError as error:
        raise SonantError(f"port {port} is in use. Set another with {option}.") from error


@contextmanager
def _run_server(command: list[str], env: dict[str, str], health_url: str) -> Iterator[None]:
    layout.LOGS.mkdir(parents=True, exist_ok=True)
    log_path, deadline = layout.LOGS / f"{command[0]}.log", time.monotonic() + STARTUP_TIMEOUT_S
    with (
        log_path.open("w") as file,
        run_supervised(*command, env=env, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        while not _is_healthy(health_url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SonantError(f"the {command[0]} server did not start; see {log_path}")
            time.sleep(0.2)
        yield


def _is_healthy(url: str) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
        return True
    return False
