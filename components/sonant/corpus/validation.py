"""Validates each manifest entry against its audio, and accepts or rejects it."""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.recording import Recording, compute_digest
from sonant.corpus.alignments import AlignmentResult, make_alignment_key, split_aligned_segment
from sonant.corpus.languages import get_source_text, get_text_lang, get_translation_lang
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.naming import assign_missing_ids, infer_split_from_path
from sonant.corpus.readers.registry import read_source, resolve_format
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.corpus.settings import IngestSettings, Source, Split
from sonant.corpus.transcript_conflicts import reject_conflicting_rows
from sonant.errors import SonantError
from sonant.features.analysis import AudioMetadata, RecordingAnalyzer
from sonant.features.cache import FeatureCache
from sonant.utils.parallel import parallel_map
from sonant.utils.paths import AUDIO_SUFFIXES

MIN_DURATION_S = 0.05

MAX_OVERSHOOT_S = 0.5  # as in Kaldi, a segment that ends at most this far past its recording is clamped

CHUNK_DURATION_S = 20.0

_CLIP_TOLERANCE_S = 0.05

_EXTRA_CHARACTERS = 10  # over the rate limit; a short segment may be trimmed to one long word

_INVALID_CHARACTER = re.compile("[\0\ufffd\ud800-\udfff]")

_SYLLABIC = re.compile("[\u3400-\u9fff\uac00-\ud7af]")

_ALPHANUMERIC = re.compile(r"[^\W_]")


class DecodedRecording(NamedTuple):
    digest: str  # of the recording's bytes
    metadata: AudioMetadata


def validate_source(
    name: str,
    source: Source,
    settings: IngestSettings,
    cache: FeatureCache | None,
    alignments: Mapping[str, AlignmentResult] | None = None,
) -> ValidatedSource:
    """Decodes each recording once, and stores its features in `cache` if provided.

    The lines of a plain text source are left to `text_stream`.
    """
    format = resolve_format(source)
    entries = list(itertools.islice(read_source(source, format), 1 if format == "text" else None))
    if not entries:
        raise SonantError(f"{source.path} has no rows in format {format}")
    if format == "text":
        if source.use == "audio" or source.is_held_out:
            raise SonantError(
                f"{source.path} is plain text, but is configured as {source.split or source.use} data"
            )
        return ValidatedSource(name, source, format)
    assign_missing_ids(entries)
    validated = ValidatedSource(name, source, format, len(entries))
    for usage in {id(entry.column_usage): entry.column_usage for entry in entries}.values():
        validated.column_usage |= usage or {}
    if source.use == "all":
        reject_conflicting_rows(entries, source)
    entries = list(_filter_entries(entries, validated))
    if source.use == "text":
        add_text_entries(entries, validated)
    else:
        _add_segments(entries, validated, settings, cache, alignments or {})
    return validated


def _filter_entries(entries: list[ManifestEntry], validated: ValidatedSource) -> Iterator[ManifestEntry]:
    """Applies the checks that need no audio."""
    source, by_id = validated.source, dict[str, ManifestEntry]()
    for entry in entries:
        if entry.id in by_id and _is_other_translation(entry, by_id[entry.id], source):
            entry.id += f"-{get_text_lang(entry, source)}"
        path = entry.recording.path if entry.recording else ""
        if entry.skip_reason:
            validated.add_reject(entry, entry.skip_reason, faulty=False)
        elif entry.error and not (source.use == "text" and entry.text):
            validated.add_reject(entry, entry.error)
        elif _INVALID_CHARACTER.search(f"{entry.id}{path}{entry.speaker}{entry.lang}{entry.source_lang}"):
            validated.add_reject(entry, "id, path or speaker is not UTF-8; save the file as UTF-8")
        elif entry.id in by_id:
            validated.add_reject(entry, f"duplicate id: first used at {by_id[entry.id].location}")
        elif (
            entry.split in ("dev", "test")
            and not source.split
            and (source.use != "all" or entry.text is None)
        ):
            validated.add_reject(entry, f"reserved by the source for {entry.split}", faulty=False)
        else:
            by_id[entry.id] = entry
            yield entry


def _is_other_translation(entry: ManifestEntry, first: ManifestEntry, source: Source) -> bool:
    is_same_audio = entry.span == first.span
    return is_same_audio and get_translation_lang(entry, source) != get_translation_lang(first, source)


def add_text_entries(entries: list[ManifestEntry], validated: ValidatedSource) -> None:
    for entry in entries:
        if error := _find_text_error(entry):
            # A separator line such as `* * *` is excluded, not invalid.
            is_separator = validated.format == "text" and not _INVALID_CHARACTER.search(entry.text or "")
            validated.add_reject(entry, error, faulty=not is_separator)
        else:
            validated.text_entries.append(entry)


def _add_segments(
    entries: list[ManifestEntry],
    validated: ValidatedSource,
    settings: IngestSettings,
    cache: FeatureCache | None,
    alignments: Mapping[str, AlignmentResult],
) -> None:
    recordings = list(dict.fromkeys(entry.recording for entry in entries if entry.recording))
    results = parallel_map(
        functools.partial(_decode_recording, cache), recordings, f"Reading {validated.name}"
    )
    decoded = dict(zip(recordings, results, strict=True))
    validated.cache_keys = {
        FeatureCache.make_key(result.digest, recording.channel)
        for recording, result in decoded.items()
        if isinstance(result, DecodedRecording)
    }
    _clear_original_times(entries, decoded)
    path_split = infer_split_from_path(validated.source.path)
    for entry in entries:
        try:
            segment = _build_segment(entry, validated, decoded, path_split)
        except SonantError as error:
            validated.add_reject(entry, str(error))
        else:
            is_long = segment.transcribed and segment.duration_s > settings.max_duration_s
            if is_long and (
                result := alignments.get(make_alignment_key(entry, validated.source, segment.digest))
            ):
                _add_aligned_segments(segment, result, validated, settings)
            else:
                _add_segment(segment, validated, settings)


def _clear_original_times(
    entries: list[ManifestEntry], decoded: dict[Recording, DecodedRecording | str]
) -> None:
    """Uses a whole clip if its times refer to the recording that it was cut from, as in AMI and MLS.

    Such a clip has one row, and the duration of its span. Embedded clips may be padded, so they are all
    used whole if most of their spans cannot refer to the clip.
    """
    row_counts = Counter(entry.recording for entry in entries)
    embedded, cut_count = [], 0
    for entry in entries:
        result = decoded.get(entry.recording) if entry.recording else None
        if not isinstance(result, DecodedRecording) or row_counts[entry.recording] > 1 or not entry.start_s:
            continue
        clip_s, span_s = result.metadata.duration_s, (entry.end_s or math.inf) - entry.start_s
        is_whole_clip = abs(clip_s - span_s) <= _CLIP_TOLERANCE_S
        if entry.recording and entry.recording.container == "parquet":
            embedded.append(entry)
            is_plausible = entry.end_s is None or clip_s / 2 <= span_s <= clip_s + MAX_OVERSHOOT_S
            cut_count += is_whole_clip or (is_plausible and (entry.end_s or entry.start_s) > clip_s)
        if is_whole_clip:
            entry.start_s, entry.end_s = 0.0, None
    for entry in embedded if 2 * cut_count > len(embedded) else ():
        entry.start_s, entry.end_s = 0.0, None


def _decode_recording(cache: FeatureCache | None, recording: Recording) -> DecodedRecording | str:
    """Returns the digest and metadata, or an error message."""
    try:
        try:
            payload = recording.load_payload()
            digest = compute_digest(payload)
        except OSError as error:  # read errors only; a cache write error must not reject the entry
            return f"unreadable audio: {error}"
        if cache is None:
            return DecodedRecording(digest, RecordingAnalyzer(payload, recording.channel).compute_metadata())
        key = cache.make_key(digest, recording.channel)
        return DecodedRecording(
            digest, cache.read_metadata(key) or cache.add(key, payload, recording.channel)
        )
    except SonantError as error:
        return str(error) if Path(recording.path).is_file() else _format_missing_audio(Path(recording.path))


def _format_missing_audio(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if other := next(filter(Path.exists, map(path.with_suffix, AUDIO_SUFFIXES)), None):
            return f"missing audio: no such file as {path}, but {other.name} exists"
    return f"missing audio: no such file as {path}"


def _build_segment(
    entry: ManifestEntry,
    validated: ValidatedSource,
    decoded: dict[Recording, DecodedRecording | str],
    path_split: Split | None,
) -> Segment:
    if entry.recording is None:
        raise SonantError("missing audio: the row has no audio path")
    if isinstance(result := decoded[entry.recording], str):
        raise SonantError(result)
    if entry.resampled_to and entry.resampled_to < min(result.metadata.sample_rate, SAMPLE_RATE):
        raise SonantError(
            f"unsupported pipe command: it downsamples {result.metadata.sample_rate} Hz audio to "
            f"{entry.resampled_to:g} Hz. Save its output as a file"
        )
    source = validated.source
    transcribed = entry.text is not None and source.use == "all"
    if not transcribed and source.is_held_out:
        raise SonantError(f"no transcript, which {source.split} data requires")
    override = "dev" if source.split == "dev+test" else source.split  # splitting then moves half to test
    split = (override or entry.split or path_split) if transcribed else "train"
    duration_s = _compute_duration_s(entry, result.metadata.duration_s)
    return Segment(
        entry.id,
        validated.name,
        entry,
        entry.recording,
        *result,
        entry.start_s,
        duration_s,
        split,
        transcribed,
    )


def _compute_duration_s(entry: ManifestEntry, recording_s: float) -> float:
    end_s = recording_s if entry.end_s is None else entry.end_s
    if not recording_s:
        raise SonantError("the audio has no samples")
    if not 0 <= entry.start_s < recording_s or end_s > recording_s + MAX_OVERSHOOT_S:
        raise SonantError(
            f"segment outside its recording: {entry.start_s:g} to {end_s:g} s of {recording_s:g} s"
        )
    if end_s <= entry.start_s:
        raise SonantError(f"segment ends before it starts: {entry.start_s:g} to {end_s:g} s")
    duration_s = round(min(end_s, recording_s) - entry.start_s, 9)
    if duration_s < MIN_DURATION_S:
        raise SonantError(f"audio too short: {duration_s:g} s, the minimum is {MIN_DURATION_S} s")
    return duration_s


def _add_segment(segment: Segment, validated: ValidatedSource, settings: IngestSettings) -> None:
    """Keeps valid audio even if its text is invalid, since pretraining needs no text."""
    if segment.transcribed:
        entry = segment.entry
        spoken_text = get_source_text(entry) if get_translation_lang(entry, validated.source) else None
        error = _find_text_error(entry) or _find_length_error(
            spoken_text or entry.text or "", segment.duration_s, settings
        )
        segment.has_text = not error
        if error:
            validated.add_reject(entry, error, audio_kept=True)
    if segment.duration_s <= settings.max_duration_s:
        validated.segments.append(segment)
    else:
        validated.segments.extend(_split_into_chunks(segment, min(CHUNK_DURATION_S, settings.max_duration_s)))


def _add_aligned_segments(
    whole: Segment, result: AlignmentResult, validated: ValidatedSource, settings: IngestSettings
) -> None:
    validated.long_durations_s.append(whole.duration_s)
    whole.entry.text_error = result.error
    aligned = [
        part
        for part in result.segments
        if not _find_length_error(part.text, part.end_s - part.start_s, settings)
    ]
    for segment in split_aligned_segment(whole, aligned) if aligned else [whole]:
        _add_segment(segment, validated, settings)


def _split_into_chunks(segment: Segment, max_duration_s: float) -> Iterator[Segment]:
    chunk_count = math.ceil(segment.duration_s / max_duration_s)
    boundaries = [
        *(round(segment.duration_s * index / chunk_count, 2) for index in range(chunk_count)),
        segment.duration_s,
    ]
    for index in range(chunk_count):
        start_s = segment.start_s + boundaries[index]
        duration_s = round(boundaries[index + 1] - boundaries[index], 9)
        id, split = f"{segment.id}-piece{index + 1:04}", segment.split or "train"
        yield replace(segment, id=id, start_s=start_s, duration_s=duration_s, split=split, transcribed=False)


def _find_text_error(entry: ManifestEntry) -> str | None:
    if entry.text_error:
        return entry.text_error
    if not entry.text:
        return "empty text"
    if _INVALID_CHARACTER.search(entry.text) or _INVALID_CHARACTER.search(entry.source_text or ""):
        return "text is not UTF-8; save the file as UTF-8"
    return None if _ALPHANUMERIC.search(entry.text) else "empty text: no letter or digit"


def _find_length_error(text: str, duration_s: float, settings: IngestSettings) -> str | None:
    if duration_s > settings.max_duration_s:
        return (
            f"audio too long for one transcript: {duration_s:g} s, where max_duration_s is "
            f"{settings.max_duration_s:g}. Provide segments or subtitles, or let the pipeline's "
            "align stage cut it"
        )
    character_count = len(" ".join(text.split())) + 2 * len(_SYLLABIC.findall(text))
    if character_count > _EXTRA_CHARACTERS + settings.max_characters_per_s * duration_s:
        return f"text too long for its audio: {len(text):,} characters in {duration_s:g} s"
    return None
