"""`sonant select`: chooses clips from the project's pseudo-labels and suspected label errors."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from sonant.corpus.manifest import ClipOrigin
from sonant.corpus.naming import assign_source_names
from sonant.corpus.readers.selection import CLIPS_DIRECTORY, INDEX_FILE, read_clip_index
from sonant.errors import SonantError
from sonant.labeling.selection import select_segments
from sonant.labeling.selection_files import require_empty_directory
from sonant.labeling.selection_pool import SelectionPool
from sonant.labeling.table import TABLE_FILE, read_pseudo_labels
from sonant.utils.text_files import read_lines
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import pseudo_label


def check_output_directory(directory: Path, params: Params) -> None:
    require_empty_directory(directory)
    reasons = dict.fromkeys((layout.MODEL.parent, layout.CACHE), "whose contents the pipeline deletes")
    for source in params.ingest.sources:
        if not any(source.path.glob(f"*/{CLIPS_DIRECTORY}/{INDEX_FILE}")):  # a directory of selections
            reasons[source.path] = "which ingest reads as one source"
    for parent, reason in reasons.items():
        if parent.resolve() in directory.resolve().parents:
            raise SonantError(f"--out {directory} is inside {parent}, {reason}. Choose another directory.")


def select_clips(params: Params, budget_s: float, with_suspects: bool, excluded: list[Path]) -> pd.DataFrame:
    """Returns the input of `write_selection`. `excluded` are the directories of earlier selections."""
    _require_output(layout.CORPUS)
    languages = {name: source.lang for name, source in assign_source_names(params.ingest.sources).items()}
    pool = SelectionPool(layout.CORPUS, languages, _iter_earlier_clips(params, excluded))
    if pool.untranscribed.empty and not with_suspects:
        raise SonantError(
            "the corpus has no untranscribed audio. Add a source with `use: audio` and run `dvc repro`, or "
            "pass --suspects to select training rows whose transcripts look wrong."
        )
    parts = []
    if with_suspects:
        _require_output(layout.LABEL_ERRORS)
        suspects = pool.list_suspects([json.loads(line) for _, line in read_lines(layout.LABEL_ERRORS)])
        parts.append(suspects[suspects["duration_s"].cumsum() <= budget_s])
        budget_s -= parts[0]["duration_s"].sum()
    if not pool.untranscribed.empty:
        parts.append(select_segments(pool.list_speech_segments(_load_pseudo_labels(params)), budget_s))
    if not (parts := [part for part in parts if len(part)]):
        raise SonantError(
            "there is nothing to select: no untranscribed speech or suspected label error fits in --minutes "
            "and is outside the earlier selections"
        )
    return pd.concat(parts)


def _load_pseudo_labels(params: Params) -> pd.DataFrame:
    """The stage's table is empty if self-training is disabled."""
    if (layout.PSEUDO_LABELS / TABLE_FILE).exists() and len(
        table := read_pseudo_labels(layout.PSEUDO_LABELS)
    ):
        return table
    _require_output(layout.FINETUNED)
    return pseudo_label.build_table(params)


def _iter_earlier_clips(params: Params, directories: list[Path]) -> Iterator[ClipOrigin]:
    """The clips in `directories`, and in the selections that are sources, whether reviewed or not."""
    clips_directories = [directory / CLIPS_DIRECTORY for directory in directories]
    for source in params.ingest.sources:
        root = source.path.parent if source.path.is_file() else source.path
        patterns = [f"{CLIPS_DIRECTORY}/{INDEX_FILE}"]
        patterns += [f"*/{patterns[0]}"] if source.path.is_dir() else []
        clips_directories += [path.parent for pattern in patterns for path in root.glob(pattern)]
    for directory in clips_directories:
        yield from read_clip_index(directory).values()


def _require_output(path: Path) -> None:
    if not path.exists():
        raise SonantError(f"there is no {path}. Run `dvc repro` first.")
