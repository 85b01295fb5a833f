"""Label Studio's JSON export. Its JSON-MIN and CSV exports are ordinary manifests."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.corpus.readers.column_names import TIME_FIELDS, find_columns
from sonant.corpus.readers.columns import Record, fill_entries, flatten_record
from sonant.corpus.readers.json_manifest import is_json, read_json_records
from sonant.corpus.readers.selection import REVIEWED_COLUMN
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.utils.paths import has_audio_reference
from sonant.utils.text_files import read_head

_RESULT_LIST = re.compile(r'"(?:annotations|predictions)"\s*:\s*\[')

_TASK_KEY = re.compile(r'"data"\s*:\s*\{|"from_name"\s*:')

# Label Studio stores an uploaded file under a random prefix.
_UPLOAD_PREFIX = re.compile(r"^/?data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?")


class _Result(BaseModel):
    type: str = ""
    from_name: str = ""
    value: dict[str, Any] = {}


class _Annotation(BaseModel):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    created_at: str | None = None
    updated_at: str | None = None
    lead_time: Any = None
    parent_prediction: Any = None

    @property
    def is_submitted(self) -> bool:
        """False if the task was skipped, or a prediction was copied by a bulk action."""
        return not self.was_cancelled and not (self.parent_prediction and self.lead_time is None)


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def is_label_studio(path: Path) -> bool:
    return is_json(path) and bool(_RESULT_LIST.search(head := read_head(path)) and _TASK_KEY.search(head))


def read_label_studio(path: Path, source: Source) -> Iterator[ManifestEntry]:
    """Predictions are never read, so a file of tasks to import has no rows."""
    items = list(read_json_records(path))
    if all(isinstance(item, dict) and "annotations" not in item for _, item in items):
        return iter(())
    rows = (row for location, item in items for row in _iter_task_rows(location, item, source))
    columns = {field: name for field, name in source.columns.items() if field != "text"}
    return iter(fill_entries(rows, source.model_copy(update={"columns": columns}), PathResolver(path.parent)))


def _iter_task_rows(
    location: str, item: dict[str, Any] | str, source: Source
) -> Iterator[tuple[ManifestEntry, Record]]:
    """Yields one row for the whole recording, or one for each transcribed region."""
    try:
        task = _Task.model_validate(item)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        cause = item if isinstance(item, str) else f"not a Label Studio task: {key} is missing or invalid"
        yield ManifestEntry(location, error=cause), {}
        return
    if not (submitted := [annotation for annotation in task.annotations if annotation.is_submitted]):
        yield ManifestEntry(location, skip_reason="task not annotated"), {}
        return
    annotation = max(
        reversed(submitted), key=lambda one: (bool(one.ground_truth), one.updated_at or one.created_at or "")
    )
    data = _clean_task_data(flatten_record(task.data, source), source)
    for value in _select_transcripts(location, annotation, source) or [{}]:
        lines = value.get("text") or ""
        text = " ".join(map(str, lines)) if isinstance(lines, list) else lines
        record = data | {"text": text, REVIEWED_COLUMN: "yes"}
        if "start" in value:
            fields = find_columns(data, source.columns)
            replaced = {name for field in ("id", *TIME_FIELDS) for name in fields.get(field, ())}
            record = {name: cell for name, cell in record.items() if name not in replaced}
            record |= {"start_s": value["start"], "end_s": value.get("end")}
        yield ManifestEntry(location), record


def _clean_task_data(data: Record, source: Source) -> dict[str, Any]:
    """Removes the text fields, which hold drafts, and makes the audio field a local path."""
    fields = find_columns(data, {field: name for field, name in source.columns.items() if field != "text"})
    record = {name: cell for name, cell in data.items() if name not in fields.get("text", ())}
    audio_names = fields.get("audio") or [name for name in record if has_audio_reference(str(record[name]))]
    for name in audio_names[:1]:
        record[name if "audio" in fields else "audio"] = _UPLOAD_PREFIX.sub("", str(record.pop(name) or ""))
    return record


def _select_transcripts(location: str, annotation: _Annotation, source: Source) -> list[dict[str, Any]]:
    """The values of the annotation's text area. A project may have others, such as one for comments."""
    results = [result for result in annotation.result or () if result.type.lower() == "textarea"]
    names = sorted({result.from_name for result in results})
    matches = find_columns(names, source.columns).get("text", [])
    if not matches and "text" not in source.columns:
        if len(names) > 1:
            raise SonantError(
                f"{location} has the text areas {', '.join(names)}; select the transcript's with "
                "`columns: {text: NAME}` (`--column text=NAME` for `sonant inspect`)"
            )
        matches = [name for name in names if not re.search("(?i)comment|note|remark", name)]
    return [result.value for result in results if result.from_name in matches[:1]]
