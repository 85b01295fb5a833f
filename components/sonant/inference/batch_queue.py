"""A long-lived queue that batches the chunks of concurrent requests and schedules them fairly."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sonant.inference.backend import BatchExecutor
from sonant.inference.chunking import Chunk
from sonant.utils.parallel import count_available_cores

Output = TypeVar("Output")

BatchFunction = Callable[[list[np.ndarray]], list[Any]]

# A client's chunks are background work once it has submitted this many 10 ms frames.
FOREGROUND_FRAMES = 3000

MAX_PADDING_FRACTION = 0.25

ACTIVE_CLIENT: ContextVar["QueueClient | None"] = ContextVar("queue_client", default=None)


@dataclass(eq=False)
class _Task:
    client: "QueueClient"
    executor: BatchExecutor
    run_batch: BatchFunction
    features: np.ndarray
    finish_tag: int
    is_background: bool
    future: Future[Any] = field(default_factory=Future)

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Equal for tasks that can share a batch. `partial` objects compare by identity, so are unpacked."""
        function = self.run_batch
        parts = (
            (function.func, function.args, function.keywords) if isinstance(function, partial) else function
        )
        return self.is_background, parts


class BatchQueue:
    """Self-clocked fair queueing: chunks run in order of the virtual time, in frames, at which they finish.

    A running batch cannot be preempted, so one worker more than the executor's `thread_count` exists,
    and background chunks never occupy all of them.
    """

    def __init__(self, on_batch: Callable[[int], None] = lambda batch_size: None) -> None:
        self._on_batch, self._lock = on_batch, threading.Lock()
        self._pool = ThreadPoolExecutor(count_available_cores() + 1, "inference")
        self._waiting: list[_Task] = []
        self._running: list[_Task] = []  # the first task of each running batch
        self._virtual_time = 0
        self._worker_state = threading.local()

    def __len__(self) -> int:
        """The number of chunks that wait for a worker."""
        return len(self._waiting)

    def submit(
        self, client: "QueueClient", executor: BatchExecutor, run_batch: BatchFunction, features: np.ndarray
    ) -> Future[Any]:
        with self._lock:
            client.raise_if_cancelled()
            client.frame_count += len(features)
            client.finish_tag = max(client.finish_tag, self._virtual_time) + len(features)
            is_background = client.frame_count > FOREGROUND_FRAMES
            task = _Task(client, executor, run_batch, features, client.finish_tag, is_background)
            self._waiting.append(task)
            self._start_batches()
        return task.future

    def cancel(self, client: "QueueClient") -> None:
        """Drop the waiting chunks of `client`, and reject its later ones."""
        with self._lock:
            client.is_cancelled = True
            for task in self._waiting:
                if task.client is client:
                    task.future.cancel()
            self._waiting = [task for task in self._waiting if task.client is not client]

    def _start_batches(self) -> None:
        """Requires the lock."""
        self._waiting.sort(key=lambda task: task.finish_tag)
        while first := next(filter(self._can_start, self._waiting), None):
            batch = self._select_batch(first)
            self._waiting = [task for task in self._waiting if task not in batch]
            self._virtual_time = max(self._virtual_time, first.finish_tag)
            # A batch that has the machine to itself is faster with intra-op parallelism.
            is_alone = not (self._running or self._waiting or first.is_background)
            self._running.append(first)
            self._pool.submit(self._run_batch, batch, max(1, first.executor.thread_count) if is_alone else 1)

    def _can_start(self, task: _Task) -> bool:
        thread_count = min(max(1, task.executor.thread_count), count_available_cores())
        background_count = sum(running.is_background for running in self._running)
        return len(self._running) <= thread_count and not (
            task.is_background and background_count >= thread_count
        )

    def _select_batch(self, first: _Task) -> list[_Task]:
        batch = [first]
        for task in self._waiting:
            if task is not first and task.batch_key == first.batch_key:
                lengths = [len(member.features) for member in (*batch, task)]
                padded_frames = len(lengths) * max(lengths)
                fits = padded_frames <= first.executor.max_batch_frames
                if fits and sum(lengths) >= (1 - MAX_PADDING_FRACTION) * padded_frames:
                    batch.append(task)
        return batch

    def _run_batch(self, batch: list[_Task], intra_op_threads: int) -> None:
        first = batch[0]
        try:
            # Changing the thread count clears torch's kernel cache.
            if getattr(self._worker_state, "setup", None) != (
                setup := (type(first.executor), intra_op_threads)
            ):
                first.executor.initialize_thread(intra_op_threads)
                self._worker_state.setup = setup
            self._on_batch(len(batch))
            _resolve_tasks(batch)
        finally:
            with self._lock:
                self._running.remove(first)
                self._start_batches()


def _resolve_tasks(batch: list[_Task]) -> None:
    """A failed batch is retried chunk by chunk, so that one client's input cannot fail another's request."""
    try:
        outputs = batch[0].run_batch([task.features for task in batch])
    except Exception as error:
        if len(batch) == 1:
            batch[0].future.set_exception(error)
        else:
            for task in batch:
                _resolve_tasks([task])
    else:
        for task, output in zip(batch, outputs, strict=True):
            task.future.set_result(output)


@dataclass(eq=False)
class QueueClient:
    """One request: the unit of fairness and of cancellation."""

    queue: BatchQueue
    frame_count: int = 0
    finish_tag: int = 0
    is_cancelled: bool = False

    def call(self, function: Callable[[], Output]) -> Output:
        """Call `function`; any engine that it uses in this thread runs its chunks through the queue."""
        context = copy_context()
        context.run(ACTIVE_CLIENT.set, self)
        return context.run(function)

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def map_chunks(
        self,
        executor: BatchExecutor,
        run_batch: Callable[[list[np.ndarray]], list[Output]],
        chunks: Iterable[Chunk],
    ) -> Iterator[tuple[Chunk, Output | None]]:
        """Like `batching.map_chunks`. Reads ahead only as far as needed to keep all workers busy."""
        pending: deque[tuple[Chunk, Future[Output] | None]] = deque()
        min_frames = executor.thread_count * executor.max_batch_frames

        def pop_oldest() -> tuple[Chunk, Output | None]:
            chunk, future = pending.popleft()
            return chunk, future.result() if future else None

        def has_enough_work() -> bool:
            lengths = [len(chunk.features) for chunk, future in pending if future]
            return len(lengths) > executor.thread_count + 1 and sum(lengths) > min_frames

        for chunk in chunks:
            future = (
                self.queue.submit(self, executor, run_batch, chunk.features) if len(chunk.features) else None
            )
            pending.append((chunk, future))
            while has_enough_work():
                yield pop_oldest()
        while pending:
            yield pop_oldest()
