"""CSV, TSV and spreadsheet manifests, and Common Voice directories."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.column_names import find_columns
from sonant.corpus.readers.columns import Record, fill_entries, require_columns
from sonant.corpus.readers.spreadsheet import is_spreadsheet, read_sheets
from sonant.corpus.settings import Column, Source
from sonant.errors import SonantError
from sonant.utils.delimited import DELIMITERS, split_line, split_lines
from sonant.utils.paths import has_audio_reference, has_audio_suffix
from sonant.utils.text_files import get_uncompressed_suffix, read_document, read_head, read_lines

TABLE_SUFFIXES = (".csv", ".tsv", ".psv", ".tab")

_MAX_HEADER_LINE = 20  # allows titles and notes above the header


class _Header(NamedTuple):
    line_number: int  # 0 if the table has no header
    delimiter: str
    names: list[str]
    quoted: bool = False


def is_table(path: Path) -> bool:
    if is_spreadsheet(path):
        return any(_lists_audio(rows, {}) for rows in read_sheets(path).values())
    suffix = get_uncompressed_suffix(path)
    if suffix not in (*TABLE_SUFFIXES, ".txt") or not path.is_file():
        return False
    if suffix == ".txt":
        return has_audio_reference(read_head(path)) and _has_audio_and_text_columns(path)
    return has_audio_reference(read_head(path)) or _has_audio_and_text_columns(path)


def _has_audio_and_text_columns(path: Path) -> bool:
    return {"audio", "text"} <= find_columns(_detect_header(path, {}).names, {}).keys()


def read_table(path: Path, source: Source) -> Iterator[ManifestEntry]:
    if is_spreadsheet(path):
        return _read_workbook(path, source)
    header = _detect_header(path, source.columns)
    lines = itertools.dropwhile(lambda line: line[0] <= header.line_number, read_lines(path))
    literal_quotes = header.delimiter in ("\t", "|") and not header.quoted
    rows = _iter_rows(
        str(path), header, split_lines(lines, header.delimiter, len(header.names), literal_quotes), source
    )
    return iter(fill_entries(rows, source, PathResolver(path.parent, _read_audio_root(path))))


def _read_workbook(path: Path, source: Source) -> Iterator[ManifestEntry]:
    """Reads each sheet that lists audio, or else the first. A sheet's name may declare a split."""
    sheets = {name: rows for name, rows in read_sheets(path).items() if rows}
    selected = [name for name, rows in sheets.items() if _lists_audio(rows, source.columns)] or [*sheets][:1]
    skipped = {f"sheet {name}": "not read: it lists no audio" for name in sheets if name not in selected}
    for name in selected:
        header = _detect_sheet_header(sheets[name], source.columns)
        rows = itertools.islice(enumerate(sheets[name], 1), header.line_number, None)
        label = f"{path}[{name}]" if len(sheets) > 1 else str(path)
        for entry in fill_entries(_iter_rows(label, header, rows, source), source, PathResolver(path.parent)):
            entry.split = entry.split or (infer_split(name) if len(selected) > 1 else None)
            if entry.column_usage:
                entry.column_usage.update(skipped)
            yield entry


def _lists_audio(rows: list[list[str]], overrides: Mapping[Column, str]) -> bool:
    fields = find_columns(_detect_sheet_header(rows, overrides).names, overrides)
    cells = itertools.chain.from_iterable(rows[: _MAX_HEADER_LINE + 1])
    has_keyed_texts = "text" in fields and ("audio" in fields or "id" in fields)
    return has_keyed_texts or any(map(has_audio_reference, cells))


def _iter_rows(
    label: str, header: _Header, rows: Iterable[tuple[int, list[str]]], source: Source
) -> Iterator[tuple[ManifestEntry, Record]]:
    if not header.names:
        raise SonantError(f"{label} has no header row; add one that names its columns, such as `audio,text`")
    names = [name.strip() or f"column {index}" for index, name in enumerate(header.names, 1)]
    fields = find_columns(names, source.columns)
    if repeated := [name for matches in fields.values() for name in matches if names.count(name) > 1]:
        raise SonantError(
            f"{label} has more than one column named {repeated[0]!r}; rename or remove the others"
        )
    # Unquoted text in the last column may contain the delimiter.
    joins_overflow = header.delimiter in (",", ";") and fields.get("text", [""])[0] == names[-1]
    last, is_first = len(names) - 1, True
    for line_number, cells in rows:
        if cells == header.names or not "".join(cells).strip():
            continue
        entry, has_overflow = ManifestEntry(f"{label}:{line_number}"), "".join(cells[last + 1 :]).strip()
        if has_overflow and joins_overflow:
            cells = [*cells[:last], header.delimiter.join(cells[last:])]
        record = dict(zip(names, cells + [""] * len(names), strict=False))
        if is_first:
            require_columns(label, record, source)
        is_first = False
        if has_overflow and not joins_overflow:
            entry.error = f"too many cells: {len(cells)} for {len(names)} columns; quote the text"
            record = {name: record[name] for field in ("id", "audio") for name in fields.get(field, ())}
        yield entry, record


def _detect_header(path: Path, overrides: Mapping[Column, str]) -> _Header:
    lines = read_head(path).split("\n")[:_MAX_HEADER_LINE]
    candidates = [
        _Header(line_number, delimiter, split_line(line, delimiter), '"' in line)
        for line_number, line in enumerate(lines, 1)
        for delimiter in DELIMITERS
        if line.strip()
    ]
    return _select_header(candidates, overrides)


def _detect_sheet_header(rows: list[list[str]], overrides: Mapping[Column, str]) -> _Header:
    numbered = enumerate(rows[:_MAX_HEADER_LINE], 1)
    return _select_header([_Header(number, "", cells) for number, cells in numbered if any(cells)], overrides)


def _select_header(candidates: list[_Header], overrides: Mapping[Column, str]) -> _Header:
    """Selects the line above the data, and the delimiter, that match the most known column names."""

    def score_header(header: _Header) -> tuple[int, int]:
        return len(find_columns(header.names, overrides)), sum(map(bool, header.names))

    above_data = itertools.takewhile(
        lambda header: not any(map(has_audio_reference, header.names)), candidates
    )
    if header := max(above_data, key=score_header, default=None):
        return header
    for line_number, delimiter, cells, _ in candidates:
        if (
            line_number == candidates[0].line_number
            and has_audio_suffix(cells[0].strip())
            and len(cells) <= 2
        ):
            return _Header(0, delimiter, ["audio", "text"][: len(cells)])
    return _Header(0, ",", [])


def _read_audio_root(path: Path) -> str | None:
    """Reads `audio_root` from fairseq's `config.yaml` in the manifest's directory."""
    config = path.with_name("config.yaml")
    match = config.is_file() and re.search(r"^audio_root: *(.+)$", read_document(config), re.MULTILINE)
    return match[1].strip("'\" ") if match else None


def is_common_voice(path: Path) -> bool:
    tables = (path / "validated.tsv", path / "train.tsv")
    return any(table.is_file() and "client_id" in read_head(table).lower() for table in tables)


def read_common_voice(path: Path, source: Source) -> Iterator[ManifestEntry]:
    """Reads the official splits, or `validated.tsv` if the release has none."""
    if path.is_file():
        yield from read_table(path, source)
        return
    has_splits = (path / "train.tsv").is_file() and has_audio_reference(read_head(path / "train.tsv"))
    by_split = has_splits or not (path / "validated.tsv").exists()
    for name in ["train", "dev", "test"] if by_split else ["validated"]:
        if (table := path / f"{name}.tsv").is_file():
            for entry in read_table(table, source):
                entry.split = infer_split(name)
                yield entry
