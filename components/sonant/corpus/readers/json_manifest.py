"""JSON Lines and JSON array records, and NeMo manifests."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.column_names import find_columns
from sonant.corpus.readers.columns import Record, fill_entries, flatten_record, require_columns
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.paths import has_audio_reference
from sonant.utils.text_files import get_uncompressed_suffix, read_document, read_head, read_lines

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".list")


def read_json_records(path: Path) -> Iterator[tuple[str, dict[str, Any] | str]]:
    """Yields (location, object or error message) for each record in JSON Lines or a JSON array."""
    # Numbers stay strings, so that an id or transcript such as 1.50 is preserved.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)

    def parse_json(text: str) -> Any:
        try:
            return decoder.decode(text)
        except (ValueError, RecursionError) as error:
            return SonantError(f"not valid JSON: {error}")

    head = read_head(path).lstrip()
    if head.partition("\n")[0].strip() == "{":
        raise SonantError(f"{path} has a multi-line JSON object; use one object per line, or an array")
    if head.startswith("["):
        if isinstance(items := parse_json(read_document(path)), SonantError):
            raise SonantError(f"{path} is {items}")
        parsed = ((f"{path}, item {index}", item) for index, item in enumerate(items, 1))
    else:
        parsed = ((f"{path}:{index}", parse_json(line)) for index, line in read_lines(path))
    for location, item in parsed:
        message = str(item) if isinstance(item, SonantError) else "not a JSON object"
        yield location, item if isinstance(item, dict) else message


def is_json(path: Path) -> bool:
    return path.is_file() and get_uncompressed_suffix(path) in JSON_SUFFIXES


def is_nemo(path: Path) -> bool:
    if not is_json(path):
        return False
    columns = find_columns(re.findall(r'"([^"]{1,40})"\s*:', head := read_head(path)), {})
    return "audio" in columns and ("text" in columns or has_audio_reference(head))


def read_nemo(path: Path, source: Source) -> Iterator[ManifestEntry]:
    return iter(fill_entries(_iter_rows(path, source), source, PathResolver(path.parent)))


def _iter_rows(path: Path, source: Source) -> Iterator[tuple[ManifestEntry, Record]]:
    is_first = True
    for location, item in read_json_records(path):
        if isinstance(item, str):
            yield ManifestEntry(location, error=item), {}
            continue
        record = flatten_record(item, source)
        # One invalid record is only rejected. A manifest without any audio key needs a column map.
        if is_first and ("audio" in find_columns(record, source.columns) or not is_nemo(path)):
            require_columns(path, record, source)
        is_first = False
        yield ManifestEntry(location, text="" if "text" in source.columns else None), record
