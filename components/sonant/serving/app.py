"""The FastAPI application, and the process that serves it."""

import errno
import socket
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from sonant.errors import SonantError
from sonant.serving import invocations, live_stream, transcriptions
from sonant.serving.errors import ApiError
from sonant.serving.middleware import RequestMiddleware
from sonant.serving.service import ModelSource, TranscriptionService
from sonant.serving.settings import ServerSettings

PAGE_PATH = Path(__file__).with_name("data") / "index.html"

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)

SHUTDOWN_TIMEOUT_S = 10

router = APIRouter()


@router.get("/")
def get_page() -> HTMLResponse:
    return HTMLResponse(PAGE_PATH.read_bytes(), headers={"Content-Security-Policy": PAGE_POLICY})


@router.get("/health")
async def get_health(request: Request) -> dict[str, str]:
    """The port opens only after the warm-up, so a response means that the model is ready."""
    return {"status": "ok", "model_version": request.state.model.version}


@router.get("/ping")
async def answer_ping() -> Response:
    return Response("\n", media_type="application/json")


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    return Response(
        generate_latest(request.app.state.service.metrics.registry), media_type=CONTENT_TYPE_LATEST
    )


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    model, name = request.state.model, request.app.state.service.source.name
    entry = {"id": name, "object": "model", "created": model.loaded_at, "owned_by": "sonant"}
    return {"object": "list", "data": [entry | {"version": model.version}]}


def create_server(service: TranscriptionService) -> uvicorn.Server:
    # FastAPI's documentation pages load scripts from a CDN.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.state.service = service
    for routes in router, transcriptions.router, invocations.router, live_stream.router:
        app.include_router(routes)
    app.add_middleware(RequestMiddleware, service=service)

    @app.exception_handler(HTTPException)
    async def format_http_error(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, error.detail).to_response(request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    config = uvicorn.Config(
        app,
        service.settings.host,
        service.settings.port,
        lifespan="off",
        access_log=False,
        timeout_keep_alive=75,  # longer than clients' own, so that none reuses a connection as it closes
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        ws_max_size=live_stream.MAX_MESSAGE_BYTES,
        ws_ping_interval=None,  # a pong would wait behind the backlog; `idle_timeout_s` finds dead clients
        ws_per_message_deflate=False,
    )
    return uvicorn.Server(config)


def run_server(source: ModelSource, settings: ServerSettings) -> None:
    """Load and warm up the model, then serve until SIGINT or SIGTERM."""
    _require_free_address(settings)
    loaded: Future[TranscriptionService] = Future()
    stop = threading.Event()

    # One thread loads every version: a later thread would inherit the inference workers' torch thread count.
    def load_versions() -> None:
        try:
            loaded.set_result(service := TranscriptionService(source, settings))
        except Exception as error:
            loaded.set_exception(error)
        else:
            service.follow_source(stop)

    threading.Thread(target=load_versions, name="model-loader", daemon=True).start()
    try:
        create_server(loaded.result()).run()
    finally:
        stop.set()


def _require_free_address(settings: ServerSettings) -> None:
    """Fail before the model is loaded."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened: {error.strerror}"
        raise SonantError(f"port {settings.port} {reason}. Set another with --port.") from error
