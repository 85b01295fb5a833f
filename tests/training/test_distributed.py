import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sharded_jobs
import tiny
from sonant.models.serialization import load_encoder, load_model
from sonant_pipelines.integrations.ray.cluster import get_network_interface


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def rank_results(enriched, directory):
    script = Path(__file__).with_name("rank.py")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(script.parents[1]), *sys.path]),
        "GLOO_SOCKET_IFNAME": get_network_interface("127.0.0.1"),
    }
    processes = [
        subprocess.Popen([sys.executable, script, enriched, directory, rank], env=env) for rank in "01"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    return [load_file(directory / f"{rank}.safetensors") for rank in "01"]


@pytest.mark.parametrize("count", [1, 7])
def test_two_ranks_match_single_process_gradient_and_metrics(enriched, rank_results, count):
    dev = tiny.load_dataset(enriched, "dev").select_subset(slice(count))
    reference = tiny.make_deterministic_finetuner(enriched, tiny.make_context(), dev=dev)
    reference.compute_gradient(tiny.load_first_examples(reference, count))
    for results in rank_results:
        for name in "gradient", "sharded gradient":
            torch.testing.assert_close(
                results[f"{name} {count}"], tiny.flatten_gradients(reference.objective), rtol=1e-3, atol=1e-4
            )
        assert results[f"metrics {count}"].tolist() == pytest.approx(
            list(tiny.compute_dev_metrics(reference).values()), 1e-4
        )


def test_each_rank_reads_only_its_shard(rank_results):
    first, second = (set(results["read indices 7"].tolist()) for results in rank_results)
    assert (len(first), len(second), first & second) == (4, 3, set())


def test_nan_on_one_rank_skips_that_update_on_both(rank_results):
    for results in rank_results:
        unchanged = (results["before each step"].diff(dim=0) == 0).all(1)
        assert unchanged.tolist() == [step == 5 for step in range(1, 10)]
    assert rank_results[0]["end"].equal(rank_results[1]["end"])
    assert rank_results[0]["centroids"].equal(rank_results[1]["centroids"])


def test_ranks_stay_in_sync_with_layer_drop_unfreezing_and_alternating_tasks(rank_results):
    for results in rank_results:
        assert results["kinds"].tolist() == [True, False] * 5
        assert (results["encoders"].diff(dim=0) == 0).all(1).tolist() == [True] * 2 + [False] * 7
    assert rank_results[0]["joint end"].equal(rank_results[1]["joint end"])


def test_out_of_memory_on_one_rank_keeps_the_gradient(rank_results):
    assert [results["accumulate"] for results in rank_results] == [2, 1]
    for results in rank_results:
        torch.testing.assert_close(
            results["gradient after retry"], results["gradient 7"], rtol=1e-3, atol=1e-4
        )


def test_reduction_overlaps_only_the_last_backward_pass(rank_results):
    for results in rank_results:
        first_pass, last_pass = results["GluBackward0"].view(2, 4)  # one event per micro-batch and layer
        assert first_pass[-1] < last_pass[0] < results["c10d::allreduce_"][0] < last_pass[-1]


def test_fsdp_stores_half_of_the_parameters_and_optimizer_state_on_each_rank(rank_results):
    assert [float(results["local fraction"]) for results in rank_results] == pytest.approx([0.5, 0.5], 0.02)


def test_fsdp_validates_averages_and_saves_the_model_of_one_worker(
    enriched, rank_results, directory, tmp_path
):
    history = sharded_jobs.run_finetuning(enriched, tiny.make_context(), tmp_path / "model")
    expected_losses = [point["dev_loss"] for point in history if "dev_loss" in point]
    for results in rank_results:
        assert results["sharded dev loss"].tolist() == pytest.approx(expected_losses, 1e-3)
    # Without FSDP, one worker loads the last checkpoint, and repeats only the averaging.
    sharded_jobs.run_finetuning(
        enriched, tiny.make_context(directory / "finetune.safetensors"), tmp_path / "resumed"
    )
    expected, resumed, sharded = (
        tiny.flatten_parameters(load_model(path).network)
        for path in (tmp_path / "model", tmp_path / "resumed", directory / "model")
    )
    assert resumed.equal(sharded)
    assert (sharded - expected).abs().mean() < 1e-5  # an update moves a weight by about 1e-3 / 5


def test_fsdp_resumes_exactly_with_a_teacher_layer_drop_and_unfreezing(rank_results, directory):
    snapshot = tiny.flatten_parameters(load_encoder(directory / "resumed.files/step-4"))
    for results in rank_results:
        assert results["resumed"].equal(results["uninterrupted"]) and results["resumed"].equal(snapshot)
        assert not results["resumed"].equal(results["interrupted"])


def test_fsdp_runs_every_task_and_reports_running_out_of_memory(rank_results, directory):
    assert all(results["all tasks"].isfinite().all() for results in rank_results)
    assert "Raise accumulate" in (directory / "error-0.txt").read_text()
