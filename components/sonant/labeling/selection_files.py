"""Writes selected clips with their drafts, as a spreadsheet and as Label Studio tasks."""

import json
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import soundfile
import xxhash
from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from sonant.audio.constants import SAMPLE_RATE
from sonant.corpus.manifest import ClipOrigin
from sonant.corpus.path_resolver import LOCAL_FILES_URL
from sonant.corpus.readers.selection import (
    CLIP_INDEX,
    CLIPS_DIRECTORY,
    DIRECTORY_COLUMN,
    INDEX_FILE,
    REVIEWED_COLUMN,
    make_clip_name,
)
from sonant.errors import SonantError
from sonant.evaluation.model_metrics import iter_segment_inputs
from sonant.utils.console import create_progress_bar

SPREADSHEET_FILE, TASKS_FILE, INTERFACE_FILE = "transcripts.xlsx", "tasks.json", "interface.xml"

_COLUMN_WIDTHS = {
    "audio": 32,
    "text": 80,
    REVIEWED_COLUMN: 10,
    "duration_s": 11,
    "note": 60,
    DIRECTORY_COLUMN: 0,
}

_INSTRUCTIONS = (
    "Play each clip, and correct its text. If the text is already right, enter yes here. "
    "If the clip has no usable speech, delete its text."
)

_INTERFACE = """\
<View>
  <Audio name="audio" value="$audio"/>
  <Header value="Correct the text, then submit. Skip a clip that has no usable speech."/>
  <TextArea name="transcription" toName="audio" rows="4" editable="true" maxSubmissions="1"/>
  <Text name="note" value="$note"/>
</View>
"""


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SonantError(
            f"{directory} exists and may hold edited transcripts, so it is never overwritten. Change --out."
        )


def write_selection(clips: pd.DataFrame, output_directory: Path) -> None:
    """`clips` are rows of the audio table with `lang`, `draft` and `note`. Writes all files or none."""
    require_empty_directory(output_directory := output_directory.resolve())
    clips = clips.reset_index(drop=True)
    clips = clips.assign(draft=clips["draft"].map(_clean_text), note=clips["note"].map(_clean_text))
    clips["speaker"] = clips["speaker"].astype(object).where(clips["speaker"].notna(), None)
    origins = [ClipOrigin(*row) for row in clips[list(ClipOrigin._fields)].itertuples(index=False)]
    # The digest tells apart the clips of different selections, including those with different drafts.
    names = [
        make_clip_name(rank, xxhash.xxh3_64_hexdigest(repr(origin).encode()))
        for rank, origin in enumerate(origins, 1)
    ]
    clips["audio"] = [f"{CLIPS_DIRECTORY}/{name}.wav" for name in names]
    clips[DIRECTORY_COLUMN] = str(output_directory / CLIPS_DIRECTORY)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".select-", dir=output_directory.parent) as temp_directory:
        directory = Path(temp_directory, "selection")
        (directory / CLIPS_DIRECTORY).mkdir(parents=True)
        with create_progress_bar() as bar:
            for index, samples in bar.track(iter_segment_inputs(clips), len(clips), description="Cutting"):
                soundfile.write(directory / clips["audio"][index], samples.clip(-1, 1), SAMPLE_RATE, "PCM_16")
        index_json = CLIP_INDEX.dump_json(dict(zip(names, origins, strict=True)))
        (directory / CLIPS_DIRECTORY / INDEX_FILE).write_bytes(index_json)
        _write_spreadsheet(clips, directory / SPREADSHEET_FILE)
        tasks = [_make_task(clip, output_directory.name) for clip in clips.to_dict("records")]
        (directory / TASKS_FILE).write_text(json.dumps(tasks, indent=1) + "\n")
        (directory / INTERFACE_FILE).write_text(_INTERFACE)
        directory.rename(output_directory)  # fails if the destination is no longer empty


def _clean_text(text: str) -> str:
    """A worksheet cannot hold control characters."""
    return " ".join(ILLEGAL_CHARACTERS_RE.sub(" ", text).split())


def _write_spreadsheet(clips: pd.DataFrame, path: Path) -> None:
    workbook = Workbook()
    sheet = workbook.active
    sheet.title, sheet.freeze_panes = "clips", "A2"
    sheet.append(list(_COLUMN_WIDTHS))
    table = clips.assign(
        text=clips["draft"], duration_s=clips["duration_s"].round(2), **{REVIEWED_COLUMN: ""}
    )
    for values in table[list(_COLUMN_WIDTHS)].itertuples(index=False):
        sheet.append(list(values))
    for header, *cells in sheet.columns:
        dimensions, width = sheet.column_dimensions[header.column_letter], _COLUMN_WIDTHS[header.value]
        header.font, dimensions.width, dimensions.hidden = Font(bold=True), width or 10, not width
        for cell in cells:
            cell.alignment = Alignment(wrap_text=bool(width), vertical="top")
            if isinstance(cell.value, str):
                # With these, neither a draft nor a typed text becomes a formula, number or date.
                cell.data_type, cell.number_format = "s", "@"
            if header.value == "audio":
                cell.hyperlink, cell.font = cell.value, Font(color="0563C1", underline="single")
        if header.value == REVIEWED_COLUMN:
            choices = DataValidation("list", '"yes,no"', showInputMessage=True, prompt=_INSTRUCTIONS)
            choices.add(f"{cells[0].coordinate}:{cells[-1].coordinate}")
            sheet.add_data_validation(choices)
    workbook.save(path)


def _make_task(clip: dict[Any, Any], directory_name: str) -> dict[str, Any]:
    """The draft is a prediction, which Label Studio offers for editing and never exports as an annotation."""
    url = LOCAL_FILES_URL + quote(f"{directory_name}/{clip['audio']}", errors="surrogateescape")
    result = {"from_name": "transcription", "to_name": "audio", "type": "textarea"}
    results = [result | {"value": {"text": [clip["draft"]]}}] if clip["draft"] else []
    return {
        "data": {"audio": url, "note": clip["note"], DIRECTORY_COLUMN: clip[DIRECTORY_COLUMN]},
        "predictions": [{"model_version": "sonant", "result": results}],
    }
