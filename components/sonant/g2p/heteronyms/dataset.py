"""Reads NeMo's heteronym manifests and WikipediaHomographData's TSV files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import Occurrence
from sonant.g2p.heteronyms.pronunciations import PronunciationTable
from sonant.utils.delimited import read_tsv
from sonant.utils.text_files import read_stripped_lines

_SUFFIXES = (".tsv", ".json", ".jsonl")


class Span(NamedTuple):
    start: int  # In characters, even if the file has byte offsets.
    end: int
    label: str | None


class Record(NamedTuple):
    """One input line. An invalid line is kept, with its `error`, so that predictions stay aligned."""

    location: str
    fields: dict[str, Any]
    sentence: str = ""
    spans: tuple[Span, ...] = ()
    error: str | None = None

    def get_occurrences(self) -> list[Occurrence]:
        return [Occurrence.from_span(self.sentence, span.start, span.end) for span in self.spans]


class Example(NamedTuple):
    occurrence: Occurrence
    label: str

    def to_transcript_style(self) -> "Example":
        return Example(self.occurrence.to_transcript_style(), self.label)


class _InvalidRecordError(Exception):
    pass


def read_records(
    paths: Sequence[Path], table: PronunciationTable, text_field: str = "text_graphemes"
) -> list[Record]:
    """Reads files, and the TSV files and manifests directly inside directories."""
    files = [file for path in paths for file in _list_files(path)]
    return [record for file in files for record in _read_file(file, table, text_field)]


def extract_examples(records: Sequence[Record], table: PronunciationTable) -> tuple[list[Example], list[str]]:
    """Returns the valid labelled spans, and a message for each skipped record or span."""
    examples, skipped = [], []
    for record in records:
        errors = [record.error]
        for occurrence, (_, _, label) in zip(record.get_occurrences(), record.spans, strict=True):
            error = get_unknown_word_error(occurrence.word, table) or _get_label_error(
                occurrence.word, label, table
            )
            errors.append(error)
            if label and not error:
                examples.append(Example(occurrence, label))
        skipped += [f"{record.location}: {error}" for error in errors if error]
    return examples, skipped


def get_unknown_word_error(word: str, table: PronunciationTable) -> str | None:
    if word in table.by_word:
        return None
    return f"{word!r} is not a known heteronym; add its pronunciations with `train --readings`"


def _get_label_error(word: str, label: str | None, table: PronunciationTable) -> str | None:
    labels = [table.all[index].label for index in table.by_word[word]]
    found = "no label" if label is None else f"the label {label!r}"
    return None if label in labels else f"{word!r} has {found}; its labels are {', '.join(labels)}"


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
    if not files:
        raise SonantError(f"{path} contains no {', '.join(_SUFFIXES)} file")
    return files


def _read_file(path: Path, table: PronunciationTable, text_field: str) -> Iterator[Record]:
    is_tsv = path.suffix.lower() not in _SUFFIXES[1:]
    for line_number, source in (
        read_tsv(path, required=("sentence",)) if is_tsv else read_stripped_lines(path)
    ):
        record = Record(f"{path}:{line_number}", {})
        try:
            record = record._replace(
                fields=source if isinstance(source, dict) else _parse_json_object(source)
            )
            sentence, spans = (
                _parse_tsv_record(record.fields, table)
                if is_tsv
                else _parse_manifest_record(record.fields, text_field)
            )
            yield record._replace(sentence=sentence, spans=tuple(spans))
        except _InvalidRecordError as error:
            yield record._replace(error=str(error))


def _parse_json_object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise _InvalidRecordError(f"not a JSON object on one line: {error}") from error
    if not isinstance(fields, dict):
        raise _InvalidRecordError("not a JSON object on one line")
    return fields


def _parse_manifest_record(fields: dict[str, Any], text_field: str) -> tuple[str, list[Span]]:
    sentence, offsets = fields.get(text_field), fields.get("start_end")
    if not isinstance(sentence, str):
        raise _InvalidRecordError(f"no string in the field {text_field!r}; select another with --text-field")
    if not isinstance(offsets, list):
        raise _InvalidRecordError("start_end must be [start, end], or a list of such pairs")
    pairs = offsets if all(isinstance(item, list) for item in offsets) else [offsets]
    words, labels = (_get_span_values(fields, name, len(pairs)) for name in ("heteronym_span", "word_id"))
    return sentence, [
        _make_span(sentence, *item) for item in zip(map(_parse_offsets, pairs), words, labels, strict=True)
    ]


def _get_span_values(fields: dict[str, Any], name: str, count: int) -> list[str | None]:
    value = fields.get(name) or [None] * count
    values = value if isinstance(value, list) else [value]
    if len(values) != count or not all(isinstance(item, str | None) for item in values):
        raise _InvalidRecordError(
            f"{name} must contain one string for each of the {count} spans in start_end"
        )
    return values


def _parse_tsv_record(fields: dict[str, str], table: PronunciationTable) -> tuple[str, list[Span]]:
    sentence, label = fields.get("sentence", ""), fields.get("wordid", "").strip() or None
    pronunciation = table.by_label.get(label or "")
    word = fields.get("homograph", "").strip() or (pronunciation and pronunciation.word)
    start, end = fields.get("start", "").strip(), fields.get("end", "").strip()
    offsets = (
        _to_character_offsets(sentence, _parse_offsets([start, end]))
        if start or end
        else _find_unique_span(sentence, word)
    )
    return sentence, [_make_span(sentence, offsets, word, label, hint="; TSV offsets are in UTF-8 bytes")]


def _parse_offsets(values: Sequence[Any]) -> list[int]:
    """pandas writes 7 as 7.0 in a column with missing values."""
    matches = [re.fullmatch(r"([0-9]{1,9})(?:\.0*)?", str(value)) for value in values]
    if len(matches) != 2 or not all(matches):
        raise _InvalidRecordError(f"start and end must be two non-negative integers, got {list(values)}")
    return [int(match[1]) for match in matches if match]


def _to_character_offsets(sentence: str, offsets: list[int]) -> list[int]:
    encoded = sentence.encode()
    try:
        return [len(encoded[:offset].decode()) for offset in offsets]
    except UnicodeDecodeError as error:
        raise _InvalidRecordError(f"{offsets} splits a character; TSV offsets are in UTF-8 bytes") from error


def _find_unique_span(sentence: str, word: str | None) -> list[int]:
    if not word:
        raise _InvalidRecordError("requires start and end, a homograph or a known wordid")
    matches = list(re.finditer(rf"\b{re.escape(word)}\b", sentence, re.IGNORECASE))
    if len(matches) != 1:
        raise _InvalidRecordError(
            f"{word!r} occurs {len(matches)} times in the sentence; without start and end it must occur once"
        )
    return list(matches[0].span())


def _make_span(
    sentence: str, offsets: list[int], word: str | None, label: str | None, hint: str = ""
) -> Span:
    if not offsets[0] < offsets[1] <= len(sentence):
        raise _InvalidRecordError(f"{offsets} is not a span within the sentence's {len(sentence)} characters")
    start, end = offsets
    if word and sentence[start:end].lower() != word.lower():
        raise _InvalidRecordError(f"the span contains {sentence[start:end]!r}, expected {word!r}{hint}")
    return Span(start, end, label)
