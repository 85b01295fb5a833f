"""`POST /v1/audio/transcriptions`, with the contract of OpenAI's transcription API."""

import json
import math
import shutil
import zlib
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.datastructures import UploadFile

from sonant.decoding.results import Transcript, Word
from sonant.decoding.subtitles import group_cue_words, srt, vtt
from sonant.inference.engine import TranscriptionEngine
from sonant.inference.readable import apply_formatter, format_incrementally
from sonant.serving.errors import ApiError, attribute_errors_to, make_parameter_error
from sonant.serving.jobs import Job, RequestJob
from sonant.serving.parameters import MAX_KEYWORDS, DecodingParameters, TranscriptionParameters
from sonant.text.formatting.formatter import Formatter

MAX_FIELD_BYTES = 8192

MIN_CONFIDENCE = 1e-3  # confidences are rounded to this, and may be 0

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def create_transcription(request: Request, job: RequestJob) -> Response:
    parameters = await _read_form(request, job, path := job.directory / "audio")
    job.cancel_on_disconnect(request)
    engine = await job.run(lambda: job.model.select_engine(parameters.language, parameters.keywords))
    formatter = select_request_formatter(job, parameters)
    blocks = job.iter_features(path, "file")
    if parameters.stream:
        events = _iter_events(format_incrementally(formatter, engine.transcribe_incrementally(blocks)))
        # The status line waits for the first event, so that undecodable audio still gets status 400.
        first_event = await job.run(lambda: next(events))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_send_events(job, first_event, events), 200, headers, "text/event-stream")

    def transcribe_file() -> Response:
        [transcript] = engine.transcribe_streams([blocks])
        return _format_response(apply_formatter(formatter, transcript), parameters, job, engine)

    return await job.run(transcribe_file)


def select_request_formatter(job: Job, parameters: DecodingParameters) -> Formatter | None:
    """Return None if the model's text is sent unchanged."""
    if parameters.readable is True:
        with attribute_errors_to("readable"):
            job.model.recognizer.check_readable()
    return job.model.recognizer.formatter if parameters.readable else None


async def _read_form(request: Request, job: Job, audio_path: Path) -> TranscriptionParameters:
    """Save the upload at `audio_path`, since decoders reopen and seek their input."""
    missing_file = make_parameter_error("file", "send the audio as a file in a multipart/form-data body")
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise missing_file
    async with request.form(max_files=1, max_fields=2 * MAX_KEYWORDS, max_part_size=MAX_FIELD_BYTES) as form:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise missing_file
        parameters = TranscriptionParameters.parse([*form.multi_items(), *request.query_params.multi_items()])
        with audio_path.open("wb") as file:
            await job.run(lambda: shutil.copyfileobj(upload.file, file, 1 << 20))
    return parameters


def _iter_events(parts: Iterator[Transcript]) -> Iterator[dict[str, Any]]:
    deltas: list[str] = []
    for part in parts:
        if part.text:
            deltas.append(part.text)
            yield {"type": "transcript.text.delta", "delta": part.text}
    yield {"type": "transcript.text.done", "text": "".join(deltas)}


async def _send_events(
    job: Job, event: dict[str, Any] | None, later_events: Iterator[dict[str, Any]]
) -> AsyncIterator[str]:
    while event:
        yield f"data: {json.dumps(event)}\n\n"
        try:
            event = await job.run(lambda: next(later_events, None))
        except ApiError as error:  # the generator is now exhausted
            event = error.to_openai_error()


def _format_response(
    transcript: Transcript, parameters: TranscriptionParameters, job: Job, engine: TranscriptionEngine
) -> Response:
    match parameters.response_format:
        case "json":
            return JSONResponse({"text": transcript.text})
        case "text":
            return PlainTextResponse(transcript.text + "\n")
        case "srt":
            return PlainTextResponse(srt(transcript.words))
        case "vtt":
            return PlainTextResponse(vtt(transcript.words), media_type="text/vtt")
    groups = group_cue_words(transcript.words) if transcript.words else ()
    default_language = job.service.source.language or engine.settings.language or "und"
    body = {
        "task": "transcribe",
        "language": parameters.language or transcript.language or default_language,
        "duration": round(job.duration_s, 2),
        "text": transcript.text,
        "segments": [_format_segment(index, words) for index, words in enumerate(groups)],
    }
    if "word" in parameters.timestamp_granularities:
        body["words"] = format_words(transcript.words)
    return JSONResponse(body)


def format_words(words: Sequence[Word]) -> list[dict[str, Any]]:
    return [
        {"word": word.word, "start": word.start_s, "end": word.end_s, "confidence": word.confidence}
        for word in words
    ]


def _format_segment(index: int, words: Sequence[Word]) -> dict[str, Any]:
    """`seek`, `tokens`, `temperature` and `no_speech_prob` are required by OpenAI's schema, and constant."""
    text = Transcript.from_words(words).text
    return {
        "id": index,
        "seek": 0,
        "start": words[0].start_s,
        "end": words[-1].end_s,
        "text": text,
        "tokens": [],
        "temperature": 0.0,
        "avg_logprob": round(fmean(math.log(max(word.confidence, MIN_CONFIDENCE)) for word in words), 3),
        "compression_ratio": round(len(text.encode()) / len(zlib.compress(text.encode())), 3),
        "no_speech_prob": 0.0,
    }
