"""Parses the cells of time, channel, split and language columns."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.decoding import decode_audio
from sonant.audio.recording import Recording
from sonant.corpus.manifest import ManifestEntry, infer_split, parse_seconds
from sonant.corpus.settings import MappedColumn, Source, Split
from sonant.errors import SonantError
from sonant.text.languages import parse_language

_UNIT_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "min": 60.0}

_NULL_CELLS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "None", "null", "NULL", "-")

_TIME_WITH_UNIT = re.compile(r"([\d.,]+) ?(ms|s)(?:ec)?")

# Spreadsheets and pandas write a time offset as a date at their epoch.
_DATE = re.compile(r"(?!1899|1900|1970)\d{4}-\d\d-\d\d|\d{1,4}/\d\d?/\d\d")

_LEADING_NUMBER = re.compile(r"[-\[('.]*\d(?!\d{9})")  # more digits are a telephone number or a Unix time

_GROUPED_DIGITS = re.compile(r"\d{1,3}(?:[, '\u00a0\u202f]\d{3})+|\d{1,3}(?:\.\d{3}){2,}")

_SHORT_SPLITS: dict[str, Split] = {"tr": "train", "trn": "train", "cv": "dev", "te": "test", "tt": "test"}

_CHANNEL_PREFIX = re.compile(r"^(?:channel|chan|ch|side)[-_ ]?")

_CALL_ROLE = re.compile("agent|call(?:er|ee)|client|customer|guest|host|interview|local|operator|remote|user")

# Columns that also name broadcasters, video channels and parties.
_AMBIGUOUS_CHANNEL_COLUMN = re.compile(r"(?i)channel[\W_]*(?:name|id|label|tag)|side")

CHANNEL_NAMES = {
    **{letter: index for index, letter in enumerate("abcdefgh")},
    "left": 0,
    "l": 0,
    "right": 1,
    "r": 1,
    **dict.fromkeys(["-1", "all", "average", "both", "mix", "mixed", "mono", "stereo"], -1),
}


class AudioFormat(NamedTuple):
    sample_rate: int
    channel_count: int  # 0 if the audio is unreadable


def read_audio_format(recording: Recording | None) -> AudioFormat:
    """Reads the header only. Validation reports unreadable audio."""
    if recording:
        with contextlib.suppress(SonantError, OSError):
            audio = decode_audio(recording.load_payload())
            return AudioFormat(audio.sample_rate, audio.channels)
    return AudioFormat(SAMPLE_RATE, 0)


def get_unit_seconds(unit: str | float, get_sample_rate: Callable[[], float]) -> float:
    if isinstance(unit, str):
        return 1 / get_sample_rate() if unit == "samples" else _UNIT_SECONDS[unit]
    return unit


def parse_time(cell: str, unit_s: float) -> float | None:
    """Returns seconds, or None for -1. A clock time or a unit in the cell overrides `unit_s`."""
    if cell in ("-1", "-1.0"):
        return None
    if ":" in cell:
        return parse_seconds(cell)
    if match := _TIME_WITH_UNIT.fullmatch(cell):
        cell, unit_s = match[1], _UNIT_SECONDS[match[2]]
    if unit_s < 1 and _GROUPED_DIGITS.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    return parse_seconds(cell) if unit_s == 1 else round(parse_seconds(cell) * unit_s, 9)


def is_date(cell: str) -> bool:
    return bool(_DATE.match(cell))


def is_possible_offset(cell: str) -> bool:
    """Whether `cell` may be a time offset in any notation."""
    return bool(_LEADING_NUMBER.match(cell)) and not is_date(cell)


def is_channel(cell: str) -> bool:
    """Whether `cell` is a channel's number or name, or a role in a call."""
    name = _normalize_channel(cell)
    return name.isdecimal() or name in CHANNEL_NAMES or bool(_CALL_ROLE.match(name))


def set_split(entry: ManifestEntry, column: str, cell: str, source: Source) -> None:
    value = _map_value("split", cell, source)
    if value == "skip":
        entry.skip_reason = f"skipped by the source's values: {column} is {cell}"
    elif value not in _NULL_CELLS:
        entry.split = _SHORT_SPLITS.get(value.lower()) or infer_split(value)
        if not entry.split and not source.split:
            problem = "is not a known split"
            raise _make_value_error(entry, "split", column, cell, problem, "train, dev, test or skip")


def parse_language_cell(entry: ManifestEntry, column: str, cell: str, source: Source) -> str | None:
    value = _map_value("lang", cell, source)
    try:
        return None if value in _NULL_CELLS else parse_language(value)
    except SonantError as error:
        problem = "is not a language code or name"
        raise _make_value_error(entry, "lang", column, cell, problem, "a language code") from error


def select_channels(
    cells: list[tuple[ManifestEntry, str, str]],
    source: Source,
    get_format: Callable[[Recording | None], AudioFormat],
) -> None:
    """Sets each entry's channel from (entry, column, cell), for all the rows of one manifest.

    Numbers are 0-based if one is 0, and 1-based if one equals its recording's channel count.
    """
    if _is_descriptive_column(cells, source, get_format):
        for entry, column, cell in cells:
            _keep_as_metadata(entry, column, cell)
            (entry.column_usage or {})[column] = "metadata"
        return
    names = [_normalize_channel(_map_value("channel", cell, source)) for _, _, cell in cells]
    numbered = [(int(name), cell[0]) for name, cell in zip(names, cells, strict=True) if name.isdecimal()]
    is_zero_based = any(number == 0 for number, _ in numbered)
    is_one_based = not is_zero_based and any(
        number == get_format(entry.recording).channel_count for number, entry in numbered
    )
    for name, (entry, column, cell) in zip(names, cells, strict=True):
        if not entry.recording or cell in _NULL_CELLS:
            continue
        # Mapped values and NeMo's `channel_selector` are 0-based by definition.
        is_index = cell.casefold() in source.values.get("channel", ()) or "selector" in column.lower()
        if name.isdecimal() and (is_index or is_zero_based or is_one_based):
            channel = int(name) - (is_one_based and not is_index)
        elif name in CHANNEL_NAMES:
            channel = CHANNEL_NAMES[name]
        elif get_format(entry.recording).channel_count <= 1:  # a description, such as `telephone`
            _keep_as_metadata(entry, column, cell)
            continue
        else:
            problem = "may be 0-based or 1-based" if name.isdecimal() else "is not a known channel"
            raise _make_value_error(entry, "channel", column, cell, problem, "left, right or a 0-based index")
        entry.recording = entry.recording._replace(channel=channel)


def _is_descriptive_column(
    cells: list[tuple[ManifestEntry, str, str]],
    source: Source,
    get_format: Callable[[Recording | None], AudioFormat],
) -> bool:
    """Whether the cells name each recording's origin: a broadcaster, or the side that a mono clip is from."""
    if "channel" in source.values or any("selector" in column.lower() for _, column, _ in cells):
        return False
    if len({(entry.recording, cell) for entry, _, cell in cells}) > len({row[0].recording for row in cells}):
        return False
    return all(
        _AMBIGUOUS_CHANNEL_COLUMN.fullmatch(column) and not is_channel(cell) for _, column, cell in cells
    ) or all(get_format(entry.recording).channel_count <= 1 for entry, _, _ in cells)


def _keep_as_metadata(entry: ManifestEntry, column: str, cell: str) -> None:
    entry.metadata = {**(entry.metadata or {}), column: cell}


def _normalize_channel(value: str) -> str:
    return _CHANNEL_PREFIX.sub("", value.strip("[]'").lower()).removesuffix(".0")[:20]


def _map_value(field: MappedColumn, cell: str, source: Source) -> str:
    return source.values[field].get(cell.casefold(), cell) if field in source.values else cell


def format_dismissal_hint(column: str) -> str:
    return f"keep it as metadata with `metadata: [{column}]` (`--metadata` for `sonant inspect`)"


def _make_value_error(
    entry: ManifestEntry, field: MappedColumn, column: str, cell: str, problem: str, choices: str
) -> SonantError:
    return SonantError(
        f"{entry.location}: {cell[:80]!r} in the column {column!r} {problem}. In the source's settings, map "
        f"it to {choices} with `values: {{{field}: {{{cell[:80]}: VALUE}}}}` (`--value {field}:OLD=NEW` for "
        f"`sonant inspect`). If the column means something else, {format_dismissal_hint(column)}"
    )
