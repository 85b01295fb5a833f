"""Writes the tables that later stages read."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sonant.audio.recording import Recording
from sonant.corpus.languages import get_source_lang, get_source_text, get_text_lang
from sonant.corpus.manifest import ManifestEntry, Reject
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.text.languages import get_base_language
from sonant.utils.splits import SPLITS, get_split_path, reset_directory

AUDIO_FILE = "audio.parquet"
TEXT_FILE = "text.parquet"
PLAIN_TEXT_FILE = "plain_text.parquet"
METADATA_FILE = "metadata.parquet"
REJECTS_FILE = "rejects.csv"
SUMMARY_FILE = "summary.json"

_AUDIO_COLUMNS = {
    **dict.fromkeys(["id", "source", "split", "speaker"], pa.string()),
    **dict.fromkeys(["duration_s", "start_s"], pa.float64()),
    **dict.fromkeys(["rate", "external_bins"], pa.int64()),
    "digest": pa.string(),
    **{
        name: pa.int64() if field_type is int else pa.string()
        for name, field_type in Recording.__annotations__.items()
    },
}
_TEXT_COLUMNS = {
    **dict.fromkeys(["id", "source", "split", "lang", "text", "source_text", "source_lang"], pa.string()),
    "paired": pa.bool_(),
}
_METADATA_COLUMNS = dict.fromkeys(["id", "split", "column", "value"], pa.string())
_ROW_GROUP_SIZE = 1 << 16


def write_split_tables(directory: Path, sources: list[ValidatedSource]) -> None:
    """Writes the audio and text tables as datasets with one file per split."""
    for name in AUDIO_FILE, TEXT_FILE:
        reset_directory(directory / name)
    for split in SPLITS:
        subsets = [source.select_split(split) for source in sources]
        segments = [segment for subset in subsets for segment in subset.segments]
        write_audio_table(get_split_path(directory / AUDIO_FILE, split), segments)
        write_text_table(get_split_path(directory / TEXT_FILE, split), subsets)


def write_audio_table(path: Path, segments: list[Segment]) -> None:
    _write_parquet(path, _AUDIO_COLUMNS, map(_make_audio_record, segments))


def write_text_table(path: Path, sources: list[ValidatedSource]) -> None:
    _write_parquet(
        path, _TEXT_COLUMNS, (record for source in sources for record in _iter_text_records(source))
    )


def build_text_table(source: ValidatedSource) -> pa.Table:
    return _build_table(pa.schema(_TEXT_COLUMNS), list(_iter_text_records(source)))


def to_text_entries(table: pa.Table) -> list[ManifestEntry]:
    """The inverse of `build_text_table`, for rows without audio."""
    names = "id", "text", "lang", "source_text", "source_lang"
    entries = [ManifestEntry("", **row) for row in table.select(names).to_pylist()]
    for entry in entries:
        # An entry's language is reduced to its base code, so a tag such as `pt-BR` is left to the source.
        entry.lang, entry.source_lang = (
            lang if lang and lang == get_base_language(lang) else None
            for lang in (entry.lang, entry.source_lang)
        )
    return entries


def write_plain_text(path: Path, blocks: Iterable[pa.Table]) -> None:
    """Writes each block, which holds lines of one source, as a row group."""
    with pq.ParquetWriter(path, pa.schema(_TEXT_COLUMNS)) as writer:
        for block in filter(len, blocks):
            writer.write_table(block)


def iter_plain_text(path: Path, columns: list[str] | None = None) -> Iterator[tuple[str, pa.Table]]:
    """Yields each row group with the name of its source."""
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            table = file.read_row_group(index, columns and ["source", *columns], use_threads=False)
            yield table["source"][0].as_py(), table


def write_metadata_table(path: Path, segments: list[Segment]) -> None:
    """A row per utterance and column. No training stage reads it, so that an edit retrains nothing."""
    records = (
        (segment.id, segment.split, *(text.encode(errors="replace").decode() for text in cell))
        for segment in segments
        for cell in (segment.entry.metadata or {}).items()
    )
    _write_parquet(path, _METADATA_COLUMNS, records)


def write_rejects(path: Path, rejects: list[Reject]) -> None:
    """Writes a byte-order mark, which Excel needs to detect UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(Reject._fields)
        writer.writerows([*map(_escape_cell, reject[:4]), *reject[4:]] for reject in rejects)


def _escape_cell(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from evaluating a formula or converting `007` to a number."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    is_numeric = cell[:1].isdigit() and not cell.lower().strip("0123456789.,:/-e%")
    return f"'{cell}" if is_formula or is_numeric else cell


def _make_audio_record(segment: Segment) -> tuple:
    audio_fields = (
        segment.duration_s,
        segment.start_s,
        segment.metadata.sample_rate,
        segment.metadata.external_bins,
        segment.digest,
    )
    return segment.id, segment.source, segment.split, segment.entry.speaker, *audio_fields, *segment.recording


def _iter_text_records(validated: ValidatedSource) -> Iterator[tuple]:
    def make_record(id: str, split: str | None, entry: ManifestEntry, paired: bool) -> tuple:
        return (
            id,
            validated.name,
            split,
            get_text_lang(entry, validated.source),
            entry.text,
            get_source_text(entry),
            get_source_lang(entry, validated.source),
            paired,
        )

    yield from (
        make_record(segment.id, segment.split, segment.entry, True)
        for segment in validated.segments
        if segment.has_text
    )
    yield from (make_record(entry.id, "train", entry, False) for entry in validated.text_entries)


def _write_parquet(path: Path, columns: dict[str, Any], records: Iterator[tuple]) -> None:
    schema = pa.schema(columns)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(itertools.islice(records, _ROW_GROUP_SIZE)):
            writer.write_table(_build_table(schema, group))


def _build_table(schema: pa.Schema, records: list[tuple]) -> pa.Table:
    return pa.table(list(map(list, zip(*records, strict=True))) or [[]] * len(schema), schema=schema)
