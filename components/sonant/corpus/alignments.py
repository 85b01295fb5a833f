"""The results of the align stage, and their conversion to the segments that ingest keeps."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from sonant.corpus.languages import get_text_lang
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.corpus.settings import Source
from sonant.utils.atomic_write import write_text_atomic

MIN_REMAINDER_S = 1.0


class AlignedSegment(NamedTuple):
    """Times are relative to the start of the entry."""

    start_s: float
    end_s: float
    text: str


class AlignmentResult(NamedTuple):
    segments: list[AlignedSegment]
    error: str | None = None
    """The reject reason, if there are no segments."""

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls([AlignedSegment(**segment) for segment in record["segments"]], record["error"])

    def to_record(self) -> dict[str, Any]:
        return {"error": self.error, "segments": [segment._asdict() for segment in self.segments]}


def make_alignment_key(entry: ManifestEntry, source: Source, digest: str) -> str:
    """Identify the audio and transcript of `entry` by content. `digest` is that of its recording."""
    channel = entry.recording and entry.recording.channel
    parts = digest, channel, entry.start_s, entry.end_s, get_text_lang(entry, source), entry.transcript
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def write_alignments(path: Path, results: Mapping[str, AlignmentResult], ids: Mapping[str, str]) -> None:
    """Write one JSON line per key. `ids` names each key's entry, for people who read the file.

    Without keys the file has one blank line, since DVC warns about an output of zero bytes.
    """
    records = ({"id": ids[key], "key": key} | results[key].to_record() for key in ids)
    write_text_atomic(path, "\n".join(map(json.dumps, records)) + "\n")


def read_alignments(path: Path) -> dict[str, AlignmentResult]:
    records = map(json.loads, path.read_bytes().strip().splitlines() if path.exists() else ())
    return {record["key"]: AlignmentResult.from_record(record) for record in records}


def split_aligned_segment(whole: Segment, aligned: list[AlignedSegment]) -> Iterator[Segment]:
    """Yield a transcribed segment for each of `aligned`, and untranscribed ones for the audio between."""

    def make_segment(start_s: float, end_s: float, text: str | None) -> Segment:
        start_s, end_s = (
            round(whole.start_s + min(time_s, whole.duration_s), 9) for time_s in (start_s, end_s)
        )
        return replace(
            whole,
            id=f"{whole.id}-{start_s * 1000:08.0f}-{end_s * 1000:08.0f}",
            entry=replace(whole.entry, text=text, multiline_text=None, start_s=start_s, end_s=end_s),
            start_s=start_s,
            duration_s=round(end_s - start_s, 9),
            split=whole.split if text else whole.split or "train",
            transcribed=bool(text),
            has_text=bool(text),
            is_aligned=True,
        )

    previous_end_s = 0.0
    for start_s, end_s, text in [*aligned, AlignedSegment(whole.duration_s, whole.duration_s, "")]:
        if start_s - previous_end_s >= MIN_REMAINDER_S:
            yield make_segment(previous_end_s, start_s, None)
        if text:
            yield make_segment(start_s, end_s, text)
        previous_end_s = end_s


def assign_remainder_splits(segments: list[Segment]) -> None:
    """Move the untranscribed parts of each aligned entry to the split of its transcribed segments."""
    aligned = [segment for segment in segments if segment.is_aligned]
    splits = {(segment.source, segment.entry.id): segment.split for segment in aligned if segment.transcribed}
    for segment in aligned:
        segment.split = splits.get((segment.source, segment.entry.id), segment.split)


def summarize_alignment(source: ValidatedSource) -> dict[str, Any]:
    kept = [segment for segment in source.segments if segment.is_aligned and segment.has_text]
    kept_s, total_s = sum(segment.duration_s for segment in kept), sum(source.long_durations_s)
    return {
        "source": source.name,
        "recordings": len(source.long_durations_s),
        "hours": round(total_s / 3600, 5),
        "segments": len(kept),
        "kept_hours": round(kept_s / 3600, 5),
        "kept_fraction": round(kept_s / total_s, 4),
    }


def format_alignment_summary(summary: Mapping[str, Any]) -> str:
    return (
        "{source}: alignment kept {kept_fraction:.1%} of {recordings:,} long recording(s) as {segments:,} "
        "transcribed segments ({kept_hours:.2f} of {hours:.2f} h); the rest is untranscribed audio."
    ).format(**summary)
