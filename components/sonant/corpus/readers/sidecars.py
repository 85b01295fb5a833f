"""Pairs recordings with their transcript and subtitle files, by stem, extra suffixes and language tag."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.readers.subtitles import SUBTITLE_SUFFIXES
from sonant.text.languages import find_language, get_base_language
from sonant.utils.paths import get_stem, has_audio_suffix

Listing = dict[Path, list[str]]  # the file names in each directory

StemKey = tuple[Path, str]  # directory, and stem of a recording

_TRANSCRIPT_SUFFIXES = (*SUBTITLE_SUFFIXES, ".lab", ".txt")  # in order of precedence

# Extra suffixes that mark a transcript. Some are also ISO 639-3 codes.
_QUALIFIERS = frozenset(
    ("asr", "auto", "captions", "cc", "fix", "new", "normalized", "old", "original", "raw", "sdh", "srt")
) | {"sub", "subs", "subtitles", "transcript", "transcription", "vtt"}

# Extra suffixes of subtitles that do not transcribe the whole recording.
_NOT_TRANSCRIPT = re.compile(
    r"(?i)chapters?|chat|descriptions?|forced|metadata|thumbnails|(?:cd|ch|disc|ep?|part|pt|s\d+e)?[-_ ]?\d+"
)


class Sidecar(NamedTuple):
    path: Path
    extra_suffixes: tuple[str, ...]  # between the recording's stem and the extension
    lang: str | None  # the first of them that is a language

    def matches_language(self, lang: str) -> bool:
        return self.lang is None or get_base_language(self.lang) == get_base_language(lang)


def get_audio_stems(names: list[str]) -> set[str]:
    return set(map(get_stem, filter(has_audio_suffix, names)))


def index_sidecars(listing: Listing, lang: str) -> dict[StemKey, Sidecar]:
    """Return the best transcript file for each stem in each directory, given the source's `lang`."""
    stems = {directory: get_audio_stems(names) for directory, names in listing.items()}
    all_stems = set[str]().union(*stems.values())
    candidates = defaultdict(list)
    for directory, names in listing.items():
        for name in names:
            if name.lower().endswith(_TRANSCRIPT_SUFFIXES):
                stem, sidecar = parse_sidecar_name(directory / name, stems[directory] or all_stems)
                candidates[directory, stem].append(sidecar)
    return {key: min(group, key=lambda item: _rank_sidecar(item, lang)) for key, group in candidates.items()}


def parse_sidecar_name(path: Path, stems: Collection[str]) -> tuple[str, Sidecar]:
    """Remove extra suffixes from the name of `path` until it is one of `stems`, or none can be removed.

    A text file may have only known ones, since `talk.notes.txt` is not a transcript.
    """
    is_subtitles = path.suffix.lower() in SUBTITLE_SUFFIXES
    stem, extra_suffixes, lang = path.stem, list[str](), None
    while stem not in stems and "." in stem:
        head, _, suffix = stem.rpartition(".")
        is_qualifier = suffix.lower() in _QUALIFIERS or has_audio_suffix(stem)
        tag = None if is_qualifier or _NOT_TRANSCRIPT.fullmatch(suffix) else find_language(suffix)
        if not (is_qualifier or tag or (is_subtitles and not _NOT_TRANSCRIPT.fullmatch(suffix))):
            break
        stem, extra_suffixes, lang = head, [suffix, *extra_suffixes], tag or lang
    return stem, Sidecar(path, tuple(extra_suffixes), lang)


def pair_sidecars(listing: Listing, sidecars: dict[StemKey, Sidecar]) -> dict[StemKey, Sidecar]:
    """Pairs by stem, within the recording's directory or, for a unique stem, from one without audio."""
    recordings = [
        (directory, stem) for directory, names in listing.items() for stem in get_audio_stems(names)
    ]
    stem_counts = Counter(stem for _, stem in (*recordings, *sidecars))
    audio_directories = {directory for directory, _ in recordings}
    unique = {
        stem: sidecar
        for (directory, stem), sidecar in sidecars.items()
        if stem_counts[stem] == 2 and directory not in audio_directories
    }
    return {key: sidecar for key in recordings if (sidecar := sidecars.get(key) or unique.get(key[1]))}


def _rank_sidecar(sidecar: Sidecar, lang: str) -> tuple[object, ...]:
    """The sort key: language, subtitles before text, the closest tag, format, the fewest extra suffixes."""
    extension = sidecar.path.suffix.lower()
    return (
        not sidecar.matches_language(lang),
        extension not in SUBTITLE_SUFFIXES,
        (sidecar.lang or "").lower() != lang.lower().replace("_", "-"),
        sidecar.lang is None,
        _TRANSCRIPT_SUFFIXES.index(extension),
        "normalized" not in sidecar.extra_suffixes,
        len(sidecar.extra_suffixes),
        sidecar.path.name,
    )
