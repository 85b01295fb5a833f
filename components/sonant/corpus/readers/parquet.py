"""Parquet manifests, with audio as paths or embedded in the Hugging Face datasets layout."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sonant.audio.recording import Recording
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.column_names import find_columns, is_time_range_name
from sonant.corpus.readers.columns import Record, fill_entries, flatten_record, require_columns
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.paths import get_stem


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.is_file()


def read_parquet(path: Path, source: Source) -> Iterator[ManifestEntry]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return iter(_read_entries(path, pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False), source))
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SonantError(f"cannot read {path} as Parquet: {error}") from error


def _read_entries(path: Path, file: Any, source: Source) -> list[ManifestEntry]:
    leaves = {leaf.path: leaf for leaf in file.schema}
    names = file.schema_arrow.names
    audio_column = find_columns(names, source.columns).get("audio", [""])[0]
    path_leaf, bytes_leaf = _find_audio_leaves(audio_column, leaves)
    if audio_column and not (path_leaf or bytes_leaf):
        raise SonantError(f"the column {audio_column} of {path} has neither paths nor audio file bytes")
    # Bytes and most lists can be as large as the audio, so an empty list stands for them.
    small_leaves = [
        name
        for name, leaf in leaves.items()
        if not _is_bytes(leaf)
        and (not leaf.max_repetition_level or is_time_range_name(name.partition(".")[0]))
    ]
    placeholders: dict[str, Any] = {name: None if name == audio_column else [] for name in names}
    records = [
        dict(flatten_record(placeholders | record, source))
        for batch in file.iter_batches(columns=small_leaves)
        for record in batch.to_pylist()
    ]
    for name, labels in _read_class_labels(file).items():
        for record in records:
            if isinstance(index := record.get(name), int):
                record[name] = labels.get(index)
    require_columns(path, records[0] if records else placeholders, source)
    embedded = _read_validity_mask(file, bytes_leaf) if bytes_leaf else [False] * len(records)
    stems = [get_stem(str(record.get(audio_column) or "")) for record in records]
    stem_counts = Counter(stems)

    def iter_rows() -> Iterator[tuple[ManifestEntry, Record]]:
        for index, (record, stem, is_embedded) in enumerate(zip(records, stems, embedded, strict=True)):
            entry = ManifestEntry(f"{path}, row {index + 1}")
            if is_embedded:
                entry.recording = Recording(str(path), "parquet", index, column=audio_column)
                entry.id = stem if stem_counts[stem] == 1 else ""
            yield entry, record

    return fill_entries(iter_rows(), source, PathResolver(path.parent))


def _read_class_labels(file: Any) -> dict[str, dict[int, str]]:
    """Hugging Face stores a `ClassLabel` column, such as VoxPopuli's `language`, as indices into names."""
    try:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(spec["names"])) for name, spec in features.items() if "names" in spec}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _find_audio_leaves(audio_column: str, leaves: dict[str, Any]) -> tuple[str | None, str | None]:
    """Returns the (path, bytes) leaf columns: the column itself, or its `path` and `bytes` fields."""
    if audio_column in leaves:
        return (None, audio_column) if _is_bytes(leaves[audio_column]) else (audio_column, None)
    path_leaf, bytes_leaf = f"{audio_column}.path", f"{audio_column}.bytes"
    has_bytes = bytes_leaf in leaves and _is_bytes(leaves[bytes_leaf])
    return path_leaf if path_leaf in leaves else None, bytes_leaf if has_bytes else None


def _is_bytes(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type != "STRING"


def _read_validity_mask(file: Any, leaf: str) -> list[bool]:
    """Whether each row is non-null. Reads the audio only if the row group statistics are insufficient."""
    column_index = [column.path for column in file.schema].index(leaf)
    is_valid = []
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        statistics = group.column(column_index).statistics
        if statistics and statistics.has_null_count and not statistics.null_count:
            is_valid += [True] * group.num_rows
            continue
        for batch in file.iter_batches(16, [index], [leaf]):
            cells = batch.column(0)
            is_valid += (cells.flatten()[0] if cells.type.num_fields else cells).is_valid().to_pylist()
    return is_valid
