"""Writes the feature store of a corpus, reusing cached features."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from sonant.audio.constants import FRAMES_PER_S, SAMPLE_RATE
from sonant.audio.recording import Payload, Recording, compute_digest
from sonant.errors import SonantError
from sonant.features import store
from sonant.features.cache import FeatureCache
from sonant.features.extraction import count_feature_frames
from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.utils.garbage_collection import suspend_full_gc
from sonant.utils.parallel import parallel_map
from sonant.utils.splits import SPLITS, reset_directory

SHARD_DURATION_S = 5 * 3600  # 288 MB at 80 bins

_MIN_STD = 1e-3  # avoids division by zero for a constant bin


class FeaturizeSummary(NamedTuple):
    utterances: int
    frames: int
    decoded: int  # recordings that were cache misses


class _Segment(NamedTuple):
    recording: Recording
    digest: str
    start_s: float
    duration_s: float
    split: str

    @property
    def key(self) -> str:
        return FeatureCache.make_key(self.digest, self.recording.channel)


class _ShardSummary(NamedTuple):
    frame_counts: list[int]  # per segment
    moments: np.ndarray  # count, sum and sum of squares of the training frames, [3, bins]
    decoded_count: int
    digest: str


@suspend_full_gc()
def featurize(
    audio_table: Path, settings: FeatureSettings, output_directory: Path, cache_directory: Path
) -> FeaturizeSummary:
    table = pq.read_table(audio_table)
    external_bins = table["external_bins"][0].as_py()
    spec = FeatureSpec(kind="external", bins=external_bins) if external_bins else settings.spec
    cache = FeatureCache(cache_directory, settings.spec)
    cache.evict_other_specs()
    reset_directory(output_directory)
    summaries = [
        _write_split(table.filter(pc.field("split") == split), spec, cache, output_directory / split)
        for split in SPLITS
    ]
    return FeaturizeSummary(*map(sum, zip(*summaries, strict=True)))


def _write_split(
    table: pa.Table, spec: FeatureSpec, cache: FeatureCache, output_directory: Path
) -> FeaturizeSummary:
    # Table rows with the same audio, such as translations into several languages, map to one segment.
    indices: dict[_Segment, int] = {}
    segment_indices = [indices.setdefault(segment, len(indices)) for segment in _read_segments(table)]
    segments = list(indices)
    indices_by_key = defaultdict(list)
    for i, segment in enumerate(segments):
        indices_by_key[segment.key].append(i)
    missing = [segments[group[0]] for key, group in indices_by_key.items() if key not in cache]
    parallel_map(functools.partial(_add_to_cache, cache), missing, "Computing features")

    output_directory.mkdir()
    # Store each recording's segments contiguously, so that it is read once for any manifest order.
    order = list(itertools.chain.from_iterable(indices_by_key.values()))
    parts = _split_into_shards([segments[i] for i in order])
    jobs = [(store.get_shard_path(output_directory, i), part) for i, part in enumerate(parts)]
    shards = parallel_map(functools.partial(_write_shard, cache, spec), jobs, "Writing shards")
    _write_index(output_directory, table, shards, np.argsort(order)[segment_indices])
    _write_metadata(output_directory, spec, shards)
    frames = sum(sum(shard.frame_counts) for shard in shards)
    return FeaturizeSummary(len(table), frames, len(missing) + sum(shard.decoded_count for shard in shards))


def _read_segments(table: pa.Table) -> list[_Segment]:
    recordings = map(Recording, *(table[name].to_pylist() for name in Recording._fields))
    return list(map(_Segment, recordings, *(table[name].to_pylist() for name in _Segment._fields[1:])))


def _split_into_shards(segments: list[_Segment]) -> Iterator[list[_Segment]]:
    first, total_s = 0, 0.0
    for end, segment in enumerate(segments, 1):
        total_s += segment.duration_s
        if total_s >= SHARD_DURATION_S or end == len(segments):
            yield segments[first:end]
            first, total_s = end, 0.0


def load_verified_payload(recording: Recording, digest: str) -> Payload:
    payload = recording.load_payload()
    if compute_digest(payload) != digest:
        raise SonantError(f"{recording.path} has changed since ingest read it; run ingest again")
    return payload


def _add_to_cache(cache: FeatureCache, segment: _Segment) -> None:
    payload = load_verified_payload(segment.recording, segment.digest)
    cache.add(segment.key, payload, segment.recording.channel)


def _write_shard(cache: FeatureCache, spec: FeatureSpec, job: tuple[Path, list[_Segment]]) -> _ShardSummary:
    path, segments = job
    counts, moments, decoded = [], np.zeros((3, spec.bins)), 0
    content = xxhash.xxh3_128()
    with path.open("wb", buffering=1 << 20) as file:
        for key, group in itertools.groupby(segments, lambda segment: segment.key):
            recording_segments = list(group)
            while (all_frames := cache.read_frames(key)) is None:
                _add_to_cache(cache, recording_segments[0])
                decoded += 1
            for segment in recording_segments:
                frames = slice_segment_frames(all_frames, segment.start_s, segment.duration_s, spec)
                file.write(frames.data)
                content.update(frames.data)
                counts.append(len(frames))
                if segment.split == "train":
                    _accumulate_moments(moments, frames)
    return _ShardSummary(counts, moments, decoded, content.hexdigest())


def slice_segment_frames(
    all_frames: np.ndarray, start_s: float, duration_s: float, spec: FeatureSpec
) -> np.ndarray:
    """Frames are independent, so a segment's features are a slice of its recording's, rounded to 10 ms."""
    first, all_frames = round(start_s * FRAMES_PER_S), all_frames.reshape(-1, spec.bins)
    if spec.kind == "external":
        return all_frames[first : first + round(duration_s * FRAMES_PER_S)]
    return all_frames[first : first + count_feature_frames(int(duration_s * SAMPLE_RATE + 0.5), spec)]


def _accumulate_moments(moments: np.ndarray, frames: np.ndarray) -> None:
    values = frames.astype(np.float64)
    moments[0] += len(values)
    moments[1] += values.sum(axis=0)
    moments[2] += np.einsum("fb,fb->b", values, values)


def _write_index(
    output_directory: Path, table: pa.Table, shards: list[_ShardSummary], positions: np.ndarray
) -> None:
    locations = np.array(
        [
            (count, number, end - count)
            for number, shard in enumerate(shards)
            for count, end in zip(shard.frame_counts, itertools.accumulate(shard.frame_counts), strict=True)
        ],
        np.int64,
    ).reshape(-1, 3)
    columns = {name: table[name] for name in ("id", "source", "split")}
    columns |= dict(zip(("frames", "shard", "first_frame"), locations[positions].T, strict=True))
    pq.write_table(pa.table(columns).combine_chunks(), output_directory / store.INDEX_FILE)


def _write_metadata(output_directory: Path, spec: FeatureSpec, shards: list[_ShardSummary]) -> None:
    metadata: dict[str, Any] = {
        "format_version": store.FORMAT_VERSION,
        "spec": spec.model_dump(),
        "shard_frames": [sum(shard.frame_counts) for shard in shards],
        "shard_digests": [shard.digest for shard in shards],
    }
    count, total, squares = sum((shard.moments for shard in shards), np.zeros((3, spec.bins)))
    if count.any():  # the training split
        mean = total / count
        std = np.sqrt(np.maximum(squares / count - mean**2, _MIN_STD**2))
        metadata |= {"mean": mean.round(6).tolist(), "std": std.round(6).tolist()}
    (output_directory / store.METADATA_FILE).write_text(json.dumps(metadata) + "\n")
