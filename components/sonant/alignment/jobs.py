"""Finds the entries of a corpus that are too long to train on without alignment. Loads no model."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sonant.audio.containers import exceeds_duration
from sonant.audio.recording import Recording, compute_digest
from sonant.corpus.alignments import make_alignment_key
from sonant.corpus.languages import get_text_lang, get_translation_lang
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.readers.registry import read_source, resolve_format
from sonant.corpus.settings import IngestSettings, Source
from sonant.errors import SonantError
from sonant.utils.garbage_collection import suspend_full_gc

# Speech has about 14 bytes of text per second. Opening the audio of every short row would take minutes,
# so a one-line transcript with less than this per second of `max_duration_s` is taken to be short.
MIN_TEXT_BYTES_PER_S = 4

_PROBE_TOLERANCE_S = 0.1  # `exceeds_duration` adds this to its limit


class AlignmentJob(NamedTuple):
    key: str
    id: str
    recording: Recording
    start_s: float
    end_s: float | None
    lang: str
    transcript: str


@suspend_full_gc()
def find_jobs(settings: IngestSettings) -> list[AlignmentJob]:
    """Return one job per distinct content. Unreadable sources and audio are left for ingest to report."""
    jobs: dict[str, AlignmentJob] = {}
    for source in settings.sources:
        with suppress(SonantError):
            jobs.update((job.key, job) for job in _iter_source_jobs(source, settings.max_duration_s))
    return list(jobs.values())


def _iter_source_jobs(source: Source, max_duration_s: float) -> Iterator[AlignmentJob]:
    if source.use != "all" or (format := resolve_format(source)) == "text":
        return
    for entry in read_source(source, format):
        if not (entry.recording and _may_need_alignment(entry, source, max_duration_s)):
            continue
        with suppress(SonantError, OSError):
            payload = entry.recording.load_payload()
            if exceeds_duration(payload, entry.start_s + max_duration_s - _PROBE_TOLERANCE_S):
                yield AlignmentJob(
                    make_alignment_key(entry, source, compute_digest(payload)),
                    entry.id or Path(entry.recording.path).name,
                    entry.recording._replace(path=str(Path(entry.recording.path).absolute())),
                    entry.start_s,
                    entry.end_s,
                    get_text_lang(entry, source),
                    entry.transcript,
                )


def _may_need_alignment(entry: ManifestEntry, source: Source, max_duration_s: float) -> bool:
    text = entry.transcript
    if entry.end_s is not None:
        is_long = entry.end_s - entry.start_s > max_duration_s
    else:
        is_long = "\n" in text or len(text.encode(errors="replace")) >= MIN_TEXT_BYTES_PER_S * max_duration_s
    is_invalid = entry.error or entry.text_error or entry.skip_reason or entry.start_s < 0 or "\ufffd" in text
    return is_long and bool(text) and not is_invalid and not get_translation_lang(entry, source)
