"""Request errors, in the format that the clients of each route parse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from sonant.errors import SonantError

CLIENT_CLOSED_REQUEST = 499  # nginx's convention; it appears only in the metrics

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_MLFLOW_ERROR_CODES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 429: "REQUEST_LIMIT_EXCEEDED"}


class ApiError(SonantError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param

    def to_openai_error(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": None}}

    def to_response(self, path: str) -> JSONResponse:
        body = self.to_openai_error()
        if path == "/invocations":
            default_code = "INTERNAL_ERROR" if self.status >= 500 else "INVALID_PARAMETER_VALUE"
            body = {"error_code": _MLFLOW_ERROR_CODES.get(self.status, default_code), "message": self.message}
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def make_parameter_error(param: str, reason: object) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param)


@contextmanager
def attribute_errors_to(param: str) -> Iterator[None]:
    """Convert a `SonantError` to status 400 for `param`."""
    try:
        yield
    except ApiError:
        raise
    except SonantError as error:
        raise make_parameter_error(param, error) from error


def convert_validation_error(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    is_unknown = first["type"] == "extra_forbidden"
    reason = "this server does not support this parameter" if is_unknown else first["msg"]
    return make_parameter_error(str(first["loc"][0])[:100], reason)
