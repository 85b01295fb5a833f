"""CMU Sphinx corpora such as AN4: `.fileids` and `.transcription` files under `etc/`."""

import re
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.transcript_join import join_transcripts
from sonant.corpus.settings import Source
from sonant.utils.paths import list_directory
from sonant.utils.text_files import read_lines

_TRANSCRIPT_LINE = re.compile(r"(.*)\(([^()]+)\)\s*")
_MARKERS = re.compile(r"</?s>|<sil>|\+\+\S+\+\+|(?<=\S)\(\d\)")


def is_sphinx(path: Path) -> bool:
    return any(fileids.suffix == ".fileids" for fileids in _find_fileids(path))


def read_sphinx(path: Path, source: Source) -> Iterator[ManifestEntry]:
    for fileids in _find_fileids(path):
        entries = _read_fileids(fileids)
        yield from join_transcripts(entries, _read_transcripts(fileids.with_suffix(".transcription")))


def _find_fileids(path: Path) -> list[Path]:
    files = [path] if path.is_file() else list_directory(path / "etc")
    return sorted(
        {file.with_suffix(".fileids") for file in files if file.suffix in (".fileids", ".transcription")}
    )


def _read_fileids(fileids: Path) -> Iterator[ManifestEntry]:
    resolver = PathResolver(fileids.parent.parent if fileids.parent.name else Path(".."))
    split = infer_split(fileids.stem)
    for line_number, line in read_lines(fileids):
        name = line.strip().replace("\\", "/")
        *directories, id = name.split("/")
        speaker = directories[-1] if directories else None
        entry = ManifestEntry(f"{fileids}:{line_number}", id, speaker=speaker, split=split)
        yield entry.resolve_audio(name, resolver)


def _read_transcripts(path: Path) -> Iterator[tuple[str, str, str]]:
    """Lines are `<s> WORDS </s> (id)`. Removes silence, filler and pronunciation markers."""
    for line_number, line in read_lines(path):
        text, id = (
            match.groups() if (match := _TRANSCRIPT_LINE.fullmatch(line)) else (line, f"line-{line_number}")
        )
        yield f"{path}:{line_number}", id.rpartition("/")[2], " ".join(_MARKERS.sub("", text).split())
