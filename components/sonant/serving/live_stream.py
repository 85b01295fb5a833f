"""The WebSocket `/v1/audio/stream`: 16-bit PCM in, partial and final results out."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from sonant.inference.readable import apply_formatter
from sonant.inference.streaming import StreamingResult, StreamingSession
from sonant.serving.errors import ApiError, attribute_errors_to
from sonant.serving.jobs import Job, RequestJob
from sonant.serving.parameters import StreamParameters
from sonant.serving.transcriptions import format_words, select_request_formatter
from sonant.text.formatting.formatter import Formatter

SUBPROTOCOL = "sonant"

MAX_MESSAGE_BYTES = 4 << 20

# Beyond this backlog the socket is not read, so TCP slows the client down.
MAX_BACKLOG_BYTES = 4 << 20

# A longer backlog is decoded in steps, so that results are sent in between.
MAX_STEP_S = 12

_SAMPLE_BYTES = 2

router = APIRouter()


class _AudioInbox:
    """Receives audio while the previous step is being decoded."""

    def __init__(self, websocket: WebSocket, job: Job) -> None:
        self._websocket, self._job, self._data = websocket, job, bytearray()
        self._changed, self._has_ended = asyncio.Condition(), False
        self._error: Exception | None = None

    async def receive_messages(self) -> None:
        """Continues after the `end` message, to notice a disconnect."""
        while not self._error:
            message = await self._websocket.receive()
            async with self._changed:
                if message["type"] == "websocket.disconnect":
                    self._error = WebSocketDisconnect()
                    self._job.cancel()
                elif self._has_ended:
                    self._error = ApiError(400, "a message arrived after `end`")
                elif message.get("bytes") is not None:
                    self._data += message["bytes"]
                elif _is_end_message(message["text"]):
                    self._has_ended = True
                else:
                    self._error = ApiError(400, 'a message must be binary PCM, or the text {"type": "end"}')
                self._changed.notify_all()
                await self._changed.wait_for(lambda: len(self._data) < MAX_BACKLOG_BYTES)

    async def take_samples(self, max_count: int) -> tuple[np.ndarray, bool]:
        """Wait for audio. Return at most `max_count` samples, and whether they end the stream."""
        timeout_s = self._job.service.settings.idle_timeout_s
        try:
            async with asyncio.timeout(timeout_s), self._changed:
                await self._changed.wait_for(
                    lambda: len(self._data) >= _SAMPLE_BYTES or self._has_ended or self._error
                )
                if self._error:
                    raise self._error
                byte_count = min(len(self._data) // _SAMPLE_BYTES, max_count) * _SAMPLE_BYTES
                samples = np.frombuffer(self._data[:byte_count], "<i2") / np.float32(2**15)
                del self._data[:byte_count]
                self._changed.notify_all()
                return samples, self._has_ended and len(self._data) < _SAMPLE_BYTES
        except TimeoutError as error:
            raise ApiError(408, f"no audio arrived for {timeout_s:g} s") from error


@router.websocket("/v1/audio/stream")
async def stream_transcription(websocket: WebSocket, job: RequestJob) -> None:
    # Errors follow the handshake, since browsers cannot read a refusal.
    await websocket.accept(SUBPROTOCOL if SUBPROTOCOL in websocket.scope.get("subprotocols", ()) else None)
    inbox = _AudioInbox(websocket, job)
    receiver = asyncio.create_task(inbox.receive_messages())
    try:
        with suppress(WebSocketDisconnect):
            try:
                await _transcribe_stream(websocket, job, inbox)
            except ApiError as error:
                if not job.client.is_cancelled:
                    await websocket.send_json({"type": "error", **error.to_openai_error()})
                    await websocket.close(status.WS_1008_POLICY_VIOLATION)
    finally:
        receiver.cancel()


async def _transcribe_stream(websocket: WebSocket, job: Job, inbox: _AudioInbox) -> None:
    parameters = StreamParameters.parse(websocket.query_params.multi_items())
    engine = await job.run(lambda: job.model.select_engine(parameters.language, parameters.keywords))
    formatter = select_request_formatter(job, parameters)
    with attribute_errors_to("model"):
        session = StreamingSession(engine, rate := parameters.sample_rate)
    await websocket.send_json({"type": "ready", "model_version": job.model.version, "sample_rate": rate})
    is_last = False
    while not is_last:
        samples, is_last = await inbox.take_samples(MAX_STEP_S * rate)
        job.add_duration(len(samples) / rate)
        job.client.frame_count = 0  # each step is scheduled like a new short request
        for result in await job.run(partial(session.feed, samples, is_last)):
            await websocket.send_json(_format_result(result, formatter))
    await websocket.send_json({"type": "done", "duration": round(job.duration_s, 2)})
    await websocket.close()


def _is_end_message(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(json.loads(text) == {"type": "end"})
    return False


def _format_result(result: StreamingResult, formatter: Formatter | None) -> dict[str, Any]:
    """Partial results stay unformatted, so that their stable prefix never changes."""
    transcript = apply_formatter(formatter if result.is_final else None, result.transcript)
    return {
        "type": "final" if result.is_final else "partial",
        "text": transcript.text,
        "words": format_words(transcript.words),
        "stable_word_count": len(transcript.words) if result.is_final else result.stable_word_count,
        "audio_time": result.audio_s,
    }
