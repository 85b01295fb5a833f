"""Fills manifest entries from named columns, in the same way for every format that has them.

A column that could change the meaning of a row is either used or raises an error that names it. The other
columns are kept as metadata.
"""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from sonant.corpus.manifest import ManifestEntry, parse_seconds
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers import cell_values
from sonant.corpus.readers.column_names import (
    TIME_FIELDS,
    find_columns,
    get_time_unit,
    is_text_path_name,
    normalize_name,
)
from sonant.corpus.readers.unmatched_columns import check_split_columns, check_suspect_cell, guess_purpose
from sonant.corpus.settings import Column, Source
from sonant.errors import SonantError
from sonant.utils.text_files import read_document

Record = Mapping[str, Any]

_MAX_TRANSCRIPT_BYTES = 1 << 20
_TIME_TOLERANCE_S = 0.011  # between two columns for one time, which may be rounded differently

_SENTENCE = re.compile(r"[^\W\d]+[,;]? [^\W\d]|[\u4e00-\u9fff]{4}|^[^\W\d_]{2,}[.!?]?$")  # or one word
_METADATA_NAME = re.compile(
    "(?:speaker)?(?:gender|sex|age|accent|dialect|emotion|format|source|dataset|licen[cs]e|nativelanguage)"
    "(?:s|group|range)?"
)
_TEXT_PATH = re.compile(r"(?i).*\S\.(?:(?P<plain>txt|lab)|srt|vtt|textgrid|json|xml|docx?|trn|stm|eaf)")
_AMBIGUOUS_TIME_NAMES = ("from", "to", "until", "finish", "length", "len")
_SAMPLE_RATE_NAME = re.compile("(?:audio)?(?:sampl(?:e|ing)rate|sr)")


class _Layout:
    """How the columns of the records with the same keys as `record` are read."""

    def __init__(self, record: Record, source: Source, fields: Collection[Column]) -> None:
        names, dismissed = list(record), set(map(normalize_name, source.metadata))
        dismissed.update(map(normalize_name, _find_non_offset_columns(record, source)))
        candidates = [name for name in names if normalize_name(name) not in dismissed]
        found = find_columns(candidates, source.columns)
        self.matches = {field: matches for field, matches in found.items() if field in fields}
        self.columns = {field: matches[0] for field, matches in self.matches.items()}
        matched = {name for matches in self.matches.values() for name in matches}
        self.metadata = [name for name in names if name not in matched]
        self.unmatched = [name for name in candidates if name not in matched]
        self.sample_rate = next((n for n in names if _SAMPLE_RATE_NAME.fullmatch(normalize_name(n))), "")
        self.units = {
            name: _resolve_unit(name, source) for field in TIME_FIELDS for name in self.matches.get(field, ())
        }
        if any(normalize_name(name) == "frameoffset" for name in self.units):
            self.units = {name: "samples" if unit == "frames" else unit for name, unit in self.units.items()}
        self.has_text_paths = is_text_path_name(self.columns.get("text", ""))
        candidate_fields = [field for field in fields if field == "text" or field not in self.columns]
        self.suspects = {
            name: purpose for name in self.unmatched if (purpose := guess_purpose(name, candidate_fields))
        }
        self.usage = {name: self._describe_usage(name) for name in names}

    def _describe_usage(self, name: str) -> str:
        field = next((field for field, matches in self.matches.items() if name in matches), None)
        if field is None:
            return "metadata"
        if name != self.columns[field]:
            verb = "checked against" if field in ("start", "end") else "not read: superseded by"
            return f"{verb} {self.columns[field]}"
        if field == "duration" and ("end" in self.columns or "start" not in self.columns):
            return f"not read: the duration comes from {self.columns.get('end', 'the audio')}"
        if field in TIME_FIELDS:
            unit = self.units[name]
            return f"{field}, in {unit if isinstance(unit, str) else f'units of {unit:g} s'}"
        return "text, from files" if field == "text" and self.has_text_paths else field


def _find_non_offset_columns(record: Record, source: Source) -> Iterator[str]:
    """Columns with a time field's name that hold something else: a date, or a call's `from` and `to`."""
    found = find_columns(record, source.columns)
    for name in (name for key in TIME_FIELDS if key not in source.columns for name in found.get(key, ())):
        cell = _format_cell(record[name])
        is_ambiguous = cell and normalize_name(name) in _AMBIGUOUS_TIME_NAMES
        if cell_values.is_date(cell) or (is_ambiguous and not cell_values.is_possible_offset(cell)):
            yield name


def _resolve_unit(name: str, source: Source) -> str | float:
    unit = get_time_unit(name)
    return unit if unit and unit != "frames" else source.time_unit or unit or "s"


def fill_entries(
    rows: Iterable[tuple[ManifestEntry, Record]],
    source: Source,
    resolver: PathResolver,
    fields: Collection[Column] = get_args(Column),
) -> list[ManifestEntry]:
    """Sets `fields` and the metadata of each entry from its record. `rows` are those of one manifest."""
    parser = _RecordParser(source, resolver, fields)
    entries = [parser.fill_entry(entry, record) for entry, record in rows]
    parser.apply_deferred_cells(entries)
    check_split_columns(entries, source)
    return entries


def require_columns(path: Path | str, first_record: Record, source: Source) -> None:
    """Raises if `first_record` lacks a column that `source` requires."""
    layout = _Layout(first_record, source, get_args(Column))
    required: list[Column] = [*source.columns, "text" if source.use == "text" else "audio"]
    values = (first_record[n] for n in layout.unmatched if not _METADATA_NAME.fullmatch(normalize_name(n)))
    if source.use == "all" and any(map(_is_possible_transcript, values)):
        required.append("text")
    for field in required:
        if field not in layout.columns:
            alternative = {"text": ", or set `use: audio`", "audio": ", or set `use: text`"}.get(field, "")
            raise SonantError(
                f"{path} has no {source.columns.get(field, field)!r} column among "
                f"{', '.join(first_record)[:300]}; map it with `columns: {{{field}: NAME}}` in params.yaml "
                f"(`--column {field}=NAME` for `sonant inspect`){alternative}"
            )


def flatten_record(record: Record, source: Source) -> Record:
    """Names nested fields `parent.child`. An audio object is replaced by its path and its other fields."""
    flat = {}
    for name, value in record.items():
        if not isinstance(value, dict):
            flat[name] = value
            continue
        fields, children = _find_parent_fields(name, tuple(source.columns.items())), dict(value)
        if "audio" in fields:
            flat[name] = children.pop("path", None) or children.pop("file", None)
        flat |= (
            {name: value} if "text" in fields else {f"{name}.{key}": cell for key, cell in children.items()}
        )
    return flat


@functools.lru_cache(maxsize=256)
def _find_parent_fields(name: str, overrides: tuple[tuple[Column, str], ...]) -> Collection[Column]:
    return find_columns([name], dict(overrides)).keys()


def _is_possible_transcript(value: Any) -> bool:
    """Words, the path of a transcript file, or a list of segments."""
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value)
    return isinstance(value, str) and bool(_SENTENCE.search(value) or _TEXT_PATH.fullmatch(value))


def _format_cell(value: Any) -> str:
    return "" if value is None else str(value).strip()


class _RecordParser:
    def __init__(self, source: Source, resolver: PathResolver, fields: Collection[Column]) -> None:
        self._source, self._resolver = source, resolver
        # Untranscribed audio has no text language to get wrong.
        self._fields = [field for field in fields if source.use != "audio" or not field.endswith("lang")]
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._get_format = functools.cache(cell_values.read_audio_format)
        self._channel_cells: list[tuple[ManifestEntry, str, str]] = []
        self._duration_cells: list[tuple[ManifestEntry, _Layout, Any, Any]] = []  # duration, sample rate

    def fill_entry(self, entry: ManifestEntry, record: Record) -> ManifestEntry:
        """A null transcript is empty; only a record without a text column is untranscribed."""
        if not (layout := self._layouts.get(names := tuple(record))):
            layout = self._layouts[names] = _Layout(record, self._source, self._fields)
        columns, source = layout.columns, self._source
        cells = {field: _format_cell(record[name]) for field, name in columns.items()}
        entry.id = cells.get("id") or entry.id
        if "audio" in cells and not entry.recording:
            entry.resolve_audio(cells["audio"], self._resolver)
        for name, purpose in layout.suspects.items():
            check_suspect_cell(entry, name, _format_cell(record[name]), purpose)
        entry.speaker = cells.get("speaker") or entry.speaker
        entry.source_text = cells.get("source_text") or None
        if "text" in cells:
            self._set_text(entry, record[columns["text"]], layout.has_text_paths)
        if "split" in cells:
            cell_values.set_split(entry, columns["split"], cells["split"], source)
        if "lang" in cells:
            entry.lang = cell_values.parse_language_cell(entry, columns["lang"], cells["lang"], source)
        if cell := cells.get("source_lang"):
            entry.source_lang = cell_values.parse_language_cell(entry, columns["source_lang"], cell, source)
        if cells.get("channel"):
            self._channel_cells.append((entry, columns["channel"], cells["channel"]))
        if layout.units:
            self._set_span(entry, record, layout)
        entry.column_usage = layout.usage
        for name in layout.metadata:
            if isinstance(record[name], list | dict | bytes):
                layout.usage[name] = "not read: not a single value"
            elif cell := _format_cell(record[name]):
                entry.metadata = entry.metadata or {}
                entry.metadata[name] = cell
        return entry

    def apply_deferred_cells(self, entries: list[ManifestEntry]) -> None:
        """Applies the cells whose meaning depends on other rows."""
        # A duration without a start applies only if another row has an offset into the same recording.
        segmented = {entry.recording for entry in entries if entry.start_s}
        for entry, layout, duration, sample_rate in self._duration_cells:
            if entry.recording in segmented:
                record = {(name := layout.columns["duration"]): duration, layout.sample_rate: sample_rate}
                entry.end_s = self._parse_time(entry, record, layout, name) or None
        cell_values.select_channels(self._channel_cells, self._source, self._get_format)

    def _set_text(self, entry: ManifestEntry, value: Any, is_path: bool) -> None:
        entry.text = text = _format_cell(value)
        if isinstance(value, list | dict):
            entry.text_error = "the transcript is a list or an object, not text"
        elif text and self._source.use != "audio" and ((match := _TEXT_PATH.fullmatch(text)) or is_path):
            file = self._resolver.resolve_file(text)
            # A transcript may end in a filename: "open notes.txt".
            if not (is_path or " " not in text or re.search(r"[/\\]", text) or os.path.isfile(file)):  # noqa: PTH113
                return
            try:
                if not match or not match["plain"]:
                    raise SonantError(f"{text} is not a .txt or .lab file")
                entry.text = " ".join(read_document(Path(file), _MAX_TRANSCRIPT_BYTES).split())
            except SonantError as error:
                entry.text, entry.text_error = "", f"unreadable transcript file: {error}"

    def _set_span(self, entry: ManifestEntry, record: Record, layout: _Layout) -> None:
        start_s, end_s = (self._parse_boundary(entry, record, layout, field) for field in ("start", "end"))
        entry.start_s, entry.end_s = start_s or 0.0, end_s
        if end_s is None and (name := layout.columns.get("duration")):
            if start_s is None:
                self._duration_cells.append((entry, layout, record[name], record.get(layout.sample_rate)))
            elif duration_s := self._parse_time(entry, record, layout, name):
                entry.end_s = start_s + duration_s

    def _parse_boundary(
        self, entry: ManifestEntry, record: Record, layout: _Layout, field: Column
    ) -> float | None:
        """The start or end in seconds. Several columns for it must agree."""
        times = {
            name: time_s
            for name in layout.matches.get(field, ())
            if (time_s := self._parse_time(entry, record, layout, name)) is not None
        }
        if times and max(times.values()) - min(times.values()) > _TIME_TOLERANCE_S:
            raise SonantError(
                f"{entry.location}: the columns {' and '.join(times)} give different {field} times; select "
                f"one with `columns: {{{field}: NAME}}`"
            )
        return next(iter(times.values()), None)

    def _parse_time(self, entry: ManifestEntry, record: Record, layout: _Layout, name: str) -> float | None:
        """An invalid cell sets the entry's error."""
        if not (cell := _format_cell(record[name])):
            return None
        if layout.units[name] == "frames":
            raise SonantError(
                f"{entry.location}: the column {name!r} counts frames of unknown duration. Set the source's "
                "`time_unit` to `samples` or to the seconds per frame, such as 0.01 (`--time-unit` for "
                f"`sonant inspect`), or {cell_values.format_dismissal_hint(name)}"
            )

        def get_sample_rate() -> float:
            declared = parse_seconds(record.get(layout.sample_rate) or 0)
            return declared or self._get_format(entry.recording).sample_rate

        try:
            return cell_values.parse_time(
                cell, cell_values.get_unit_seconds(layout.units[name], get_sample_rate)
            )
        except SonantError as error:
            entry.error = f"{error} in the column {name}"
            return None
