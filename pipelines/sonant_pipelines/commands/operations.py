"""The commands that operate a project: `run`, `up`, `promote`, `rollback` and `node`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

Port = Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")]


def run(
    overrides: Annotated[
        list[str] | None,
        Option("--set-param", "-S", metavar="KEY=VALUE", help="Override for this run only. Repeatable."),
    ] = None,
) -> None:
    """Run this project's pipeline as a Prefect flow, and promote its model if that is better."""
    from sonant_pipelines.project import layout
    from sonant_pipelines.project.overrides import apply_overrides
    from sonant_pipelines.project.params import load_params
    from sonant_pipelines.runtime.signals import install_interrupt_handlers

    load_params()  # fail before Prefect's slow startup
    apply_overrides(layout.PARAMS.read_text("utf-8"), overrides or [])
    from sonant_pipelines.integrations.servers import run_prefect_server
    from sonant_pipelines.orchestration.flow import run_pipeline_once

    install_interrupt_handlers()
    with run_prefect_server(ui=False):
        run_pipeline_once(overrides or [])


def up(prefect_port: Port = 4200, mlflow_port: Port = 5000) -> None:
    """Run the pipeline on its schedule, with the Prefect and MLflow UIs on loopback, until Ctrl-C."""
    from sonant.utils.console import log_message
    from sonant_pipelines.project import layout
    from sonant_pipelines.project.run_lock import acquire_lock_or_fail, load_effective_params
    from sonant_pipelines.runtime.signals import install_interrupt_handlers

    schedule = load_effective_params().schedule
    from sonant_pipelines.integrations.prefect.deployment import create_deployment, serve_deployment
    from sonant_pipelines.integrations.servers import run_mlflow_server, run_prefect_server
    from sonant_pipelines.orchestration.flow import run_pipeline

    deployment = create_deployment(run_pipeline, schedule)
    install_interrupt_handlers()
    with (
        suppress(KeyboardInterrupt),
        acquire_lock_or_fail(layout.UP_LOCK, "`sonant up` is running in this project already"),
        run_prefect_server(prefect_port) as prefect_url,
        run_mlflow_server(mlflow_port) as mlflow_url,
    ):
        print(f"Prefect: {prefect_url}\nMLflow:  {mlflow_url}", flush=True)
        schedule_text = f"at `{schedule.cron}`" if schedule.cron else "with no schedule"
        log_message(f"Serving the deployment {deployment.name} {schedule_text}. Ctrl-C stops everything.")
        serve_deployment(deployment)


def promote(
    test: Annotated[
        Path | None, Option(metavar="SOURCE", help="Test corpus. Default: the test split.")
    ] = None,
    version: Annotated[
        int | None, Option(min=1, help="Version to evaluate. Default: the challenger.")
    ] = None,
    again: Annotated[bool, Option("--again", help="Re-evaluate a refused or rolled-back version.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the decision as JSON.")] = False,
) -> None:
    """Promote the challenger if it meets the limits and outperforms the champion. A refusal exits with 0."""
    from sonant.corpus.readers.registry import detect_format
    from sonant.corpus.settings import Source
    from sonant_pipelines.integrations.ray.tasks import use_ray_executor
    from sonant_pipelines.orchestration import promotion
    from sonant_pipelines.project.run_lock import load_effective_params

    params = load_effective_params()
    if test:
        detect_format(test)  # reports an invalid path even if no comparison runs
        source = Source(path=test, **params.ingest.get_default_languages())
        settings = params.promote.model_copy(update={"test": source})
        params = params.model_copy(update={"promote": settings})
    with use_ray_executor(params.compute.device):
        decision = promotion.promote_challenger(params, version, again)
    print(json.dumps(decision._asdict()) if as_json else decision.reason)


def rollback() -> None:
    """Restore the previous champion."""
    from sonant_pipelines.orchestration import promotion
    from sonant_pipelines.project.run_lock import load_effective_params

    print(promotion.rollback_champion(load_effective_params()))


def node(
    ip: Annotated[str, Option(help="This machine's IP address on the cluster network.")],
    join: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Head node to join. Unset: start a head node.")
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="Port of the head node.")] = 6379,
    options: Annotated[list[str] | None, Argument(help="Extra `ray start` options, after --.")] = None,
) -> None:
    """Run a node of a Ray cluster, with token auth and no telemetry, until Ctrl-C."""
    from sonant_pipelines.integrations.ray.node import run_node
    from sonant_pipelines.runtime.signals import install_interrupt_handlers

    install_interrupt_handlers()
    with suppress(KeyboardInterrupt):
        raise Exit(run_node(ip, join, port, options or []))
