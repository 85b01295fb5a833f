"""Reading of plain or gzipped user text files, with size limits."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from sonant.errors import SonantError

MAX_LINE_CHARACTERS = 1_000_000

MAX_FILE_BYTES = 8 << 30

MAX_DOCUMENT_BYTES = 256 << 20


_BLOCK_CHARACTERS = 1 << 16


class NotTextError(SonantError):
    """The file is binary, or in an encoding other than the requested one."""


def read_lines(
    path: Path,
    keep_blank: bool = False,
    *,
    strict: bool = False,
    encoding: str = "utf-8-sig",
    max_characters: int = MAX_LINE_CHARACTERS,
) -> Iterator[tuple[int, str]]:
    """Yield (line number, line without its newline), skipping blank lines unless `keep_blank`.

    Invalid UTF-8 raises if `strict`. Otherwise it decodes to U+FFFD, so that a corpus reader rejects only
    the affected entries.
    """
    for first_number, block in read_line_blocks(
        path, strict=strict, encoding=encoding, max_characters=max_characters
    ):
        numbered = enumerate(block.split("\n"), first_number)
        yield from numbered if keep_blank else [item for item in numbered if item[1].strip()]


def read_line_blocks(
    path: Path,
    *,
    strict: bool = False,
    encoding: str = "utf-8-sig",
    max_characters: int = MAX_LINE_CHARACTERS,
) -> Iterator[tuple[int, str]]:
    """Yield (first line number, whole lines joined by newlines). The options are those of `read_lines`."""
    character_count, line_count, partial_line = 0, 0, ""
    with _open_text(path, MAX_FILE_BYTES, encoding, strict) as file:
        while block := file.read(_BLOCK_CHARACTERS) or (partial_line and "\n"):
            if (character_count := character_count + len(block)) > MAX_FILE_BYTES:
                raise make_size_error(path, MAX_FILE_BYTES)
            _require_text(path, block)
            # Concatenated files keep their byte-order marks at the start of a line.
            text = f"\n{partial_line}{block}".replace("\n\ufeff", "\n")[1:]
            if len(text.partition("\n")[0]) > max_characters:  # the other lines are shorter than a block
                raise SonantError(
                    f"{path}:{line_count + 1} exceeds the limit of {max_characters:,} characters per line"
                )
            lines, newline, partial_line = text.rpartition("\n")
            if newline:
                yield line_count + 1, lines
                line_count += lines.count("\n") + 1


def read_stripped_lines(path: Path, **options: Any) -> list[tuple[int, str]]:
    """`read_lines` for a file that must be valid throughout, such as a lexicon or a phrase list."""
    return [(number, line.strip()) for number, line in read_lines(path, strict=True, **options)]


def read_document(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """Read a whole file, for formats that are not line-oriented."""
    with _open_text(path, limit) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise make_size_error(path, limit)
    _require_text(path, text)
    return text


def read_head(path: Path) -> str:
    """Read enough of a file to detect its format."""
    with _open_text(path, MAX_FILE_BYTES) as file:
        head = file.read(1 << 14)
    if get_uncompressed_suffix(path) != ".txt":  # a .txt file may be documentation that no reader uses
        _require_text(path, head)
    return head


def read_key_value_lines(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (`path:line`, key, value) for each `key value...` line."""
    for number, line in read_lines(path):
        key, *value = line.split(maxsplit=1)
        yield f"{path}:{number}", key, "".join(value).strip()


def get_uncompressed_suffix(path: Path) -> str:
    """Return the lower-case suffix, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def make_size_error(path: Path, limit: int) -> SonantError:
    return SonantError(f"{path} exceeds the limit of {limit >> 20:,} MiB for this file type")


def _require_text(path: Path, text: str) -> None:
    if "\0" in text:
        raise NotTextError(f"{path} is not UTF-8 text, but binary or UTF-16; save it as UTF-8")


@contextlib.contextmanager
def _open_text(path: Path, limit: int, encoding: str = "utf-8-sig", strict: bool = False) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > limit:
            raise make_size_error(path, limit)
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding=encoding, errors="strict" if strict else "replace") as file:
            yield file
    except UnicodeDecodeError as error:
        raise NotTextError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise SonantError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
