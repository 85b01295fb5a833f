"""Fault injection on one machine. The final weights must match those of an uninterrupted run."""

import math
import os
import random
import re
import signal
import time

import pytest

from processes import filter_running, get_child_processes, read_until, wait_until
from sonant_pipelines.project.layout import Stage

pytestmark = pytest.mark.drill

KILL_COUNT = 20
WEIGHTS = "artifacts/model/model.safetensors"


@pytest.fixture(scope="module")
def create_project(new_tiny_project):
    def create():
        project = new_tiny_project()
        project.update_params(
            pretrain={"steps": 200}, finetune={"steps": 200}, compute={"checkpoint_every_s": 0.3}
        )
        return project

    return create


@pytest.fixture(scope="module")
def baseline(create_project):
    """The final weights and per-stage durations in seconds of an uninterrupted run."""
    project, start_times = create_project(), {}
    process = project.start_merged("dvc", "repro")
    for line in process.stdout:
        if match := re.match(r"Running stage '(\w+)'", line):
            start_times[match[1]] = time.monotonic()
    assert process.wait() == 0
    ends = [*list(start_times.values())[1:], time.monotonic()]
    return (project.directory / WEIGHTS).read_bytes(), {
        s: end - start_times[s] for s, end in zip(start_times, ends, strict=True)
    }


def test_random_kills_do_not_change_final_weights(create_project, baseline):
    (weights, durations), project, rng, output = baseline, create_project(), random.Random(0), ""
    order = list(durations)
    extra_targets = rng.choices(["pretrain", "finetune", "register"], k=KILL_COUNT - len(Stage))
    targets = sorted([*Stage, *extra_targets], key=order.index)
    pending, delay_scale = targets.copy(), 0.9
    while pending:
        target = pending[0]
        process = project.start_merged("dvc", "repro")
        # If `target` finished in an earlier iteration, kill the next stage instead.
        for line in process.stdout:
            output += line
            if (match := re.match(r"Running stage '(\w+)'", line)) and match[1] in order[
                order.index(target) :
            ]:
                break
        # Training resumes from checkpoints, so shorten the delay for a stage that is killed repeatedly.
        divisor = 1 if target == "register" else math.sqrt(targets.count(target))
        if target in ("pretrain", "finetune") and pending.count(target) == targets.count(target):
            output += read_until(process, "step 60 of 200")  # a random time may fall in the start-up
        else:
            time.sleep(rng.uniform(0, delay_scale) * durations[target] / divisor)
        if process.poll() is not None:  # the machine is faster than it was for the baseline, so retry
            output += process.communicate()[0]
            assert (process.returncode, target) == (0, "register"), output
            (project.directory / "results/registered.json").unlink()
            delay_scale /= 2
            continue
        del pending[0]
        children = get_child_processes(process.pid)
        rng.choice([os.killpg, os.kill])(process.pid, signal.SIGKILL)  # the process group, or only DVC
        wait_until(lambda children=children: not filter_running(children), 10)
        output += process.communicate()[0]
    output += project.run("dvc", "repro").stderr

    resumed = re.findall(r"resuming after step (\d+)", output)
    print("Resumed after steps", *resumed)
    assert len(resumed) >= 2
    assert "Traceback" not in output
    assert (project.directory / WEIGHTS).read_bytes() == weights
    assert project.query_mlflow("select alias from registered_model_aliases") == [("challenger",)]
    assert project.query_mlflow("select count(*) from model_versions") == [(1,)]
    assert project.repro() == {"scan"}


def test_full_disk_is_reported_and_completed_work_is_kept(create_project, baseline, tmp_path):
    original = create_project()
    with original.enter_host() as (host, _):
        host.run("mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path)
        host.run("cp", "-a", ".", tmp_path)
        in_tmpfs = ["env", f"--chdir={tmp_path}"]

        def fill_disk():
            host.run(*in_tmpfs, "dd", "if=/dev/zero", "of=filler", "bs=4k", check=False)

        output = ""
        for marker in (
            "> sonant stage featurize",
            "step 100 of 200",
            "> sonant stage evaluate",
            "> sonant stage register",
        ):
            process = host.start_merged(*in_tmpfs, "dvc", "repro")
            output += read_until(process, marker)
            fill_disk()
            failure = process.communicate()[0]
            host.run(*in_tmpfs, "rm", "filler")
            assert process.returncode
            assert re.search("error: .*(disk is full|No space left)", failure), failure
            assert "Traceback" not in failure
        last = host.run(*in_tmpfs, "dvc", "repro")
        host.run(*in_tmpfs, "cp", WEIGHTS, original.home / "weights")

    assert "resuming after step" in output
    assert re.findall(r"Running stage '(\w+)'", last.stdout) == ["scan", "register"]
    assert (original.home / "weights").read_bytes() == baseline[0]


def test_checkpoint_is_not_resumed_after_params_or_data_change(create_project, prepared):
    project = create_project()

    def run_and_kill():
        process = project.start_merged("dvc", "repro")
        output = read_until(process, "step 60 of 200")
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        return output

    run_and_kill()
    project.update_params(pretrain={"learning_rate": 0.001})
    assert "resuming" not in run_and_kill()
    process = project.start_merged("dvc", "repro")
    assert "resuming" in read_until(process, "step ")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    (project.directory / "subset.jsonl").write_text((prepared / "train.jsonl").read_text().partition("\n")[2])
    params = project.directory / "params.yaml"
    params.write_text(params.read_text().replace(str(prepared / "train.jsonl"), "subset.jsonl"))
    assert "resuming" not in run_and_kill()
