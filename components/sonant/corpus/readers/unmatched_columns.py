"""Detects unmatched columns that could change the meaning of a row, from their names and their values."""

import re
from collections import defaultdict
from collections.abc import Collection

from sonant.corpus.manifest import ManifestEntry, infer_split
from sonant.corpus.readers.cell_values import format_dismissal_hint, is_channel, is_date, is_possible_offset
from sonant.corpus.readers.column_names import is_time_range_name, split_name
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.text.languages import find_language

# Words in a column's name that suggest a field.
_FIELD_HINTS = {
    "start": {"start", "begin", "onset", "offset", "timecode", "inpoint"},
    "end": {"end", "stop", "outpoint"},
    "channel": {"channel", "chan"},
    "split": {"split", "fold", "partition", "holdout", "heldout", "held", "train", "dev", "test", "eval"},
    "lang": {"lang", "language", "locale"},
}
_CORRECTION_WORDS = {"corrected", "correction", "fixed", "revised", "edited"}
_EXCLUSION_WORDS = {"exclude", "excluded", "skip", "skipme", "ignore", "discard", "drop", "delete", "deleted"}
_EXCLUSION_WORDS |= {"reject", "rejected", "invalid", "unusable"}
_INCLUSION_WORDS = {"valid", "keep", "include", "usable"}
_FLAG_WORDS = {"is", "row", "flag", "do", "to", "in", "for", "use", "set", "out"}
# Words that make such a name descriptive: `native_language`, `start_char`, `edited_by`, `eval_wer`.
_DESCRIPTIVE_WORDS = {"native", "first", "second", "mother", "home", "primary", "other", "l", "family"}
_DESCRIPTIVE_WORDS |= {"date", "year", "by", "utc", "tz", "timezone", "dc", "char", "words", "silence"}
_DESCRIPTIVE_WORDS |= {"count", "num", "score", "wer", "cer", "loss"}

_FALSE_CELLS = ("", "0", "0.0", "false", "f", "no", "n")
_TRUE_CELLS = ("1", "1.0", "true", "t", "yes", "y", "x")
_TIME_RANGE = re.compile(
    r"(?![\d:]+,\d+$|(?:19|20)\d\d-[01]\d$)"  # neither a decimal comma nor a month
    r"[\[(]?'?[\d:.,]+'? ?(?:[,–-]|-->|to) ?'?[\d:.,]+'?[\])]?"
)

_PROBLEMS = {
    "exclusion": "may mark rows to exclude. Remove those rows",
    "inclusion": "may mark rows to exclude. Remove those rows",
    "range": "may give each row's time range. If so, split it into the columns start and end",
}


def guess_purpose(name: str, candidate_fields: Collection[str]) -> str | None:
    """The field that a column's name suggests, `text` for corrections, or a key of `_PROBLEMS`."""
    words = set(split_name(name))
    if words & _DESCRIPTIVE_WORDS:
        return None
    if words & _CORRECTION_WORDS and "text" in candidate_fields:
        return "text"
    if (marks := words - _FLAG_WORDS) and marks <= _EXCLUSION_WORDS | _INCLUSION_WORDS:
        return "inclusion" if marks <= _INCLUSION_WORDS else "exclusion"
    if "start" in candidate_fields and is_time_range_name(name):
        return "range"
    return next((field for field in candidate_fields if words & _FIELD_HINTS.get(field, set())), None)


def check_suspect_cell(entry: ManifestEntry, name: str, cell: str, purpose: str) -> None:
    """Raises if `cell` is a plausible value for the `purpose` that its column's name suggests."""
    if _is_plausible_value(name, cell, purpose):
        raise _make_column_error(entry, name, cell, purpose)


def check_split_columns(entries: list[ManifestEntry], source: Source) -> None:
    """Raises if a metadata column of any name has only split names, for both training and held-out rows."""
    if source.split or any(entry.split for entry in entries):
        return
    first_entries: dict[str, dict[str, ManifestEntry]] = defaultdict(dict)  # by column and cell
    excluded = set(source.metadata)
    for entry in entries:
        for name, cell in (entry.metadata or {}).items():
            if name not in excluded and cell not in first_entries[name]:
                first_entries[name][cell] = entry
                excluded.update(() if " " not in cell and infer_split(cell) else [name])
    for name, cells in first_entries.items():
        held_out = [cell for cell in cells if infer_split(cell) != "train"]
        if name not in excluded and 0 < len(held_out) < len(cells):
            raise _make_column_error(cells[held_out[0]], name, held_out[0], "split")


def _is_plausible_value(name: str, cell: str, purpose: str) -> bool:
    is_flag = cell.lower() in _TRUE_CELLS + _FALSE_CELLS
    match purpose:
        case "exclusion":
            return cell.lower() not in _FALSE_CELLS
        case "inclusion":
            return cell.lower() not in _TRUE_CELLS
        case "range":
            return bool(_TIME_RANGE.fullmatch(cell))
        case "text":
            return not is_flag and not is_date(cell)
        case "channel":
            return is_channel(cell)
        case "lang":
            return bool(find_language(cell))
        case "split":  # `is_test` and `cv_fold`, but not `test_id`
            words = set(split_name(name)) - _FLAG_WORDS
            is_explicit = words <= _FIELD_HINTS["split"] or words & {"split", "fold", "partition"}
            return bool(cell and (is_explicit or infer_split(cell)))
    return is_possible_offset(cell)


def _make_column_error(entry: ManifestEntry, name: str, cell: str, purpose: str) -> SonantError:
    problem = _PROBLEMS.get(
        purpose, f"may give each row's {purpose}. If so, map it with `columns: {{{purpose}: {name}}}`"
    )
    return SonantError(
        f"{entry.location}: the column {name!r} ({cell[:40]!r}) is not understood, and {problem}; "
        f"otherwise {format_dismissal_hint(name)}"
    )
