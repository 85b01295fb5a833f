"""ASGI middleware: authentication, admission, body limits, the version header and request metrics."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sonant.serving.errors import CLIENT_CLOSED_REQUEST, ApiError
from sonant.serving.service import TranscriptionService
from sonant.serving.settings import API_KEY_VARIABLE, is_loopback

PUBLIC_PATHS = ("/", "/health", "/ping")

# Browsers cannot set headers on a WebSocket, so they offer this subprotocol, followed by the key in hex.
KEY_SUBPROTOCOL_PREFIX = "bearer."

# A JSON body is parsed in memory, which takes twice its size.
MAX_INVOCATIONS_MB = 210

DRAIN_TIMEOUT_S = 10

_RESPONSE_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


class _Exchange:
    """Wraps the `receive` and `send` callables of one request."""

    def __init__(self, service: TranscriptionService, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send, self._settings = receive, send, service.settings
        self.status: int | None = None
        # The version is fixed here, so that the header names the model that computes the response.
        model = scope.setdefault("state", {})["model"] = service.model
        self._version = quote(model.version, safe="/@").encode()
        self._is_uploading, self._byte_count = scope.get("method") == "POST", 0
        self._limit_mb, self._limit_source = service.settings.max_body_mb, "--max-body-mb"
        if scope["path"] == "/invocations" and self._limit_mb > MAX_INVOCATIONS_MB:
            self._limit_mb, self._limit_source = MAX_INVOCATIONS_MB, "use /v1/audio/transcriptions instead"

    def require_body_size(self, byte_count: int) -> None:
        if byte_count > self._limit_mb * 1e6:
            raise ApiError(413, f"the body exceeds the limit of {self._limit_mb:g} MB ({self._limit_source})")

    async def receive(self) -> Message:
        if not self._is_uploading:
            return await self._receive()
        try:
            async with asyncio.timeout(self._settings.idle_timeout_s):
                message = await self._receive_body()
        except TimeoutError as error:
            self._is_uploading = False
            raise ApiError(408, f"no data arrived for {self._settings.idle_timeout_s:g} s") from error
        if message["type"] == "http.disconnect":
            raise ApiError(CLIENT_CLOSED_REQUEST, "the client disconnected")
        self._byte_count += len(message.get("body", b""))
        self.require_body_size(self._byte_count)
        return message

    async def _receive_body(self) -> Message:
        message = await self._receive()
        self._is_uploading = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] in _RESPONSE_STARTS:
            self.status = message.get("status", 101)
            message["headers"] = [*(message.get("headers") or ()), (b"x-model-version", self._version)]
        if message["type"] == "http.response.body" and self._is_uploading and not message.get("more_body"):
            # Closing a socket with unread data resets it, and the client would never see this error response.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_TIMEOUT_S):
                    while self._is_uploading:
                        await self._receive_body()
            message = {"type": "http.response.body"}
        timeout_s = self._settings.idle_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self._send(message)
        except TimeoutError as error:
            raise ApiError(408, f"the client read no data for {timeout_s:g} s") from error


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: TranscriptionService) -> None:
        self._app, self._service, self._active_count = app, service, 0
        service.metrics.active_requests.set_function(lambda: self._active_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        exchange, start_time = _Exchange(self._service, scope, receive, send), time.monotonic()
        try:
            await self._handle_request(scope, exchange)
        except Exception as error:
            if not isinstance(error, ApiError):
                logging.getLogger("uvicorn.error").exception("Request to %r failed", scope["path"])
                error = ApiError(500, "internal error; see the server's log")
            if exchange.status is None:
                await error.to_response(scope["path"])(scope, exchange.receive, exchange.send)
        finally:
            del scope["state"]["model"]  # an idle connection retains its scope
            # Requests that were refused before routing share a label, so that label values are bounded.
            route, metrics = getattr(scope.get("route"), "path", "none"), self._service.metrics
            metrics.requests.labels(route, exchange.status or CLIENT_CLOSED_REQUEST).inc()
            metrics.request_duration.labels(route).observe(time.monotonic() - start_time)

    async def _handle_request(self, scope: Scope, exchange: _Exchange) -> None:
        headers, limit = Headers(scope=scope), self._service.settings.max_queue
        if is_protected := scope["path"] not in PUBLIC_PATHS:
            _authorize_request(scope, headers, self._service.settings.api_key)
        exchange.require_body_size(int(headers.get("content-length", 0)))
        is_job = is_protected and (scope["type"] == "websocket" or scope["method"] == "POST")
        if is_job and self._active_count >= limit:
            raise ApiError(429, f"the queue is full: {limit} request(s) are in progress (--max-queue)")
        self._active_count += is_job
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            self._active_count -= is_job


def _authorize_request(scope: Scope, headers: Headers, api_key: str) -> None:
    if not api_key:
        # Any web page can make the user's browser post forms and open WebSockets to loopback.
        with suppress(ValueError):
            if "origin" not in headers or is_loopback(urlsplit(headers["origin"]).hostname):
                return
        raise ApiError(403, f"a page from another origin requires a server with {API_KEY_VARIABLE} set")
    scheme, _, token = headers.get("authorization", "").partition(" ")
    pairs = [
        (offered, KEY_SUBPROTOCOL_PREFIX + api_key.encode().hex())
        for offered in scope.get("subprotocols", ())
    ]
    pairs += [(token.strip(), api_key)] if scheme.lower() == "bearer" else []
    if not any(
        secrets.compare_digest(provided.encode("latin-1"), expected.encode()) for provided, expected in pairs
    ):
        raise ApiError(401, "the API key is missing or incorrect; send `Authorization: Bearer KEY`")
