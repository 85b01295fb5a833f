"""Checkpoint retention. A run's files have the stem `STAGE-KEY` and differ in suffix."""

import shutil
from pathlib import Path

from sonant_pipelines.project import layout
from sonant_pipelines.project.layout import Stage

MAX_RETAINED_RUNS = 3

_FINISHED_SUFFIX = ".finished"


def prepare_checkpoint_path(stage: str, key: str) -> Path:
    """Return this run's checkpoint path, and delete all but the newest `MAX_RETAINED_RUNS` other runs."""
    checkpoint = layout.CHECKPOINTS.absolute() / f"{stage}-{key}.safetensors"
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    newest_first = sorted(checkpoint.parent.iterdir(), key=lambda path: -path.stat().st_mtime)
    others = [*dict.fromkeys(path.stem for path in newest_first if path.stem != checkpoint.stem)]
    for run in others[MAX_RETAINED_RUNS:]:
        _delete_run_files(run)
    return checkpoint


def mark_finished(checkpoint: Path) -> None:
    """Defer deletion: if DVC is killed before it records the stage, the stage resumes from `checkpoint`."""
    checkpoint.with_suffix(_FINISHED_SUFFIX).touch()


def delete_finished_checkpoints(current_stage: Stage) -> None:
    """Delete those of stages before `current_stage`, which DVC has already recorded."""
    for stage in list(Stage)[: list(Stage).index(current_stage)]:
        for marker in list(layout.CHECKPOINTS.glob(f"{stage}-*{_FINISHED_SUFFIX}")):
            _delete_run_files(marker.stem)


def _delete_run_files(run: str) -> None:
    for path in list(layout.CHECKPOINTS.glob(f"{run}.*")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
