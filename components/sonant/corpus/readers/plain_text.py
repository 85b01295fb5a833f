"""Plain text, one entry per line."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.settings import Source
from sonant.utils.paths import is_readme_or_license, walk_directory
from sonant.utils.text_files import get_uncompressed_suffix, read_line_blocks


class EntryBatch(NamedTuple):
    """Consecutive entries, in a form that is cheap to send to a worker process."""

    character_count: int
    read_entries: Callable[[], list[ManifestEntry]]


def is_text(path: Path) -> bool:
    return any(get_uncompressed_suffix(file) in (".txt", ".text", "") for file in list_text_files(path))


def list_text_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (directory / name for directory, names in walk_directory(path) for name in names)
    return [
        file
        for file in files
        if get_uncompressed_suffix(file) == ".txt" and not is_readme_or_license(file.name)
    ]


def read_text(path: Path, source: Source) -> Iterator[ManifestEntry]:
    return (entry for batch in read_text_batches(path) for entry in batch.read_entries())


def read_text_batches(path: Path) -> Iterator[EntryBatch]:
    for file in list_text_files(path):
        name = file.relative_to(path).as_posix() if path.is_dir() else file.name
        for first_number, block in read_line_blocks(file):
            yield EntryBatch(len(block), partial(_parse_block, str(file), name, first_number, block))


def _parse_block(file: str, name: str, first_number: int, block: str) -> list[ManifestEntry]:
    name = name.encode(errors="replace").decode()  # a filename need not be UTF-8, but an id must
    return [
        ManifestEntry(f"{file}:{number}", f"{name}:{number}", text=text)
        for number, line in enumerate(block.split("\n"), first_number)
        if (text := line.strip())
    ]
