"""Builds the corpus tables: validates every entry, assigns splits and removes dev/test leakage."""

import itertools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sonant.corpus import tables
from sonant.corpus.alignments import (
    AlignmentResult,
    assign_remainder_splits,
    format_alignment_summary,
    summarize_alignment,
)
from sonant.corpus.inspection import compute_corpus_statistics, summarize_source
from sonant.corpus.languages import is_possible_translation
from sonant.corpus.leakage import remove_leaks
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.naming import assign_source_names, make_unique_name
from sonant.corpus.segments import Segment, ValidatedSource, check_rejection_rate
from sonant.corpus.selected_clips import remove_transcribed_spans, restore_origins
from sonant.corpus.settings import IngestSettings
from sonant.corpus.splitting import SplitState, assign_splits
from sonant.corpus.text_sample import sample_plain_text
from sonant.corpus.text_stream import MAX_LISTED_REJECTS, stream_text
from sonant.corpus.transcript_conflicts import apply_corrections
from sonant.corpus.validation import validate_source
from sonant.errors import SonantError
from sonant.features.cache import FeatureCache
from sonant.utils.garbage_collection import suspend_full_gc
from sonant.utils.splits import SPLITS


@suspend_full_gc()
def ingest(
    settings: IngestSettings,
    output_directory: Path,
    splits_file: Path,
    cache: FeatureCache | None = None,
    alignments: Mapping[str, AlignmentResult] | None = None,
) -> dict[str, Any]:
    """Writes the tables, rejects and summary to `output_directory`, and returns the summary."""
    if not settings.sources:
        raise SonantError("ingest.sources is empty; list at least one transcribed corpus")
    sources = assign_source_names(settings.sources)
    validated = [
        validate_source(name, source, settings, cache, alignments) for name, source in sources.items()
    ]
    split_state = SplitState.load(splits_file)
    output_directory.mkdir(parents=True, exist_ok=True)
    rejects_file = output_directory / tables.REJECTS_FILE
    try:
        restore_origins(validated)
        corrections = apply_corrections(validated)
        check_rejection_rate(validated, settings.max_rejected_share, f"See {rejects_file}")
        _check_input_types(_get_segments(validated))
        declared_test = {id(segment) for segment in _get_segments(validated) if segment.split == "test"}
        notes, intervals = assign_splits(_get_segments(validated), sources, settings, split_state)
        assign_remainder_splits(_get_segments(validated))
        notes += corrections + _warn_unused_source_texts(validated)
        remove_leaks(validated)
        remove_transcribed_spans(validated)
        _write_plain_text(output_directory / tables.PLAIN_TEXT_FILE, validated, settings)
        check_rejection_rate(validated, settings.max_rejected_share, f"See {rejects_file}")
        _make_ids_unique(validated, declared_test)
        notes += _report_text_leaks(validated) + _report_unlisted_rejects(validated)
        _check_splits_nonempty(_get_segments(validated), rejects_file)
    finally:
        tables.write_rejects(rejects_file, [reject for source in validated for reject in source.rejects])
    split_state.save(splits_file)
    if cache:
        cache.evict_except(key for source in validated for key in source.cache_keys)
    return _write_outputs(output_directory, validated, notes, intervals)


def _get_segments(sources: list[ValidatedSource]) -> list[Segment]:
    return [segment for source in sources for segment in source.segments]


def _check_input_types(segments: list[Segment]) -> None:
    examples = {segment.metadata.external_bins: segment for segment in segments}
    if len(examples) > 1:
        descriptions = [
            f"{segment.entry.location} has {f'{bins}-dimensional features' if bins else 'audio'}"
            for bins, segment in examples.items()
        ]
        raise SonantError(f"a model accepts only one input type, but {descriptions[0]} and {descriptions[1]}")


def _write_plain_text(path: Path, sources: list[ValidatedSource], settings: IngestSettings) -> None:
    """Writes all of the text to `path`, and keeps a sample as each source's `text_entries`."""
    tables.write_plain_text(path, stream_text(sources, settings))
    sample = sample_plain_text(path, 1e6 * settings.text_sample_mb)
    for source in sources:
        source.text_entries = sample.get(source.name, [])


def _make_ids_unique(sources: list[ValidatedSource], declared_test: set[int]) -> None:
    """Prefixes an id with its source's name if an earlier source already uses it.

    Text entries follow the segments, so that text cannot change the training audio table. The segments whose
    `id()` is in `declared_test` come last, so that test data cannot change any other table.
    """
    used_ids: set[str] = set()
    segments = sorted(_get_segments(sources), key=lambda segment: not segment.transcribed)
    items = itertools.chain[tuple[Segment | ManifestEntry, str]](
        ((segment, segment.source) for segment in segments if id(segment) not in declared_test),
        ((entry, source.name) for source in sources for entry in source.text_entries),
        ((segment, segment.source) for segment in segments if id(segment) in declared_test),
    )
    for item, source_name in items:
        item.id = make_unique_name(f"{source_name}/{item.id}" if item.id in used_ids else item.id, used_ids)


def _warn_unused_source_texts(sources: list[ValidatedSource]) -> list[str]:
    return [
        f"{validated.name}: source_text is ignored because the spoken language is not specified. "
        "If the text is a translation, set the source's `source_lang` and `lang`."
        for validated in sources
        if any(
            is_possible_translation(segment.entry, validated.source)
            for segment in validated.segments
            if segment.has_text
        )
    ]


def _report_text_leaks(sources: list[ValidatedSource]) -> list[str]:
    return [
        f"{source.name}: removed {source.leaked_character_count:,} characters that overlap dev or test "
        "transcripts; the rest of the text is kept."
        for source in sources
        if source.leaked_character_count
    ]


def _report_unlisted_rejects(sources: list[ValidatedSource]) -> list[str]:
    return [
        f"{source.name}: {tables.REJECTS_FILE} lists only {MAX_LISTED_REJECTS:,} lines of each kind."
        for source in sources
        if source.unlisted_rejects
    ]


def _check_splits_nonempty(segments: list[Segment], rejects_file: Path) -> None:
    # Untranscribed audio suffices for train, since a teacher can label it.
    nonempty_splits = {segment.split for segment in segments if segment.has_text or not segment.transcribed}
    for split in SPLITS:
        if split not in nonempty_splits:
            raise SonantError(
                f"{split} has no transcribed utterance: no source provides one, or all are rejected or "
                f"duplicate held-out audio; see {rejects_file}"
            )


def _write_outputs(
    output_directory: Path, sources: list[ValidatedSource], notes: list[str], intervals: list[str]
) -> dict[str, Any]:
    segments = _get_segments(sources)
    tables.write_split_tables(output_directory, sources)
    tables.write_metadata_table(output_directory / tables.METADATA_FILE, segments)
    rejects = [reject for source in sources for reject in source.rejects]
    reject_counts = Counter(reject.kind for reject in rejects)
    for source in sources:
        reject_counts.update({kind: count for (kind, _), count in source.unlisted_rejects.items()})
    alignment = [summarize_alignment(source) for source in sources if source.long_durations_s]
    summary = {
        "splits": {
            split: compute_corpus_statistics([segment for segment in segments if segment.split == split])
            for split in SPLITS
        },
        "sources": list(map(summarize_source, sources)),
        "rejects": dict(reject_counts.most_common()),
        "invalid_kinds": sorted({reject.kind for reject in rejects if reject.faulty}),
        "alignment": alignment,
        "notes": [*map(format_alignment_summary, alignment), *notes],
        "intervals": intervals,
    }
    (output_directory / tables.SUMMARY_FILE).write_text(json.dumps(summary, indent=1) + "\n")
    return summary
