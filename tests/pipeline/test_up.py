"""`sonant up` on a project with a DVC remote, driven through the API that Prefect's pages call."""

import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing, contextmanager
from subprocess import DEVNULL

import psutil
import pytest

from processes import (
    STRACE_COMMAND,
    filter_running,
    find_non_loopback_calls,
    get_child_processes,
    kill_processes,
    read_until,
    wait_until,
)
from sonant_pipelines.project.layout import Stage
from sonant_pipelines.runtime.telemetry import OPT_OUT_ENVIRONMENT

POST_SCRIPT = """
import json, os, sys, urllib.request as web
api, headers = "http://127.0.0.1:4200/api", {"Content-Type": "application/json"}
if len(sys.argv) == 3 and "PREFECT_API_URL" not in os.environ:  # only Sonant's own server requires a token
    token = json.load(web.urlopen(f"{api}/csrf-token?client=test"))["token"]
    headers |= {"Prefect-Csrf-Client": "test", "Prefect-Csrf-Token": token}
print(web.urlopen(web.Request(api + sys.argv[1], sys.argv[2].encode(), headers)).read().decode())
"""


class PrefectDeployment:
    def __init__(self, project):
        self.project, log = project, project.home / "up.log"
        trace = [*STRACE_COMMAND, project.home / "trace"] if shutil.which("strace") else []
        with log.open("w") as file:
            self.process = project.start(*trace, "sonant", "up", stdout=file, stderr=file)
        wait_until(lambda: "Serving" in log.read_text() or self.process.poll() is not None)
        assert "Serving" in log.read_text()
        [(self.deployment,)] = wait_until(lambda: self.query_prefect("select id from deployment"))

    def query_prefect(self, sql):
        with closing(sqlite3.connect(self.project.home / ".prefect/prefect.db")) as database:
            return database.execute(sql).fetchall()

    def post(self, path, body):
        """Retries as Prefect's client does: the server answers 503 while its SQLite database is locked."""
        for _ in range(5):
            result = self.project.run(sys.executable, "-c", POST_SCRIPT, path, json.dumps(body), check=False)
            if "HTTP Error 503" not in result.stderr:
                break
        assert not result.returncode, result.stderr
        return json.loads(result.stdout)

    def launch_run(self, *overrides):
        body = {"parameters": {"overrides": overrides}, "state": {"type": "SCHEDULED"}}
        return self.post(f"/deployments/{self.deployment}/create_flow_run", body)["id"]

    def get_state(self, run):
        return self.query_prefect(f"select state_type from flow_run where id = '{run}'")[0][0]

    def get_task_states(self, run):
        return dict(self.query_prefect(f"select name, state_name from task_run where flow_run_id = '{run}'"))

    def wait_for_run(self, run):
        wait_until(lambda: self.get_state(run) in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"), 400)
        return self.get_state(run)


@pytest.fixture(scope="module")
def up(tiny_project, tmp_path_factory):
    tiny_project.update_params(pretrain={"steps": 0}, finetune={"steps": 4}, schedule={"cron": "0 2 1 1 *"})
    tiny_project.update_params(promote={"max_wer": 1000})
    (tiny_project.directory / "notes").mkdir()
    (tiny_project.directory / "notes/old.txt").write_text("pushed")
    tiny_project.run("dvc", "remote", "add", "--default", "storage", tmp_path_factory.mktemp("remote"))
    tiny_project.run("dvc", "add", "notes")
    tiny_project.run(
        "dvc", "stage", "add", "-n", "killed-once", "test -e tried || { touch tried; kill -9 $$; }"
    )
    (tiny_project.directory / "notes/new.txt").write_text("added locally")
    with tiny_project.enter_host("PREFECT_RUNNER_POLL_FREQUENCY=1") as (project, _):
        deployment = PrefectDeployment(project)
        yield deployment
        if deployment.process.poll() is None:
            kill_processes(
                [*get_child_processes(deployment.process.pid), psutil.Process(deployment.process.pid)]
            )


def test_deployment_schedule_matches_params(up):
    [(schedule,)] = up.query_prefect("select schedule from deployment_schedule")
    assert json.loads(schedule)["cron"] == "0 2 1 1 *"


def test_deployment_has_no_server_side_concurrency_limit(up):
    assert up.query_prefect("select concurrency_limit_id from deployment") == [(None,)]


def test_request_without_csrf_token_cannot_start_run(up):
    path = f"/deployments/{up.deployment}/create_flow_run"
    assert (
        "403" in up.project.run(sys.executable, "-c", POST_SCRIPT, path, "{}", "no token", check=False).stderr
    )


@pytest.mark.drill
def test_cancellation_stops_all_processes_and_queued_run_starts(up):
    params = (up.project.directory / "params.yaml").read_text()
    first = up.launch_run("finetune.steps=1000000")
    wait_until(lambda: up.query_prefect("select 1 from log where message like '%> sonant stage finetune'"))
    (up.project.directory / "notes/old.txt").unlink()
    second = up.launch_run("finetune.steps=6")
    stage_processes = [
        child
        for child in filter_running(get_child_processes(up.process.pid))
        if "finetune" in " ".join(child.cmdline())
    ]
    assert len(stage_processes) >= 2
    assert up.get_state(second) == "SCHEDULED"

    up.post(f"/flow_runs/{first}/set_state", {"state": {"type": "CANCELLING"}})
    assert up.wait_for_run(first) == "CANCELLED"
    wait_until(lambda: not filter_running(stage_processes), 20)
    assert up.wait_for_run(second) == "COMPLETED"

    wait_until(lambda: up.get_task_states(second).get("promote") == "Completed")
    task_states = up.get_task_states(second)
    assert task_states.keys() == {"pull", "notes.dvc", "killed-once", *Stage, "push", "promote"}
    assert (task_states["featurize"], task_states["finetune"]) == ("Cached", "Completed")
    assert up.query_prefect("select 1 from log where message like 'step 6 of 6%' and task_run_id is not null")
    assert (up.project.directory / "params.yaml").read_text() == params


@pytest.mark.drill
def test_the_summary_links_to_the_mlflow_run(up):
    [(summary,)] = up.query_prefect("select data from artifact")
    [(run,)] = up.project.query_mlflow("select run_uuid from runs where status = 'FINISHED'")
    assert f"(http://127.0.0.1:5000/#/experiments/1/runs/{run})" in summary
    assert "Version 1 of sonant is now champion" in summary


@pytest.mark.drill
def test_clone_pulls_pushed_outputs_without_retraining(up, tiny_project, tmp_path):
    tiny_project.update_params(finetune={"steps": 6})
    tiny_project.commit()
    tiny_project.run("git", "clone", ".", tmp_path)
    clone = type(tiny_project)(tmp_path, tiny_project.home, tiny_project.isolated)
    stderr = clone.run("sonant", "run", "-S", "promote.automatic=false").stderr

    assert [stage for stage in Stage if f"> sonant stage {stage}" in stderr] == ["scan", "register"]
    assert (tmp_path / "notes/new.txt").read_text() == "added locally"
    assert not (tmp_path / "notes/old.txt").exists()


def test_ctrl_c_stops_all_processes_and_traffic_stays_on_loopback(up):
    assert "running in this project already" in up.project.run("sonant", "up", check=False).stderr
    run = up.launch_run("finetune.steps=1000000")
    wait_until(lambda: up.get_task_states(run))
    children = get_child_processes(up.process.pid)
    os.killpg(up.process.pid, signal.SIGINT)

    assert up.process.wait(60) == 0
    wait_until(lambda: not filter_running(children), 20)
    assert up.get_state(run) in ("CANCELLED", "CRASHED")
    assert up.query_prefect("select paused from deployment") == [(1,)]
    assert "Traceback" not in (up.project.home / "up.log").read_text()
    if shutil.which("strace"):
        assert find_non_loopback_calls(up.project.home / "trace") == []


@pytest.fixture(scope="module")
def shared_server_host(new_project, prepared):
    """A host configured for an external Prefect server. Its one stage waits for the file `continue`."""
    project = new_project("--recipe=small", f"--data={prepared / 'train.jsonl'}")
    project.update_params(promote={"automatic": False}, schedule={"cron": None})
    command = "touch started; until rm continue 2>/dev/null; do sleep 0.2; done; rm started"
    (project.directory / "dvc.yaml").write_text(json.dumps({"stages": {"wait": {"cmd": command}}}))
    env = "PREFECT_API_URL=http://127.0.0.1:4200/api", "PREFECT_RUNNER_POLL_FREQUENCY=1"
    # With this URI, `sonant up` starts no MLflow server. The stage never connects to it.
    with project.enter_host(*env, "MLFLOW_TRACKING_URI=http://127.0.0.1:1") as (host, _):
        yield host


@contextmanager
def run_shared_server(host):
    opt_outs = (f"{name}={value}" for name, value in OPT_OUT_ENVIRONMENT.items())
    server = host.start(
        "env", *opt_outs, "prefect", "server", "start", "--no-ui", stdout=DEVNULL, stderr=DEVNULL
    )
    try:
        wait_until(lambda: ":4200" in host.run("ss", "--listening", "--tcp", "--numeric").stdout)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.drill
def test_scheduled_runs_survive_a_restart_of_the_shared_server(shared_server_host):
    host = shared_server_host
    with run_shared_server(host):
        up = PrefectDeployment(host)
        first = up.launch_run()
        wait_until((host.directory / "started").exists)
    try:
        (host.directory / "continue").touch()
        wait_until(lambda: not (host.directory / "started").exists())  # the stage ends during the outage
        with run_shared_server(host):
            assert up.wait_for_run(first) == "COMPLETED"
            (host.directory / "continue").touch()
            assert up.wait_for_run(up.launch_run()) == "COMPLETED"
            assert up.query_prefect("select count(*) from artifact") == [(2,)]
    finally:
        kill_processes([*get_child_processes(up.process.pid), psutil.Process(up.process.pid)])


@pytest.mark.drill
def test_run_waits_for_the_shared_server_and_succeeds_if_it_is_lost(shared_server_host):
    host = shared_server_host
    process = host.start_merged("sonant", "run")
    read_until(process, "cannot be reached")
    with run_shared_server(host):
        wait_until((host.directory / "started").exists)
    (host.directory / "continue").touch()
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert "The run succeeded, but Prefect could not record its final state" in output
