"""Statistics and rejects of a single source, without holding out dev and test."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from sonant.corpus.languages import get_text_lang
from sonant.corpus.leakage import remove_leaks
from sonant.corpus.naming import get_basename
from sonant.corpus.rare_characters import count_rare_characters
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.corpus.settings import IngestSettings, Source
from sonant.corpus.tables import to_text_entries
from sonant.corpus.text_stream import stream_text
from sonant.corpus.validation import validate_source
from sonant.utils.garbage_collection import suspend_full_gc


def summarize_source(validated: ValidatedSource) -> dict[str, Any]:
    texts = (segment.entry.text or "" for segment in validated.segments if segment.has_text)
    reject_counts = validated.count_rejects()
    durations = [segment.duration_s for segment in validated.segments]
    percentiles = np.percentile(durations, [0, 5, 50, 95, 100]).round(2).tolist() if durations else []
    return {
        "name": validated.name,
        "format": validated.format,
        "rows": validated.entry_count,
        "columns": validated.column_usage,
        **compute_corpus_statistics(validated.segments),
        "text_lines": validated.text_line_count,
        "rates": dict(
            Counter(
                str(segment.metadata.sample_rate or "features") for segment in validated.segments
            ).most_common()
        ),
        "duration_s": dict(zip(["min", "p5", "median", "p95", "max"], percentiles, strict=False)),
        "unusual_characters": _format_rare_characters(
            validated.rare_characters + count_rare_characters(texts)
        ),
        "rejected": sum(count for (_, faulty), count in reject_counts.items() if faulty),
        "left_out": sum(count for (_, faulty), count in reject_counts.items() if not faulty),
    }


def compute_corpus_statistics(segments: list[Segment]) -> dict[str, Any]:
    transcribed = [segment for segment in segments if segment.has_text]
    return {
        "utterances": len(segments),
        "hours": _sum_hours(segments),
        "transcribed": len(transcribed),
        "transcribed_hours": _sum_hours(transcribed),
        "speakers": len({segment.entry.speaker for segment in segments} - {None}),
    }


def _sum_hours(segments: list[Segment]) -> float:
    return round(sum(segment.duration_s for segment in segments) / 3600, 5)


def _format_rare_characters(counts: Counter[str]) -> list[dict[str, Any]]:
    return [
        {
            "character": character,
            "name": unicodedata.name(character, f"U+{ord(character):04X}"),
            "count": count,
        }
        for character, count in counts.most_common(50)
    ]


def format_corpus_statistics(statistics: dict[str, Any]) -> str:
    return (
        "{utterances:,} utterances, {speakers:,} speakers, "
        "{hours:.2f} h, {transcribed_hours:.2f} h transcribed"
    ).format(**statistics)


@suspend_full_gc()
def inspect_source(source: Source, settings: IngestSettings, list_text: bool = True) -> dict[str, Any]:
    """Lists each entry under `utterances` or `rejected`. Writes no files.

    Without `list_text`, accepted plain text is only counted, which takes bounded memory.
    """
    validated = validate_source(source.name or get_basename(source.path), source, settings, cache=None)
    remove_leaks([validated])
    for table in stream_text([validated], settings):
        validated.text_entries += to_text_entries(table) if list_text else []
    rejected = [{**reject._asdict(), "kind": reject.kind} for reject in validated.rejects]
    return {
        "summary": summarize_source(validated),
        "utterances": list(_iter_utterances(validated)),
        "rejected": rejected,
    }


def _iter_utterances(validated: ValidatedSource) -> Iterator[dict[str, Any]]:
    for segment in validated.segments:
        if segment.has_text or segment.entry.text is None or validated.source.use == "audio":
            yield {
                "id": segment.id,
                "duration_s": segment.duration_s,
                "text": segment.entry.text if segment.has_text else None,
                "speaker": segment.entry.speaker,
                "split": segment.split,
                "lang": get_text_lang(segment.entry, validated.source),
                "audio": segment.recording.path,
                "start_s": segment.start_s,
                "channel": segment.recording.channel if segment.recording.channel >= 0 else None,
                "metadata": segment.entry.metadata or {},
            }
    for entry in validated.text_entries:
        yield {
            "id": entry.id,
            "duration_s": None,
            "text": entry.text,
            "speaker": None,
            "lang": get_text_lang(entry, validated.source),
        }
