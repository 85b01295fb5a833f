"""Keeps one transcript for audio that several rows or sources list."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.languages import get_origin_lang, get_translation_lang
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.corpus.settings import Source
from sonant.errors import SonantError

_BOUNDARY_TOLERANCE_S = 0.05  # manifests round times differently

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")


def is_same_text(first: str, second: str) -> bool:
    """Ignores case, spaces and punctuation."""
    return _NON_ALPHANUMERIC.sub("", first.casefold()) == _NON_ALPHANUMERIC.sub("", second.casefold())


def reject_conflicting_rows(entries: list[ManifestEntry], source: Source) -> None:
    """Rejects rows with the same audio and different transcripts. Raises if an unread column differs too."""
    by_span: dict[object, list[ManifestEntry]] = defaultdict(list)
    for entry in entries:
        is_valid = entry.recording and entry.text and not (entry.error or entry.skip_reason)
        if is_valid and not get_translation_lang(entry, source):
            # Rows without an end all include the end of the recording, wherever they start.
            by_span[entry.recording if entry.end_s is None else entry.span].append(entry)
    for first, *others in by_span.values():
        other = next(
            (entry for entry in others if not is_same_text(entry.text or "", first.text or "")), None
        )
        if other is None:
            continue
        cells, other_cells = first.metadata or {}, other.metadata or {}
        unread = [
            n for n in cells | other_cells if cells.get(n) != other_cells.get(n) and n not in source.metadata
        ]
        if unread:
            raise SonantError(
                f"{first.location} and {other.location} have the same audio and different transcripts, and "
                f"differ in the unread columns {', '.join(unread)[:300]}. If those give times or a channel, "
                "map them with `columns: {start: NAME, end: NAME, channel: NAME}`; otherwise list them in "
                "the source's `metadata`"
            )
        for entry in (first, *others):
            entry.error = (
                f"conflicting transcripts: {(other if entry is first else first).location} has the same "
                "audio; give each row its start and end, or its channel"
            )


def apply_corrections(sources: list[ValidatedSource]) -> list[str]:
    """Where two sources transcribe the same audio, the later text wins. Returns notes for the user.

    The earlier row keeps its id, speaker and split, so that a correction leaves the audio table unchanged.
    """
    transcribed = [source for source in sources if any(segment.transcribed for segment in source.segments)]
    # The clips of `sonant select` are newer than the rows that they were cut from, wherever they are listed.
    transcribed.sort(key=lambda source: any(segment.entry.origin for segment in source.segments))
    index, notes = _SegmentIndex(), []
    for source in transcribed:
        kept, corrected_count = [], 0
        for segment in source.segments:
            candidates = index.find_matches(segment, source) if segment.has_text else ()
            matches = [old for old in candidates if _is_correction(segment, old)]
            changed = [old for old in matches if old.entry.text != segment.entry.text]
            reason = f"listed by an earlier source: {matches[0].entry.location}" if matches else ""
            for old in changed:
                reason = f"merged as a correction: {old.entry.location} had {old.entry.text!r}"
                _replace_transcript(old, segment.entry)
            corrected_count += bool(changed)
            # A held-out row stays, and `remove_leaks` excludes its copies from training.
            if matches and segment.split in (None, "train", *(old.split for old in matches)):
                source.rejects.append(segment.make_exclusion(reason))
            else:
                kept.append(segment)
        source.segments = kept
        if source is not transcribed[-1]:
            index.add_source(source)
        if corrected_count:
            notes.append(f"{source.name}: replaces the transcripts of {corrected_count:,} earlier row(s).")
    for source in transcribed if notes else ():  # a correction may have replaced an invalid transcript
        valid_ids = {segment.id for segment in source.segments if segment.has_text}
        source.rejects = [item for item in source.rejects if not (item.audio_kept and item.id in valid_ids)]
    return notes


def _is_correction(later: Segment, earlier: Segment) -> bool:
    """A copy of held-out audio, or a row declared as training data, is a leak and changes no reference."""
    if earlier.split in (None, "train"):
        return True
    is_same_file = Path(later.recording.path).samefile(earlier.recording.path)
    return is_same_file and later.split != "train"


def _replace_transcript(segment: Segment, correction: ManifestEntry) -> None:
    segment.entry.text, segment.has_text = correction.text, True
    if not get_origin_lang(correction):
        segment.entry.lang = correction.lang or segment.entry.lang
    segment.entry.source_text = correction.source_text or segment.entry.source_text


class _SegmentIndex:
    """Finds the transcribed segments with the same samples and, for translations, target language."""

    def __init__(self) -> None:
        self._buckets: dict[tuple, list[Segment]] = defaultdict(list)

    def add_source(self, source: ValidatedSource) -> None:
        for segment in source.segments:
            if segment.transcribed:
                self._buckets[_make_key(segment, source), int(segment.start_s)].append(segment)

    def find_matches(self, segment: Segment, source: ValidatedSource) -> Iterator[Segment]:
        key = _make_key(segment, source)
        for second in {int(segment.start_s + sign * _BOUNDARY_TOLERANCE_S) for sign in (-1, 1)}:
            for other in self._buckets.get((key, second), ()):
                offsets_s = other.start_s - segment.start_s, other.end_s - segment.end_s
                if max(map(abs, offsets_s)) <= _BOUNDARY_TOLERANCE_S:
                    yield other


def _make_key(segment: Segment, source: ValidatedSource) -> tuple:
    channel = segment.recording.channel if segment.metadata.channels > 1 else -1
    return segment.metadata.content_hash, channel, get_translation_lang(segment.entry, source.source)
