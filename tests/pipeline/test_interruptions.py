"""Sequential tests on one project: failures, Ctrl-C, resumption and DVC experiments."""

import json
import os
import signal

import psutil

from processes import filter_running, get_child_processes, read_until, wait_until


def test_stage_failure_ends_flow_with_its_message(tiny_project):
    original = (tiny_project.directory / "params.yaml").read_text()
    tiny_project.update_params(ingest={"sources": [{"path": "gone.jsonl"}]})
    result = tiny_project.run("sonant", "run", check=False)
    (tiny_project.directory / "params.yaml").write_text(original)

    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert any(
        line.startswith("error: the ingest stage failed") and "gone.jsonl" in line
        for line in result.stderr.splitlines()
    )


def test_ctrl_c_stops_all_processes_and_next_run_resumes(tiny_project):
    tiny_project.update_params(
        pretrain={"steps": 0}, finetune={"steps": 200, "validations": 2}, compute={"checkpoint_every_s": 0.1}
    )
    process = tiny_project.start_merged("sonant", "run")
    read_until(process, "step 60 of 200")
    children = get_child_processes(process.pid)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)

    assert process.returncode != 0
    assert len(children) >= 3  # Prefect's server, DVC and the stage
    wait_until(lambda: not filter_running(children), 10)
    assert tiny_project.query_mlflow("select status from runs") == [("KILLED",)]

    # Ctrl-C can arrive between a checkpoint's two renames, leaving only the previous checkpoint.
    [previous] = tiny_project.directory.glob(".sonant/cache/checkpoints/finetune-*.previous")
    previous.with_suffix(".safetensors").write_bytes(previous.read_bytes()[:-1000])
    stderr = tiny_project.run("dvc", "repro").stderr
    assert "is truncated or corrupt" in stderr
    assert "resuming after step" in stderr
    assert tiny_project.query_mlflow("select status from runs") == [("FINISHED",)]
    assert tiny_project.query_mlflow("select count(*) from metrics where key = 'finetune/loss'") == [(100,)]
    assert not list(tiny_project.directory.glob(".sonant/cache/checkpoints/*"))


def test_truncated_shard_is_reported_and_restored_from_cache(tiny_project):
    shard = tiny_project.directory / "artifacts/features/dev/shard-00000.f16"
    original = shard.read_bytes()
    shard.write_bytes(original[:1000])

    assert (
        "shard-00000.f16 is missing or truncated"
        in tiny_project.run("sonant", "stage", "tune", check=False).stderr
    )
    assert tiny_project.repro() == {"scan"}
    assert shard.read_bytes() == original


def test_stage_fails_if_its_params_change_while_it_runs(tiny_project):
    process = tiny_project.start_merged("sonant", "stage", "evaluate")
    wait_until(lambda: "libtorch" in str(psutil.Process(process.pid).memory_maps()))
    original = (tiny_project.directory / "params.yaml").read_text()
    tiny_project.update_params(evaluate={"audio": False})
    output = process.communicate()[0]
    (tiny_project.directory / "params.yaml").write_text(original)

    assert process.returncode == 1
    assert "evaluate in params.yaml was edited while evaluate ran" in output


def test_an_experiment_in_a_temporary_copy_is_registered_in_the_project(tiny_project):
    tiny_project.commit()
    tiny_project.run("dvc", "exp", "run", "--temp", "--set-param", "registry.name=trial")

    assert ("trial", 1) in tiny_project.query_mlflow("select name, version from model_versions")
    assert list(tiny_project.directory.glob("mlruns/trial/**/model.safetensors"))
    commit = tiny_project.run("git", "rev-parse", "HEAD").stdout.strip()
    assert (commit,) in tiny_project.query_mlflow(
        "select value from model_version_tags where key = 'git.commit'"
    )


def test_training_continues_without_mlflow_and_register_reruns_later(tiny_project):
    unreachable_mlflow = [
        "env",
        "MLFLOW_TRACKING_URI=http://me:s3cret@127.0.0.1:1",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES=0",
    ]
    result = tiny_project.run(*unreachable_mlflow, "dvc", "exp", "run", "-S", "finetune.steps=4", check=False)

    assert "Training continues without live metric logging" in result.stderr
    assert "error: MLflow at http://127.0.0.1:1: it cannot be reached" in result.stderr
    assert "s3cret" not in result.stderr
    assert "Traceback" not in result.stderr
    assert tiny_project.repro() == {"scan", "register"}
    assert tiny_project.query_mlflow("select count(*) from metrics where key = 'finetune/loss'") == [(204,)]


def test_dvc_compares_the_workspace_with_the_last_commit(tiny_project):
    metrics = json.loads(tiny_project.run("dvc", "metrics", "diff", "--json").stdout)
    plots = json.loads(tiny_project.run("dvc", "plots", "diff", "--json").stdout)

    assert metrics["results/metrics.json"]["dev.cer"]["diff"] > 0
    [losses] = [plot for name, plot in plots["data"].items() if "Fine-tuning" in name]
    assert set(losses[0]["revisions"]) == {"HEAD", "workspace"}
