"""One `sonant run` on two Ray workers, with every socket call of every process traced."""

import json
import shutil
import sqlite3

import pandas as pd
import pytest

from processes import STRACE_COMMAND, find_non_loopback_calls
from sonant_pipelines.project.layout import Stage


@pytest.fixture(scope="module")
def project(tiny_project):
    project = tiny_project
    # Each training stage starts Ray, which takes a minute. The drills also pretrain on two workers.
    project.update_params(compute={"workers": 2, "device": "cpu"}, pretrain={"steps": 0})
    result = project.run(
        *[*STRACE_COMMAND, "trace"] if project.isolated and shutil.which("strace") else [], "sonant", "run"
    )
    assert result.stderr.count("2 workers under Ray Train") == 1
    assert "is empty" not in result.stderr
    return project


def test_two_workers_train_a_model_that_is_registered(project):
    losses = pd.read_csv(project.directory / "results/finetune.csv")["loss"]
    logged = project.query_mlflow("select step from metrics where key = 'finetune/loss'")

    assert losses.iloc[-1] < losses.iloc[0] / 2
    assert sorted(step for (step,) in logged) == list(range(1, 51))
    assert json.loads((project.directory / "results/registered.json").read_text())["version"] == 1


def test_prefect_records_a_task_for_each_stage(project):
    database = sqlite3.connect(project.home / ".prefect/prefect.db")
    assert database.execute("select state_type from flow_run").fetchall() == [("COMPLETED",)]
    assert dict(database.execute("select name, state_type from task_run")) == dict.fromkeys(
        [*Stage, "promote"], "COMPLETED"
    )


def test_run_has_the_same_name_in_prefect_and_mlflow(project):
    database = sqlite3.connect(project.home / ".prefect/prefect.db")
    assert (
        project.query_mlflow("select name from runs")
        == database.execute("select name from flow_run").fetchall()
    )


def test_undertrained_first_model_is_refused_by_default(project):
    [(decision,)] = project.query_mlflow("select value from model_version_tags where key like '%decision%'")
    assert "is over promote.max_wer (50 by default)" in decision
    assert project.query_mlflow("select alias from registered_model_aliases") == [("challenger",)]


def test_nothing_connects_or_listens_outside_loopback(project):
    if not (project.directory / "trace").exists():
        pytest.skip("needs strace and a network namespace")
    assert find_non_loopback_calls(project.directory / "trace") == []
