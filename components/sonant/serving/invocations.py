"""`POST /invocations`, with the JSON contract of MLflow's scoring server."""

import binascii
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from sonant.serving.errors import ApiError
from sonant.serving.jobs import Job, RequestJob

# Base64 has no commas or brackets, so this bounds the objects that parsing allocates.
MAX_JSON_DELIMITERS = 100_000

# Larger bodies are parsed one at a time, which bounds the memory of concurrent requests.
MAX_CONCURRENT_BODY_BYTES = 2_000_000

_INPUT_KEYS = {"dataframe_records", "dataframe_split", "instances", "inputs"}

_large_body_lock = threading.Lock()

router = APIRouter()


@router.post("/invocations")
async def invoke_model(request: Request, job: RequestJob) -> JSONResponse:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(
            415, "/invocations takes application/json; /v1/audio/transcriptions takes file uploads"
        )
    with (body_path := job.directory / "body").open("wb") as file:
        async for data in request.stream():
            file.write(data)
    job.cancel_on_disconnect(request)
    return JSONResponse({"predictions": await job.run(lambda: _transcribe_rows(job, body_path))})


def _transcribe_rows(job: Job, body_path: Path) -> list[str]:
    with _large_body_lock if body_path.stat().st_size > MAX_CONCURRENT_BODY_BYTES else nullcontext():
        paths = _save_rows(body_path)
    recordings = (job.iter_features(path, f"row {index}") for index, path in enumerate(paths))
    return [
        transcript.text for transcript in job.model.select_engine(None, ()).transcribe_streams(recordings)
    ]


def _save_rows(body_path: Path) -> list[Path]:
    """Write each row's audio beside `body_path`."""
    paths = []
    for index, encoded in enumerate(_get_audio_column(_parse_body(body_path))):
        try:
            audio = binascii.a2b_base64(encoded)
        except (TypeError, ValueError) as error:
            raise ApiError(400, f"row {index}: audio must be a base64 string") from error
        paths.append(body_path.with_name(f"row-{index}"))
        paths[-1].write_bytes(audio)
    return paths


def _parse_body(body_path: Path) -> Any:
    body = body_path.read_bytes()
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_DELIMITERS:
        raise ApiError(413, f"the body exceeds the limit of {MAX_JSON_DELIMITERS:,} JSON values")
    try:
        return from_json(body, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error


def _get_audio_column(body: Any) -> list[Any]:
    if not isinstance(body, dict) or len(keys := _INPUT_KEYS & body.keys()) != 1:
        raise ApiError(
            400, f"the body must be an object with one of the keys {', '.join(sorted(_INPUT_KEYS))}"
        )
    table = body[key := keys.pop()]
    try:
        if key == "dataframe_split":
            index = table.get("columns", ["audio"]).index("audio")
            return [row[index] if isinstance(row, list) else row for row in table["data"]]
        rows = table["audio"] if isinstance(table, dict) else table
        return [
            row["audio"] if isinstance(row, dict) else row
            for row in (rows if isinstance(rows, list) else [rows])
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ApiError(400, f"{key} must have a column named audio") from error
