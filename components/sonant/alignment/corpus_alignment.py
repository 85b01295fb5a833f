"""Aligns the long entries of a corpus, caching each result by content."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from sonant.alignment.aligner import Aligner
from sonant.alignment.jobs import AlignmentJob
from sonant.alignment.segmentation import find_segments
from sonant.audio.constants import FRAMES_PER_S
from sonant.corpus.alignments import AlignmentResult
from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks
from sonant.inference.model_loading import Device
from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.console import log_message
from sonant.utils.parallel import map_shards


def align_jobs(
    jobs: Sequence[AlignmentJob], model: str, max_duration_s: float, cache_directory: Path, device: Device
) -> dict[str, AlignmentResult]:
    """Return the results by key. The jobs share a language, and `cache_directory` is specific to `model`."""
    results = {}
    for job in jobs:
        with suppress(OSError, ValueError):
            record = json.loads((cache_directory / f"{job.key}.json").read_bytes())
            results[job.key] = AlignmentResult.from_record(record)
    pending = [job for job in jobs if job.key not in results]
    log_message(
        f"Aligning {len(pending):,} long recording(s) with {model}; {len(results):,} more are cached."
    )
    align_shard = partial(_align_shard, pending, model, max_duration_s, cache_directory.absolute(), device)
    for shard in map_shards(align_shard, len(pending)) if pending else ():
        results |= shard
    return results


def align_job(aligner: Aligner, job: AlignmentJob, max_duration_s: float) -> AlignmentResult:
    payload, channel = job.recording.load_payload(), job.recording.channel
    blocks = _crop_blocks(iter_feature_blocks(payload, aligner.engine.spec, channel=channel), job)
    segments = find_segments(*aligner.align_recording(blocks, job.transcript), max_duration_s)
    error = (
        "alignment failed: no part of the transcript matches the audio. Check that they belong together, "
        "and set ingest.align_model to a CTC model for their language"
    )
    return AlignmentResult(segments, None if segments else error)


def _align_shard(
    jobs: Sequence[AlignmentJob],
    model: str,
    max_duration_s: float,
    cache_directory: Path,
    device: Device,
    shard: slice,
) -> dict[str, AlignmentResult]:
    """Each result is cached as it completes, so an interrupted run resumes. Exceptions are not cached."""
    aligner, results = Aligner.load(model, jobs[0].lang, device), {}
    for number, job in enumerate(jobs[shard], 1):
        try:
            result = align_job(aligner, job, max_duration_s)
        except SonantError as error:
            result = AlignmentResult([], f"alignment failed: {error}")
        else:
            write_text_atomic(cache_directory / f"{job.key}.json", json.dumps(result.to_record()))
        kept_s = sum(segment.end_s - segment.start_s for segment in result.segments)
        outcome = result.error or f"{len(result.segments):,} segments, {kept_s / 60:.1f} min"
        log_message(f"{number}/{len(jobs[shard])} {job.id}: {outcome}")
        results[job.key] = result
    return results


def _crop_blocks(blocks: Iterable[np.ndarray], job: AlignmentJob) -> Iterator[np.ndarray]:
    first, offset = round(job.start_s * FRAMES_PER_S), 0
    end = None if job.end_s is None else round(job.end_s * FRAMES_PER_S)
    for block in blocks:
        if end is not None and offset >= end:
            return
        if len(part := block[max(first - offset, 0) : None if end is None else end - offset]):
            yield part
        offset += len(block)
