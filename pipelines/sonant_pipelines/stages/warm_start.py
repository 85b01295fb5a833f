"""Pins the registered version that training continues from, or selects a full run.

The champion is not a DVC dependency, so the pin moves only when the training data or settings change.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.corpus import tables
from sonant.corpus.data_record import DataRecord, read_transcribed_rows
from sonant.errors import SonantError
from sonant.training.summary import SUMMARY_FILE, TrainingSummary
from sonant.utils.console import log_message
from sonant.utils.splits import reset_directory
from sonant_pipelines.integrations.mlflow.aliases import RegisteredModel
from sonant_pipelines.integrations.mlflow.registry import download_model
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params, load_params
from sonant_pipelines.project.pretrained import pin_checkpoint
from sonant_pipelines.project.warm_start_plan import WarmStartPlan, dump_training_sections
from sonant_pipelines.stages.lineage import DATA_RECORD_FILE, START_HASH_TAG, START_TAG, record_training_data

# Settings that continued training cannot apply to an existing model.
_STRUCTURAL_KEYS = ("label", "featurize", "encoder", "pretrain", "finetune.heads", "finetune.phases")

# The `DataRecord` fields that must not lose entries. A corrected transcript keeps its `transcribed_audio`.
_RECORD_UNITS = {
    "audio": "audio segments",
    "transcribed_audio": "transcripts",
    "plain_text": "lines of plain text",
}

# The LM and decoding settings are left out, since later stages rebuild them.
_MODEL_FILES = ("config.json", "model.safetensors", SUMMARY_FILE, "tokens/*", "phones/*", "targets/*")


def run(params: Params) -> None:
    reset_directory(layout.WARM_START)
    plan = WarmStartPlan()
    if params.warm_start.enabled:
        version, tags = _find_version(params)
        if version:
            plan = _plan_from_version(params, version, tags)
        else:
            log_message(f"Full training: {params.registry.name} has no champion to continue from.")
    plan.save()


def _find_version(params: Params) -> tuple[int | None, dict[str, str]]:
    """Return the version and its tags. MLflow's own errors, such as an unreachable server, are raised."""
    requested = params.warm_start.version
    with connect_mlflow() as mlflow, suppress(*() if requested else (SonantError,)):  # no registered model
        model = RegisteredModel(mlflow, params.registry.name)
        if version := requested or model.get_alias_version():
            return version, model.get_version_tags(version)
    return None, {}


def _plan_from_version(params: Params, version: int, tags: dict[str, str]) -> WarmStartPlan:
    subject = f"version {version} of {params.registry.name}"
    layout.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="warm-start-", dir=layout.CACHE) as temp_directory:
        model = download_model(f"models:/{params.registry.name}/{version}", Path(temp_directory))
        record = record_training_data(params)
        if obstacle := next(_iter_obstacles(params, model, tags, record), None):
            if params.warm_start.version:
                raise SonantError(f"cannot continue from warm_start.version: {subject} {obstacle}")
            log_message(f"Full training: the champion, {subject}, {obstacle}.")
            return WarmStartPlan()
        plan = _find_new_data(params, version, DataRecord.load(model.parent / DATA_RECORD_FILE), record)
        for file in (file for pattern in _MODEL_FILES for file in model.glob(pattern)):
            destination = layout.WARM_START_MODEL / file.relative_to(model)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, destination)
    if plan.keeps_weights:
        log_message(f"No new transcripts or self-training audio since {subject}, so its weights are kept.")
    else:
        log_message(
            f"Continuing from {subject} for {plan.steps_scale:.0%} of a full run's steps: "
            f"{len(plan.new_ids):,} transcripts are new or corrected."
        )
    return plan


def _iter_obstacles(params: Params, model: Path, tags: dict[str, str], current: DataRecord) -> Iterator[str]:
    """Yield reasons not to continue from `model`, as predicates of a sentence about its version."""
    if not (model.parent / DATA_RECORD_FILE).exists():
        yield "has no record of its training data, since a release before 0.5 registered it"
        return
    if TrainingSummary.load(model).kept_start:
        yield "has the untrained weights of encoder.start"
    before, now = map(dump_training_sections, (load_params(model.parent / layout.PARAMS.name), params))
    for key in _STRUCTURAL_KEYS:
        if reduce(getitem, key.split("."), before) != reduce(getitem, key.split("."), now):
            yield f"was trained with other {key} settings"
    start = params.encoder.start
    if start and pin_checkpoint(start) != (tags.get(START_TAG), tags.get(START_HASH_TAG, "")):
        yield f"started from another revision of {start}"

    # Ingest has checked the current training split against dev and test, so a subset of it has no leak.
    previous = DataRecord.load(model.parent / DATA_RECORD_FILE)
    for field, unit in _RECORD_UNITS.items():
        if count := len(np.setdiff1d(getattr(previous, field), getattr(current, field))):
            yield f"was trained on {count:,} {unit} that have left the training data"
    if languages := json.loads((model / "config.json").read_bytes())["languages"]:
        texts = pd.read_parquet(
            layout.CORPUS / tables.TEXT_FILE, columns=["lang"], filters=[("split", "!=", "test")]
        )
        if set(texts["lang"]) != set(languages):
            yield f"has decoder tags for other languages: {', '.join(languages)}"
    has_new_data = np.setdiff1d(current.transcripts, previous.transcripts).size or (
        params.selftrain.steps and np.setdiff1d(current.audio, previous.audio).size
    )  # in a warm run, only self-training uses new untranscribed audio
    if before != now and not has_new_data:
        yield "was trained on the same data with other settings"


def _find_new_data(params: Params, version: int, previous: DataRecord, current: DataRecord) -> WarmStartPlan:
    rows = read_transcribed_rows(layout.CORPUS)
    new_rows = rows[~np.isin(rows["hash"], previous.transcripts)]
    new_audio_count = len(np.setdiff1d(current.audio, previous.audio)) if params.selftrain.steps else 0
    new_fraction = max(
        new_rows["duration_s"].sum() / rows["duration_s"].sum() if len(rows) else 0,
        new_audio_count / max(1, len(current.audio)),
    )
    return WarmStartPlan(
        version=version,
        new_ids=tuple(new_rows["id"]),
        new_audio_count=new_audio_count,
        steps_scale=min(1, max(params.warm_start.steps_share, 2 * new_fraction)),
        rate_scale=params.warm_start.rate_scale,
    )
