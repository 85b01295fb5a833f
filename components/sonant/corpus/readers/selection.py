"""Recognises the clips of `sonant select` in a manifest of any format, and skips unreviewed drafts.

A clip is identified by its file name and described by the index beside it, so no edit of a manifest's
columns can turn a draft into a label.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sonant.corpus.manifest import ClipOrigin, ManifestEntry
from sonant.corpus.readers.column_names import normalize_name
from sonant.errors import SonantError
from sonant.utils.paths import get_stem
from sonant.utils.text_files import read_document

CLIPS_DIRECTORY, INDEX_FILE = "clips", "origins.json"

REVIEWED_COLUMN, DIRECTORY_COLUMN = "reviewed", "clip_directory"

CLIP_INDEX = TypeAdapter(dict[str, ClipOrigin])
"""The contents of `INDEX_FILE`, keyed by each clip's stem."""

_CLIP_NAME = re.compile(r"sonant-\d{4,}-[0-9a-f]{8}(?=\.\w+$)")

_REVIEW_MARKS = {
    **dict.fromkeys(["yes", "y", "x", "ok", "done", "true", "1", "✓", "✔"], True),
    **dict.fromkeys(["no", "n"], False),
    **dict.fromkeys(["", "false", "0"], None),  # as an unticked check box is saved
}

# The result of a text that a spreadsheet program evaluated as a formula.
_FORMULA_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A)|Err:\d{3}")


def make_clip_name(rank: int, digest: str) -> str:
    return f"sonant-{rank:04}-{digest[:8]}"


def read_clip_index(clips_directory: Path) -> dict[str, ClipOrigin]:
    try:
        return CLIP_INDEX.validate_json(read_document(clips_directory / INDEX_FILE))
    except ValidationError as error:
        raise SonantError(f"{clips_directory / INDEX_FILE} is corrupt; restore it") from error


def apply_reviews(entries: Iterable[ManifestEntry], manifest: Path) -> Iterator[ManifestEntry]:
    """Sets the `origin` of each selected clip in `entries`, or its `skip_reason` or `error`."""

    @functools.cache
    def get_index(directory: Path) -> dict[str, ClipOrigin]:
        return read_clip_index(directory) if (directory / INDEX_FILE).is_file() else {}

    for entry in entries:
        if entry.recording and not entry.origin and (match := _CLIP_NAME.search(entry.recording.path)):
            name, path = match[0], Path(entry.recording.path)
            cells = {normalize_name(column): cell for column, cell in (entry.metadata or {}).items()}
            recorded_directory = Path(cells.get(normalize_name(DIRECTORY_COLUMN), path.parent))
            directories = path.parent, manifest.parent / CLIPS_DIRECTORY, recorded_directory
            if directory := next((item for item in directories if name in get_index(item)), None):
                entry.recording = entry.recording._replace(path=str(directory / f"{name}{path.suffix}"))
                _apply_review(entry, get_index(directory)[name], cells)
            else:
                entry.error = (
                    f"selected clip not found: no {CLIPS_DIRECTORY}/{INDEX_FILE} lists {name}; move "
                    f"{manifest.name} into the directory that `sonant select` wrote"
                )
            if entry.skip_reason or entry.error:  # another manifest may have the reviewed row
                entry.id, entry.recording, entry.text = get_stem(path.name), None, None
        yield entry


def _apply_review(entry: ManifestEntry, origin: ClipOrigin, cells: dict[str, str]) -> None:
    """An edited text is reviewed unless it is marked `no`. An unchanged draft must be marked."""
    text, mark = " ".join((entry.text or "").split()), cells.get(REVIEWED_COLUMN, "").casefold()
    is_edited = _fold_text(text) != _fold_text(origin.draft)
    # Label Studio's JSON-MIN and CSV exports have a `lead_time` only for a submitted annotation.
    is_reviewed = True if "leadtime" in cells else _REVIEW_MARKS.get(mark)
    if is_reviewed is False or not (is_reviewed or is_edited or mark not in _REVIEW_MARKS):
        entry.skip_reason = f"draft not reviewed: edit its text, or set {REVIEWED_COLUMN} to yes"
    elif not is_reviewed and not is_edited:
        entry.error = f"unknown review mark: {mark[:40]!r}; set {REVIEWED_COLUMN} to yes or no"
    elif not text:
        entry.skip_reason = "selected clip without a transcript"
    elif _FORMULA_ERROR.fullmatch(text):
        entry.error = f"formula error instead of a transcript: {text}; format the column as text"
    entry.origin, entry.id, entry.text, entry.metadata = origin, "", text, None
    entry.speaker, entry.lang = origin.speaker or entry.speaker, entry.lang or origin.lang
    entry.split = entry.split or "train"


def _fold_text(text: str) -> str:
    """Spreadsheet programs change case and apostrophes, and drop leading zeros, without the user's intent."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'").lstrip("0")
