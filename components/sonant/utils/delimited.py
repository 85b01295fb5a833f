"""Tolerant CSV and TSV parsing: an unbalanced quote never consumes the following rows."""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sonant.errors import SonantError
from sonant.utils.paths import has_audio_reference
from sonant.utils.text_files import MAX_LINE_CHARACTERS, read_lines

DELIMITERS = "\t,;|"

_MAX_CELL_LINES = 20

_QUOTED = re.compile(r'"(?:[^"]|"")*"')


csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


def split_line(line: str, delimiter: str) -> list[str]:
    """Quotes that are invalid CSV are treated as literal text."""
    return _parse_csv_line(line, delimiter) or line.split(delimiter)


def split_lines(
    lines: Iterator[tuple[int, str]], delimiter: str, column_count: int, literal_quotes: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. With `literal_quotes`, as in most TSV, quotes are text."""
    lookahead: deque[tuple[int, str]] = deque()
    while numbered := lookahead.popleft() if lookahead else next(lines, None):
        number, line = numbered
        cells = _parse_csv_line(line, delimiter)
        if cells is None:
            lookahead.extend(itertools.islice(lines, _MAX_CELL_LINES - len(lookahead)))
            cells = _parse_multiline_row(line, lookahead, delimiter, column_count)
        elif literal_quotes and '"' in line and line.count(delimiter) < column_count:
            cells = None
        yield number, cells or [_unquote_cell(cell, literal_quotes) for cell in line.split(delimiter)]


def read_tsv(path: Path, required: tuple[str, ...]) -> list[tuple[int, dict[str, str]]]:
    """Return (line number, record) for each row of a UTF-8 table whose header has the `required` names."""
    lines = read_lines(path, strict=True)
    names = [name.strip().lower() for name in split_line(next(lines, (0, ""))[1], "\t")]
    if missing := [name for name in required if name not in names]:
        raise SonantError(f"{path}: the tab-separated header line lacks {', '.join(missing)}")
    rows = split_lines(lines, "\t", len(names), literal_quotes=False)
    return [(number, dict(zip(names, cells, strict=False))) for number, cells in rows]


def _parse_csv_line(text: str, delimiter: str) -> list[str] | None:
    if '"' not in text:
        return text.split(delimiter)
    with contextlib.suppress(csv.Error):
        return next(csv.reader([text], delimiter=delimiter, strict=True, skipinitialspace=True))
    return None


def _parse_multiline_row(
    line: str, lookahead: deque[tuple[int, str]], delimiter: str, column_count: int
) -> list[str] | None:
    """Parse a row with line breaks in a quoted cell, consuming its lines from `lookahead`."""
    row_count = int(_is_possible_row(line, delimiter, column_count))
    for consumed, (_, next_line) in enumerate(lookahead, 1):
        row_count += _is_possible_row(next_line, delimiter, column_count)
        if row_count > 1:
            break
        line += f" {next_line}"
        if '"' in next_line and (cells := _parse_csv_line(line, delimiter)) and len(cells) == column_count:
            for _ in range(consumed):
                lookahead.popleft()
            return cells
    return None


def _is_possible_row(line: str, delimiter: str, column_count: int) -> bool:
    return has_audio_reference(line) or (delimiter != "," and line.count(delimiter) >= column_count - 1)


def _unquote_cell(cell: str, literal_quotes: bool) -> str:
    """Spreadsheets write doubled quotes inside a quoted cell, even in TSV."""
    is_quoted = ('""' in cell or not literal_quotes) and _QUOTED.fullmatch(cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell
