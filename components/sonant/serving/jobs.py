"""The resources of one request: its model version, queue client, worker thread and temporary files."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Annotated, TypeVar

import anyio
import numpy as np
from fastapi import Depends, Request
from fastapi.requests import HTTPConnection

from sonant.audio.constants import FRAMES_PER_S
from sonant.audio.containers import exceeds_duration
from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks
from sonant.inference.batch_queue import FOREGROUND_FRAMES, QueueClient
from sonant.serving.errors import CLIENT_CLOSED_REQUEST, ApiError
from sonant.serving.service import ServedModel, TranscriptionService

Result = TypeVar("Result")


class Job:
    def __init__(self, service: TranscriptionService, model: ServedModel, directory: Path) -> None:
        self.service, self.model, self.directory = service, model, directory
        self.client = QueueClient(service.queue)
        self.duration_s = 0.0
        """Of the audio read so far."""
        self._disconnect_watcher: asyncio.Task[None] | None = None
        # The default limiter is shared, so long requests could take all of its threads.
        self._limiter = anyio.CapacityLimiter(1)

    async def run(self, function: Callable[[], Result]) -> Result:
        """Call `function` in a worker thread, with its inference in the shared queue."""
        try:
            return await anyio.to_thread.run_sync(self.client.call, function, limiter=self._limiter)
        except CancelledError as error:
            raise ApiError(CLIENT_CLOSED_REQUEST, "the client disconnected") from error

    def cancel(self) -> None:
        self.service.queue.cancel(self.client)
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()
            self._disconnect_watcher = None  # breaks a reference cycle that would retain the model

    def cancel_on_disconnect(self, request: Request) -> None:
        """Call after reading the body of `request`."""

        async def wait_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self.cancel()

        self._disconnect_watcher = asyncio.create_task(wait_for_disconnect())

    def add_duration(self, duration_s: float) -> None:
        self.duration_s += duration_s
        self.service.metrics.audio.inc(duration_s)
        if round(self.duration_s, 2) > self.service.settings.max_duration_s:
            raise self._make_duration_error()

    def iter_features(self, path: Path, label: str) -> Iterator[np.ndarray]:
        """Decode an uploaded file, which errors call `label`, within the duration limit."""
        frame_count, remaining_s = 0, self.service.settings.max_duration_s - self.duration_s
        try:
            for block in iter_feature_blocks(path, self.model.recognizer.engine.spec):
                self.client.raise_if_cancelled()
                # Opening the container again would be a significant part of a short request.
                is_long = frame_count <= FOREGROUND_FRAMES < (frame_count := frame_count + len(block))
                if is_long and exceeds_duration(path, remaining_s):
                    raise self._make_duration_error()
                self.add_duration(len(block) / FRAMES_PER_S)
                yield block
        except ApiError:
            raise
        except SonantError as error:
            raise ApiError(400, f"{label}: {str(error).removeprefix(f'{path}: ')}", "file") from error

    def _make_duration_error(self) -> ApiError:
        limit_s = self.service.settings.max_duration_s
        return ApiError(413, f"the audio exceeds the limit of {limit_s:g} s (--max-duration-s)", "file")


async def _open_job(connection: HTTPConnection) -> AsyncIterator[Job]:
    directory = tempfile.TemporaryDirectory(prefix="sonant-request-")
    job = Job(connection.app.state.service, connection.state.model, Path(directory.name))
    try:
        yield job
    finally:
        job.cancel()
        with anyio.CancelScope(shield=True):  # in a thread, since deleting large uploads blocks
            await anyio.to_thread.run_sync(directory.cleanup)


RequestJob = Annotated[Job, Depends(_open_job)]
"""A route parameter. The job is closed after the response has been sent."""
