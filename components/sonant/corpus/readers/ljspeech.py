"""LJSpeech's `metadata.csv`, which has no header."""

import re
from collections.abc import Iterator
from pathlib import Path

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.column_names import find_columns
from sonant.corpus.settings import Source
from sonant.utils.delimited import split_line
from sonant.utils.paths import get_stem, has_audio_reference, has_audio_suffix
from sonant.utils.text_files import get_uncompressed_suffix, read_head, read_lines

_HEAD_PATTERN = re.compile(r"\s*[^|\t,;\n]+\|")


def is_ljspeech(path: Path) -> bool:
    csv_path = _get_csv_path(path)
    if (
        get_uncompressed_suffix(csv_path) != ".csv"
        or not csv_path.is_file()
        or not _HEAD_PATTERN.match(read_head(csv_path))
    ):
        return False
    first_cells = read_head(csv_path).lstrip().partition("\n")[0].split("|")
    return not has_audio_reference(first_cells[0]) and len(find_columns(first_cells, {})) < 2


def read_ljspeech(path: Path, source: Source) -> Iterator[ManifestEntry]:
    """Lines are `id|text|normalised text`. Quotes are literal unless the id is quoted too."""
    csv_path = _get_csv_path(path)
    resolver = PathResolver(csv_path.parent)
    for line_number, line in read_lines(csv_path):
        name, *texts = map(str.strip, split_line(line, "|") if line.startswith('"') else line.split("|"))
        normalized = next(filter(None, reversed(texts)), "")
        entry = ManifestEntry(
            f"{csv_path}:{line_number}", get_stem(name) if has_audio_suffix(name) else name, text=normalized
        )
        if any(texts[2:]):
            entry.text_error = f"too many cells: {len(texts) + 1}, where LJSpeech has 3"
        elif len(normalized.split()) == 1 and len(texts[0].split()) > 2:
            entry.text_error = f"the last cell is not the normalised text: {normalized}; add a header row"
        if name or normalized:
            yield entry.resolve_audio(name, resolver)


def _get_csv_path(path: Path) -> Path:
    return path / "metadata.csv" if path.is_dir() else path
