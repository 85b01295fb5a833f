"""Creates and serves a scheduled Prefect deployment."""

import os
import re
import signal
import socket
from pathlib import Path

from prefect import Flow, get_client, serve
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType
from tzlocal import get_localzone_name

from sonant.errors import SonantError
from sonant_pipelines.integrations.servers import wait_for_prefect
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_text
from sonant_pipelines.project.params import ScheduleSettings

# With Prefect's exponential backoff, a request is retried for 8 minutes. The runner exits, and cancels its
# run, after three consecutive failed polls.
MAX_REQUEST_RETRIES = 8


def create_deployment(flow: Flow, settings: ScheduleSettings) -> RunnerDeployment:
    """The name includes a hash of the host and directory, since projects can use the same server."""
    project = Path.cwd()
    location = f"{socket.gethostname()}:{project}"
    try:
        schedules = (
            [Cron(settings.cron, timezone=settings.timezone or get_localzone_name())] if settings.cron else []
        )
        return flow.to_deployment(
            re.sub(r"\W+", "-", f"{project.name}-{hash_text(location)[:6]}"),
            schedules=schedules,
            # A server-side limit is a lease that a server restart loses, which crashes the run.
            # The runner's `limit` and the run lock serialise runs instead.
            concurrency_limit=None,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        raise SonantError(f"schedule in {layout.PARAMS} is not valid: {error}") from error


def serve_deployment(deployment: RunnerDeployment) -> None:
    """Stopping cancels the run in progress, and pauses the schedule."""
    os.environ["PYTHONSAFEPATH"] = "1"  # keeps the project directory off sys.path
    wait_for_prefect()
    _mark_orphaned_runs_crashed(deployment)
    # Prefect records the cancellation only when it is stopped by SIGTERM.
    for signum in signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(signum) == signal.default_int_handler:
            signal.signal(signum, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with temporary_settings(set_defaults={PREFECT_CLIENT_MAX_RETRIES: MAX_REQUEST_RETRIES}):
        serve(deployment, limit=1, print_starting_message=False)


def _mark_orphaned_runs_crashed(deployment: RunnerDeployment) -> None:
    """Runs left by a killed `sonant up` would otherwise stay in the Running state."""
    by_name = DeploymentFilter(name={"any_": [deployment.name]})
    unfinished = FlowRunFilter(state={"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(deployment_filter=by_name, flow_run_filter=unfinished):
            client.set_flow_run_state(run.id, Crashed(message="`sonant up` was killed during this run."))
