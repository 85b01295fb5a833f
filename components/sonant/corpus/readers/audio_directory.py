"""Directories of audio files, with optional sidecar transcripts or subtitles."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sonant.audio.recording import Recording
from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.readers.sidecars import (
    Listing,
    Sidecar,
    StemKey,
    get_audio_stems,
    index_sidecars,
    pair_sidecars,
    parse_sidecar_name,
)
from sonant.corpus.readers.subtitles import SUBTITLE_SUFFIXES, read_cues
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.paths import (
    get_stem,
    has_audio_suffix,
    is_readme_or_license,
    log_skipped_files,
    walk_directory,
)
from sonant.utils.text_files import get_uncompressed_suffix, read_document, read_head

MAX_TRANSCRIPT_BYTES = 16 << 20

_GENERIC_DIRECTORY_NAME = re.compile(
    r"data|(?:audio|clip|flac|mp3|recording|sound|wav)s?(?:[-_]?(?:\d\dk?|files))?", re.IGNORECASE
)

_LIST_SUFFIXES = (".txt", ".csv", ".tsv")

_CELL_OR_WORD = re.compile(r'[^\s,;|"]+')

_TIMIT_SPAN = re.compile(r"^0 \d+ ")


def is_audio_directory(path: Path) -> bool:
    if path.is_file():
        return has_audio_suffix(path.name) or path.suffix.lower() in SUBTITLE_SUFFIXES
    return any(has_audio_suffix(name) for _, names in walk_directory(path) for name in names)


def has_sidecar_transcripts(path: Path) -> bool:
    first_directories = itertools.islice(walk_directory(path), 50)
    listings = ({directory: names} for directory, names in first_directories)
    return any(pair_sidecars(listing, index_sidecars(listing, "en")) for listing in listings)


def read_audio_directory(path: Path, source: Source) -> Iterator[ManifestEntry]:
    root = path if path.is_dir() else path.parent
    listing = dict(walk_directory(path)) if path.is_dir() else {root: _list_related_files(path)}
    sidecars = index_sidecars(listing, source.lang)
    paired = pair_sidecars(listing, sidecars)
    if not paired and source.use == "all":
        _check_no_transcript_list(root, listing)
    for directory, names in listing.items():
        parents = directory.relative_to(root).parts
        split = infer_split(*parents)
        speaker = next(filter(_is_speaker_directory, parents), None)
        for name in filter(has_audio_suffix, names):
            file = f"{directory}/{name}"
            entry = ManifestEntry(file, recording=Recording(file), speaker=speaker, split=split)
            if sidecar := paired.get((directory, get_stem(name))):
                # A file that the user named is read in the language of its tag.
                lang = sidecar.lang if sidecar.path == path and sidecar.lang else source.lang
                yield from _read_transcript(entry, sidecar, lang)
            else:
                yield entry
    yield from _iter_orphan_transcripts(sidecars, paired)
    if path.is_dir():
        used = {sidecar.path for sidecar in paired.values()}
        log_skipped_files(
            root,
            (
                name
                for directory, names in listing.items()
                for name in names
                if not has_audio_suffix(name) and directory / name not in used
            ),
        )


def _list_related_files(file: Path) -> list[str]:
    """The names of `file` (audio or subtitles) and of its counterparts with the same stem."""
    names = sorted(other.name for other in file.parent.iterdir())
    stems = get_audio_stems(names)
    if has_audio_suffix(file.name):
        others = (name for name in names if name.startswith(f"{file.stem}.") and not has_audio_suffix(name))
        return [file.name, *(n for n in others if parse_sidecar_name(file.parent / n, stems)[0] == file.stem)]
    stem, _ = parse_sidecar_name(file, stems)
    return [file.name, *(name for name in names if has_audio_suffix(name) and get_stem(name) == stem)]


def _is_speaker_directory(directory: str) -> bool:
    return not _GENERIC_DIRECTORY_NAME.fullmatch(directory) and not infer_split(directory)


def _iter_orphan_transcripts(
    sidecars: dict[StemKey, Sidecar], paired: dict[StemKey, Sidecar]
) -> Iterator[ManifestEntry]:
    """Transcripts without audio. A .txt file counts only in a directory with paired .txt transcripts."""
    used = {sidecar.path for sidecar in paired.values()}
    txt_directories = {file.parent for file in used if file.suffix.lower() == ".txt"}
    for (directory, stem), (file, _, _) in sidecars.items():
        is_unrelated = (
            directory not in txt_directories
            or is_readme_or_license(file.name)
            or (directory, get_stem(stem)) in paired
        )
        if file not in used and not (is_unrelated and file.suffix.lower() == ".txt"):
            yield ManifestEntry(str(file), stem, error="missing audio: no recording has this stem")


def _check_no_transcript_list(root: Path, listing: Listing) -> None:
    """Raises if a transcript list in an unknown format would leave the corpus silently untranscribed."""
    stems = {stem for names in listing.values() for stem in get_audio_stems(names)}
    for name in listing[root]:
        if (
            name == "text" or get_uncompressed_suffix(root / name) in _LIST_SUFFIXES
        ) and not is_readme_or_license(name):
            head = read_head(root / name).replace("\0", "")  # Excel's "Unicode text" is UTF-16
            lines = [_CELL_OR_WORD.findall(line) for line in head.split("\n")]
            matching = [line for line in lines if line and get_stem(line[0]) in stems]
            if sum(any(map(str.isalpha, line[1:])) for line in matching) >= min(2, len(stems)):
                raise SonantError(
                    f"{root / name} appears to list the transcripts of {root} in an unknown format. "
                    "Convert it to a UTF-8 table with the header `audio,text`, or set `use: audio`"
                )


def _read_transcript(entry: ManifestEntry, sidecar: Sidecar, lang: str) -> list[ManifestEntry]:
    transcript = sidecar.path
    try:
        if not sidecar.matches_language(lang):
            raise SonantError(
                f"transcript in another language: {transcript} is tagged {sidecar.lang}, but the source's "
                f"lang is {lang}. If that is the spoken language, set lang to {sidecar.lang}"
            )
        entry = replace(entry, lang=sidecar.lang)
        document = read_document(transcript, MAX_TRANSCRIPT_BYTES)
        if transcript.suffix.lower() in SUBTITLE_SUFFIXES:
            if cues := list(read_cues(entry, transcript, document)):
                return cues
            raise SonantError(f"{transcript} has no cues")
    except SonantError as error:
        return [replace(entry, text="", text_error=str(error))]
    # TIMIT, detected by its .PHN files, prefixes a transcript with the start and end sample.
    if _TIMIT_SPAN.match(document) and any(
        transcript.with_suffix(suffix).exists() for suffix in (".PHN", ".phn")
    ):
        document = _TIMIT_SPAN.sub("", document)
    lines = [line.strip() for line in document.strip().split("\n")]
    multiline_text = "\n".join(lines) if len(lines) > 1 else None
    return [replace(entry, text=" ".join(filter(None, lines)), multiline_text=multiline_text)]
