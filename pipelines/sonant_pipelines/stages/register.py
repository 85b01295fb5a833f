"""Completes the MLflow run, and registers its model as the challenger."""

import json
import tempfile
from pathlib import Path

import pandas as pd

from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.console import log_message
from sonant_pipelines.integrations.mlflow.registry import CHALLENGER, register_model
from sonant_pipelines.integrations.mlflow.tracking import open_pipeline_run
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages.lineage import collect_lineage


def run(params: Params) -> None:
    name, metrics = params.registry.name, json.loads(layout.METRICS.read_bytes())
    with (
        open_pipeline_run(params, finish=True) as mlflow_run,
        tempfile.TemporaryDirectory() as temp_directory,
    ):
        # Backfill: a stage that DVC skipped or restored from its cache has logged nothing to this run.
        for stage, file in layout.METRIC_HISTORIES.items():
            mlflow_run.log_metric_history(
                stage, [point.dropna().to_dict() for _, point in pd.read_csv(file).iterrows()]
            )
        mlflow_run.log_scores(metrics)
        mlflow_run.log_scores(json.loads(layout.SPEED.read_bytes()))
        mlflow_run.log_artifacts(
            [layout.PARAMS, layout.METRICS, layout.HYPOTHESES, layout.REPORT, layout.SPEED]
        )
        lineage = collect_lineage(params, metrics, Path(temp_directory))
        version = register_model(layout.MODEL, name, mlflow_run.run_id, lineage)
        mlflow_run.set_tags(lineage.tags | lineage.origin_tags | {"sonant.version": version})
    registered = {
        "name": name,
        "version": version,
        "experiment": mlflow_run.experiment_id,
        "run": mlflow_run.run_id,
        # `scan` increments this when the version is lost from the registry.
        "generation": json.loads((layout.SCAN / "register.json").read_bytes()).get("generation", 0),
    }
    write_text_atomic(layout.REGISTERED, json.dumps(registered, indent=2) + "\n")
    log_message(f"Version {version} of {name} is now models:/{name}@{CHALLENGER}")
