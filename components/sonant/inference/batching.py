"""Batched, multithreaded inference over a stream of chunks. Does not import torch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, groupby, islice
from typing import NamedTuple, Self, TypeVar

import numpy as np

from sonant.dataset.sampler import batch_by_max_frames
from sonant.inference.backend import (
    ALL_OUTPUTS,
    EMPTY_EMISSIONS,
    BatchExecutor,
    InferenceBackend,
    OutputRequest,
    UtteranceEmissions,
)
from sonant.inference.batch_queue import ACTIVE_CLIENT
from sonant.inference.chunking import Chunk

# Chunks are sorted by length within a buffer of this many batches.
SORT_BUFFER_BATCHES = 8

# Prefetching keeps one long chunk from leaving the other threads idle.
PREFETCH_CHUNKS_PER_THREAD = 8


class ChunkEmissions(NamedTuple):
    recording_index: int
    start: int
    """In output frames."""
    emissions: UtteranceEmissions
    overlaps_next: bool = False
    """The chunk may end inside a word, which the next chunk completes."""

    def split_at(self, frame: int) -> tuple[Self, Self]:
        before, after = (
            UtteranceEmissions(*(x[part] for x in self.emissions))
            for part in (slice(frame), slice(frame, None))
        )
        return self._replace(emissions=before), self._replace(start=self.start + frame, emissions=after)


Output = TypeVar("Output")

PendingBatch = Callable[[], list[Output]]


def group_by_recording(chunks: Iterable[ChunkEmissions]) -> Iterator[tuple[int, Iterator[ChunkEmissions]]]:
    return groupby(chunks, lambda chunk: chunk.recording_index)


def concatenate_emissions(chunks: Iterable[ChunkEmissions]) -> UtteranceEmissions:
    parts = [chunk.emissions for chunk in chunks] or [EMPTY_EMISSIONS]
    return UtteranceEmissions(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]


def run_batched_inference(
    backend: InferenceBackend, chunks: Iterator[Chunk], request: OutputRequest = ALL_OUTPUTS
) -> Iterator[ChunkEmissions]:
    """Yield the emissions of each chunk, in input order."""
    for chunk, emissions in map_chunks(backend, backend.select_outputs(request), chunks):
        start = chunk.start // backend.stride
        yield ChunkEmissions(chunk.recording_index, start, emissions or EMPTY_EMISSIONS, chunk.overlaps_next)


def map_chunks(
    executor: BatchExecutor, run_batch: Callable[[list[np.ndarray]], list[Output]], chunks: Iterator[Chunk]
) -> Iterator[tuple[Chunk, Output | None]]:
    """Yield each chunk with its output from `run_batch`, in input order. An empty chunk has no output."""
    if client := ACTIVE_CLIENT.get():
        yield from client.map_chunks(executor, run_batch, chunks)
        return
    head = list(islice(chunks, 3))
    groups = _buffer_chunks(chain(head, chunks), SORT_BUFFER_BATCHES * executor.max_batch_frames)
    # A single chunk (plus its end marker) is faster with intra-op parallelism in the calling thread.
    if len(head) < 3 or not executor.thread_count:
        yield from _run_in_order(executor, groups, lambda batch: cache(partial(run_batch, batch)))
    else:
        with executor.open_thread_pool() as pool:
            yield from _run_in_order(executor, groups, lambda batch: pool.submit(run_batch, batch).result)


def _run_in_order(
    executor: BatchExecutor,
    groups: Iterator[list[Chunk]],
    submit: Callable[[list[np.ndarray]], PendingBatch[Output]],
) -> Iterator[tuple[Chunk, Output | None]]:
    """Submit batches ahead of the consumer, so that worker threads do not wait for audio."""
    pending: deque[tuple[Chunk, PendingBatch[Output] | None, int]] = deque()

    def pop_oldest() -> tuple[Chunk, Output | None]:
        chunk, get_result, batch_index = pending.popleft()
        return chunk, get_result()[batch_index] if get_result else None

    for group in groups:
        # Empty chunks are in no batch, and keep this default.
        slots: list[tuple[PendingBatch[Output] | None, int]] = [(None, 0)] * len(group)
        lengths = np.array([len(chunk.features) for chunk in group])
        order = np.argsort(-lengths, stable=True)[: np.count_nonzero(lengths)]
        for indices in batch_by_max_frames(order, lengths, executor.max_batch_frames):
            get_result = submit([group[index].features for index in indices])
            for batch_index, index in enumerate(indices):
                slots[index] = get_result, batch_index
        pending += ((chunk, *slot) for chunk, slot in zip(group, slots, strict=True))
        while len(pending) > len(group) + PREFETCH_CHUNKS_PER_THREAD * executor.thread_count:
            yield pop_oldest()
    while pending:
        yield pop_oldest()


def _buffer_chunks(chunks: Iterable[Chunk], min_frames: int) -> Iterator[list[Chunk]]:
    group, frame_count = [], 0
    for chunk in chunks:
        group.append(chunk)
        if (frame_count := frame_count + len(chunk.features)) >= min_frames:
            yield group
            group, frame_count = [], 0
    if group:
        yield group
