"""`sonant serve`."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from sonant.serving.settings import API_KEY_VARIABLE, ServerSettings
from sonant_pipelines.commands.options import DeviceOption, PrecisionOption
from sonant_pipelines.commands.transcribe import MODEL_HELP


def serve(
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} Default: this project's champion.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = ServerSettings.port,
    host: Annotated[
        str, Option(help=f"An address other than loopback requires an API key in {API_KEY_VARIABLE}.")
    ] = ServerSettings.host,
    max_body_mb: Annotated[
        float, Option(help="A larger request body gets status 413.")
    ] = ServerSettings.max_body_mb,
    max_duration_s: Annotated[
        float, Option(help="More audio in a request or stream gets status 413.")
    ] = ServerSettings.max_duration_s,
    max_queue: Annotated[
        int, Option(help="Requests and streams in progress. Further ones get status 429.")
    ] = ServerSettings.max_queue,
    idle_timeout_s: Annotated[
        float, Option(help="Ends an upload or stream whose client sends nothing.")
    ] = ServerSettings.idle_timeout_s,
    language: Annotated[str | None, Option(help="The language of requests that set none.")] = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Serve a model over HTTP and WebSocket until Ctrl-C, following promotions and rollbacks."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    settings = ServerSettings(host, port, api_key, max_body_mb, max_duration_s, max_queue, idle_timeout_s)
    from sonant.inference.recognizer import Recognizer
    from sonant.serving.app import run_server
    from sonant.serving.service import ModelSource
    from sonant_pipelines.integrations.mlflow.versions import resolve_version
    from sonant_pipelines.project.run_lock import load_effective_params
    from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
    from sonant_pipelines.runtime.signals import install_interrupt_handlers

    reference = model or f"models:/{load_effective_params().registry.name}@champion"
    registry_uri = re.fullmatch(r"models:/([^/@]+)[/@].+", reference)
    path = Path(reference).expanduser()
    # Responses carry the name, so it omits the parents of a directory.
    name = registry_uri[1] if registry_uri else path.resolve().name if path.exists() else reference

    def load_version(version: str) -> Recognizer:
        return Recognizer.load(
            f"models:/{name}/{version}" if registry_uri else reference, device, precision=precision
        )

    get_version = partial(resolve_version, reference) if registry_uri else lambda: name
    source = ModelSource(name, get_version, load_version, DEMO_DIRECTORY / "dev" / "lee-00.opus", language)
    install_interrupt_handlers()
    with suppress(KeyboardInterrupt):
        run_server(source, settings)
