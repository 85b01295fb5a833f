"""Splits a feature stream into chunks of bounded length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from sonant.utils.parallel import prefetch_streams

# All in 10 ms frames.
MAX_CHUNK_FRAMES = 2000

OVERLAP_FRAMES = 400

LOOKAHEAD_FRAMES = 200

# Per recording that is read ahead: about 3 minutes, or 6 MB of waveform.
PREFETCH_CHUNKS = 10


class Chunk(NamedTuple):
    recording_index: int
    start: int
    features: np.ndarray
    overlaps_next: bool = False
    """The chunk may end inside a word, so the next chunk overlaps it."""


class ChunkBoundary(NamedTuple):
    """The chunk is the frames before `end` (none if 0). The next chunk starts at `next_start`."""

    end: int
    next_start: int


BoundaryFinder = Callable[[np.ndarray, int], ChunkBoundary]
"""Takes the upcoming frames, and the number of them that overlap the previous chunk."""


def find_fixed_boundary(
    features: np.ndarray, overlap: int = 0, max_frames: int = MAX_CHUNK_FRAMES
) -> ChunkBoundary:
    if len(features) <= max_frames:
        return ChunkBoundary(len(features), len(features))
    return ChunkBoundary(max_frames, max_frames - OVERLAP_FRAMES)


def split_recordings(
    recordings: Iterable[Iterable[np.ndarray]],
    find_boundary: BoundaryFinder,
    max_frames: int = MAX_CHUNK_FRAMES,
) -> Iterator[Chunk]:
    """An empty chunk ends each recording, so that a silent one also yields a result.

    The recordings of a `Sequence` are decoded and split on all cores. Any other iterable is advanced only
    after its current recording has ended, since it may then reuse that buffer or delete that file.
    """
    streams: Iterator[Iterator[Chunk]] = (
        split_into_chunks(index, blocks, find_boundary, max_frames) for index, blocks in enumerate(recordings)
    )
    if isinstance(recordings, Sequence) and len(recordings) > 1:
        streams = prefetch_streams(streams, PREFETCH_CHUNKS)
    for index, chunks in enumerate(streams):
        yield from chunks
        yield Chunk(index, 0, np.empty((0, 0)))


def split_into_chunks(
    recording_index: int,
    blocks: Iterable[np.ndarray],
    find_boundary: BoundaryFinder = find_fixed_boundary,
    max_frames: int = MAX_CHUNK_FRAMES,
) -> Iterator[Chunk]:
    """The chunks are invariant to the sizes of `blocks`. `max_frames` is that of `find_boundary`."""
    context_frames = max_frames + LOOKAHEAD_FRAMES
    buffer: list[np.ndarray] = []
    start = overlap = 0
    for block in chain(blocks, [None]):
        if block is not None:
            buffer.append(block)
        while sum(map(len, buffer)) >= (1 if block is None else context_frames):
            features = np.concatenate(buffer) if len(buffer) > 1 else buffer[0]
            end, next_start = find_boundary(features[:context_frames], overlap)
            if end:
                yield Chunk(recording_index, start, features[:end], overlaps_next=next_start < end)
            buffer, start, overlap = [features[next_start:]], start + next_start, max(0, end - next_start)
