"""MLflow tracking. All stage processes of a pipeline run log to the same MLflow run."""

import json
import logging
import os
import re
import sqlite3
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from sonant.errors import SonantError
from sonant.utils.console import log_message
from sonant_pipelines.integrations.mlflow import embedded_store
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_paths
from sonant_pipelines.project.params import Params
from sonant_pipelines.runtime import telemetry

INPUTS_TAG = "sonant.inputs"

RUN_NAME_VARIABLE = "SONANT_RUN_NAME"
"""Set by the flow to its Prefect run name, which the MLflow run then shares."""

ENVIRONMENT_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's default retries take over four minutes when the server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    # Otherwise a `uv.lock` in the project directory would replace a version's serving requirements.
    "MLFLOW_UV_AUTO_DETECT": "false",
}

_MAX_ERROR_LENGTH = 1000


def get_external_tracking_uri() -> str:
    """Empty if the embedded store is used."""
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def get_tracking_uri() -> str:
    return get_external_tracking_uri() or embedded_store.make_database_uri(embedded_store.get_database_path())


def redact_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


@contextmanager
def connect_mlflow() -> Iterator[ModuleType]:
    """Import `mlflow` (which takes seconds) and yield it, configured for this project's store."""
    telemetry.disable_telemetry()
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # logged errors are also raised
    with _translate_errors():
        is_embedded = not get_external_tracking_uri()
        mlflow.set_tracking_uri(get_tracking_uri())
        if is_embedded:
            os.environ.pop("MLFLOW_TRACKING_URI", None)  # set by `set_tracking_uri`
            embedded_store.initialize_store()
        yield mlflow


@contextmanager
def _translate_errors() -> Iterator[None]:
    from mlflow import MlflowException
    from requests import RequestException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, RequestException, SQLAlchemyError, sqlite3.Error) as error:
        location = get_external_tracking_uri() or embedded_store.get_database_path()
        raise SonantError(redact_credentials(f"MLflow at {location}: {_describe_cause(error)}")) from error


def _describe_cause(error: BaseException) -> str:
    """Extract the database or network error from MLflow's verbose wrapper exceptions."""
    from requests import RequestException

    cause: BaseException | None = error
    while cause:
        if isinstance(cause, RequestException) and cause.response is None:
            return "it cannot be reached. Completed stages are cached; rerun when it is available."
        if isinstance(cause, sqlite3.Error):
            return str(cause)
        cause = cause.__context__
    return textwrap.shorten(str(error), _MAX_ERROR_LENGTH)


class TrackingRun:
    def __init__(self, mlflow: ModuleType, experiment_id: str, run_id: str) -> None:
        self.experiment_id, self.run_id = experiment_id, run_id
        self._mlflow, self._client = mlflow, mlflow.MlflowClient()
        self._last_logged_step: dict[str, int] = {}

    def log_metric_history(self, stage: str, points: Iterable[Mapping[str, float]]) -> None:
        """Skip steps that are already logged, which a resumed stage repeats."""
        if stage not in self._last_logged_step:
            history = self._client.get_metric_history(self.run_id, f"{stage}/loss")
            self._last_logged_step[stage] = max((metric.step for metric in history), default=-1)
        self._log_metrics(
            (f"{stage}/{name}", value, int(point["step"]))
            for point in points
            for name, value in point.items()
            if name != "step" and point["step"] > self._last_logged_step[stage]
        )

    def log_scores(self, metrics: Mapping[str, Mapping[str, float | str]]) -> None:
        """Skip non-numeric values, such as the normaliser's name."""
        self._log_metrics(
            (f"{split}/{name}", value, 0)
            for split in metrics
            for name, value in metrics[split].items()
            if not isinstance(value, str)
        )

    def log_artifacts(self, files: Iterable[Path]) -> None:
        for file in files:
            self._client.log_artifact(self.run_id, str(file))

    def set_tags(self, tags: Mapping[str, object]) -> None:
        for name, value in tags.items():
            self._client.set_tag(self.run_id, name, value)

    def _log_metrics(self, values: Iterable[tuple[str, float, int]]) -> None:
        now_ms, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._client.log_batch(
            self.run_id, [metric(name, value, now_ms, step) for name, value, step in values]
        )


@contextmanager
def open_pipeline_run(params: Params, finish: bool = False) -> Iterator[TrackingRun]:
    """Resume the unfinished run with the same params, data and code, or create a run."""
    tracked = params.dump_tracked_sections()
    key = hash_paths([layout.SCAN], salt=json.dumps(tracked))
    with connect_mlflow() as mlflow:
        client, experiment = mlflow.MlflowClient(), _get_or_create_experiment(mlflow, params.registry.name)
        runs = client.search_runs([experiment], f"tags.`{INPUTS_TAG}` = '{key}' and status != 'FINISHED'")
        run_id = (runs[0] if runs else client.create_run(experiment, tags={INPUTS_TAG: key})).info.run_id
        client.update_run(run_id, status="RUNNING", name=os.environ.get(RUN_NAME_VARIABLE))
        client.log_batch(run_id, params=[mlflow.entities.Param(*pair) for pair in _flatten_params(tracked)])
        try:
            yield TrackingRun(mlflow, experiment, run_id)
        except BaseException as error:
            with suppress(SonantError), _translate_errors():  # do not mask the original error
                client.set_terminated(run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        if finish:
            client.set_terminated(run_id)


@contextmanager
def open_metric_logger(params: Params, stage: str) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a live metric logger. MLflow errors do not stop training: `register` backfills the history."""
    run = None

    @contextmanager
    def disable_on_error() -> Iterator[None]:
        nonlocal run
        try:
            yield
        except SonantError as error:
            run = None
            log_message(f"Training continues without live metric logging. {error}")

    def log_point(point: Mapping[str, float]) -> None:
        if run:
            with disable_on_error(), _translate_errors():
                run.log_metric_history(stage, [point])

    with ExitStack() as stack:
        with disable_on_error():
            run = stack.enter_context(open_pipeline_run(params))
        yield log_point


def _get_or_create_experiment(mlflow: ModuleType, name: str) -> str:
    experiment = mlflow.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage == "deleted":
        # A deleted experiment keeps its name reserved, and only an active one can be renamed.
        client, deleted_id = mlflow.MlflowClient(), experiment.experiment_id
        client.restore_experiment(deleted_id)
        client.rename_experiment(deleted_id, f"{name} (deleted, id {deleted_id})")
        client.delete_experiment(deleted_id)
        experiment = None
    if not experiment:
        location = None if get_external_tracking_uri() else f"{embedded_store.get_artifact_root()}/{name}"
        # Without this tag, the MLflow UI defaults to its GenAI view.
        mlflow.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    return mlflow.set_experiment(name).experiment_id


def _flatten_params(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_params(item, f"{name}.{key}" if name else key)
    else:
        yield name, str(value)
