"""The pipeline as a Prefect flow. Prefect schedules it, and DVC decides which stages are stale."""

import logging
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from httpx import HTTPError
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Completed

from sonant.errors import SonantError
from sonant.utils.console import log_message
from sonant_pipelines.integrations.dvc.repository import read_repro_plan
from sonant_pipelines.integrations.mlflow.tracking import RUN_NAME_VARIABLE, redact_credentials
from sonant_pipelines.integrations.servers import get_mlflow_ui_url, wait_for_prefect
from sonant_pipelines.orchestration import steps
from sonant_pipelines.orchestration.run_summary import StepOutcome, format_run_summary
from sonant_pipelines.project.overrides import override_params
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.run_lock import acquire_run_lock

MAX_RETRIES = 2

# The failure message, empty on success, of each flow run that ended in this process. If Prefect cannot
# record a run's final state, it raises the HTTP error in place of the run's result.
_flow_results: list[str] = []


@flow(name="sonant")
def run_pipeline(overrides: list[str] = []) -> None:  # noqa: B006 (the default that Prefect's form shows)
    """Runs the stages that are stale, and promotes the model if it is better.

    Args:
        overrides: Changes to params.yaml for this run only, such as finetune.steps=500
    """
    for name in "prefect.flow_runs", "prefect.task_runs":
        logging.getLogger(name).addFilter(_strip_traceback)
    os.environ[RUN_NAME_VARIABLE] = flow_run.name
    outcomes, decision, failure = list[StepOutcome](), dict[str, Any](), ""
    with acquire_run_lock(get_run_logger().info):
        try:
            with override_params(overrides) as params:
                _run_steps(params, outcomes, decision)
        except SonantError as error:
            failure = str(error)
        summary = format_run_summary(
            outcomes, overrides, get_mlflow_ui_url(), failure, decision.get("comparison")
        )
    _flow_results.append(failure)
    try:
        wait_for_prefect()
        create_markdown_artifact(summary, "summary")
    except (SonantError, HTTPError) as error:
        log_message(redact_credentials(f"The run's summary was not saved. {error}"))
    if failure:
        raise SonantError(failure)


def run_pipeline_once(overrides: list[str]) -> None:
    """Run the flow in this process. Its result does not depend on Prefect recording the final state."""
    _flow_results.clear()
    try:
        # The flow has already waited for the server, so limit the backoff of each later request.
        with temporary_settings(set_defaults={PREFECT_CLIENT_MAX_RETRIES: 2}):
            run_pipeline(overrides)
    except HTTPError as error:
        if not _flow_results:
            raise SonantError(redact_credentials(f"Prefect could not start the run: {error}")) from error
        if failure := _flow_results[0]:
            raise SonantError(failure) from error
        log_message("The run succeeded, but Prefect could not record its final state.")


def _run_steps(params: Params, outcomes: list[StepOutcome], decision: dict[str, Any]) -> None:
    """Run sequentially: DVC locks the project while hashing, so a concurrent command would fail."""
    plan, states = read_repro_plan(), dict[str, Any]()

    def run_step(name: str, step: Callable[[steps.LogFunction], str], dependencies: list[str]) -> None:
        @task(
            name=re.sub(r"[/%&<>]", " ", name),  # Prefect rejects these characters
            task_run_name=lambda: name,
            cache_policy=NO_CACHE,
            retries=MAX_RETRIES,
            retry_condition_fn=_was_killed,
        )
        def step_task() -> Any:
            start_time = time.monotonic()
            result = step(get_run_logger().info)
            outcomes.append(StepOutcome(name, result, time.monotonic() - start_time))
            return Completed(name="Cached") if result == steps.CACHED else result

        states[name] = step_task(wait_for=[states[name] for name in dependencies], return_state=True)
        if not states[name].is_completed():
            states[name].result()  # raises its error

    if plan.has_remote:
        run_step("pull", partial(steps.pull_data, plan.data_targets), [])
    pull_steps = list(states)
    for stage, upstream in plan.stages.items():
        run_step(
            stage,
            partial(steps.update_data_target if stage in plan.data_targets else steps.reproduce_stage, stage),
            upstream or pull_steps,
        )
    final_stage, push_error = list(states)[-1:], None
    try:
        if plan.has_remote:
            run_step("push", steps.push_outputs, final_stage)
    except SonantError as error:  # a failed push must not block promotion
        push_error = error
    if params.promote.automatic:
        run_step("promote", partial(steps.promote_registered_version, decision), final_stage)
    if push_error:
        raise push_error


def _was_killed(task: object, run: object, state: Any) -> bool:
    return isinstance(state.data, steps.StageKilledError)


def _strip_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], SonantError | HTTPError):
        record.exc_info = None
    return True
