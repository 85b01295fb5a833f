"""The features of the loop that are meant for GPUs, exercised on a CPU."""

import threading
from dataclasses import replace

import pytest
import torch

import tiny
from sonant.dataset.batch import AudioBatch
from sonant.errors import SonantError
from sonant.training import checkpoints, sizing
from sonant.training.optimizer import Muon
from sonant.training.settings import ComputeSettings, LoopSettings


def make_context(messages, **compute):
    context = tiny.make_context()
    return replace(
        context, compute=ComputeSettings(**{"precision": "float32"} | compute), log_fn=messages.append
    )


def compute_gradient(trainer):
    trainer.compute_gradient(tiny.load_first_examples(trainer, 8))
    return tiny.flatten_gradients(trainer.objective)


def test_out_of_memory_splits_the_batch_and_keeps_the_gradient(prepared):
    messages = []
    reference, limited = (
        tiny.make_deterministic_finetuner(prepared, make_context(messages)) for _ in range(2)
    )
    tiny.limit_batch_size(limited, 3)
    torch.testing.assert_close(compute_gradient(limited), compute_gradient(reference), rtol=1e-3, atol=1e-4)
    assert [message.partition("with ")[2] for message in messages] == ["accumulate 2", "accumulate 4"]


def test_steps_after_out_of_memory_are_loaded_with_the_new_split(prepared):
    messages = []
    trainer = tiny.make_pretrainer(prepared, make_context(messages), steps=4)
    tiny.limit_batch_size(trainer, 2)
    assert [point["step"] for point in trainer.fit()] == [1, 2, 3, 4]
    assert len(messages) == 1


def test_longest_batch_is_tried_without_an_update_and_one_utterance_must_fit(prepared):
    messages = []
    trainer = tiny.make_finetuner(prepared, make_context(messages), batch_s=10, steps=2)
    before, lengths = tiny.flatten_parameters(trainer.objective), []
    trainer.objective.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].audio.max_length))
    trainer.try_longest_batch()
    assert lengths == [trainer.loader.sampler.dataset.frame_counts.max()]
    assert tiny.flatten_parameters(trainer.objective).equal(before)

    tiny.limit_batch_size(trainer, 0)
    with pytest.raises(SonantError, match="out of memory on a single utterance"):
        trainer.fit()
    assert messages[-1].endswith("activation checkpointing")


def test_activation_checkpointing_recomputes_layers_with_the_same_dropout(prepared):
    gradients, call_counts = [], []
    for enabled in False, True:
        trainer, calls = tiny.make_finetuner(prepared, make_context([], activation_checkpointing=enabled)), []
        trainer.objective.encoder.blocks.layers[0].attention.register_forward_hook(
            lambda *_, c=calls: c.append(1)
        )
        gradients.append(compute_gradient(trainer))
        call_counts.append(len(calls))
    assert call_counts == [1, 2]
    assert gradients[0].equal(gradients[1])


@pytest.mark.parametrize("fails", [False, True])
def test_compiled_blocks_share_one_graph_or_fall_back_to_eager(prepared, fails):
    messages, graphs = [], []

    def compile_graph(graph, inputs):
        graphs.append(graph)
        if fails:
            raise RuntimeError("no C compiler")
        return graph

    reference = tiny.make_deterministic_finetuner(prepared, tiny.make_context())
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=compile_graph):
        trainer = tiny.make_deterministic_finetuner(prepared, make_context(messages, compile="always"))
        trainer.objective.encoder.blocks.layers[0].attention = None  # it would build the dense bias
        reference.objective.encoder.blocks.layers[0].attention = None
        torch.testing.assert_close(compute_gradient(trainer), compute_gradient(reference))
        graph_count = len(graphs)
        trainer.compute_gradient(tiny.load_first_examples(trainer, 3))
    assert len(graphs) == graph_count == (1 if fails else 2)
    assert ["eager mode" in message and "no C compiler" in message for message in messages] == [True] * fails


def test_float16_overflow_skips_the_update_and_halves_the_loss_scale(prepared):
    reference = tiny.make_deterministic_finetuner(prepared, tiny.make_context())
    trainer = tiny.make_deterministic_finetuner(prepared, make_context([], precision="float16"))
    trainer.updater.loss_scale.fill_(8)
    expected = compute_gradient(reference)
    assert (compute_gradient(trainer) - expected).norm() < 0.02 * expected.norm()

    before = tiny.flatten_parameters(trainer.objective)
    trainer.updater.loss_scale.fill_(2**16)
    assert trainer.train_step(tiny.load_first_examples(trainer, 2)).isnan().all()
    assert trainer.updater.loss_scale == 2**15
    assert tiny.flatten_parameters(trainer.objective).equal(before)
    assert not any(x.any() for name, x in trainer.updater.state_dict().items() if name != "loss_scale")


def test_muon_is_a_torch_optimizer():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(8, 4, bias=False), torch.randn(32, 8)
    optimizer = Muon(layer.parameters(), lr=0.1, weight_decay=0)
    scheduler, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(layer(inputs).square().mean())
        losses[-1].backward()
        optimizer.step()
        scheduler.step()
    assert losses[-1] < losses[0] / 5


def test_training_continues_while_a_checkpoint_is_written(prepared, tmp_path, monkeypatch):
    may_write, save_file = threading.Event(), checkpoints.save_file
    monkeypatch.setattr(checkpoints, "save_file", lambda *args: may_write.wait(60) and save_file(*args))
    weights = torch.ones(3)
    checkpointer = checkpoints.Checkpointer(tmp_path / "checkpoint", {"weights": weights})
    checkpointer.save(checkpoints.TrainerState(step=7))
    weights += 1
    may_write.set()
    checkpointer.wait_for_write()
    assert checkpointer.load_latest(print).step == 7
    assert weights.tolist() == [1, 1, 1]


def test_failed_checkpoint_write_stops_training(prepared, tmp_path):
    (tmp_path / "file").touch()
    context = tiny.make_context(tmp_path / "file/checkpoint", checkpoint_every_s=1e-9)
    with pytest.raises(SonantError, match="cannot write the checkpoint"):
        tiny.make_pretrainer(prepared, context, steps=1).fit()


def test_throughput_is_reported_but_not_stored(prepared):
    points = []
    context = tiny.make_context(report=lambda step, steps, metrics: points.append(metrics))
    history = tiny.make_pretrainer(prepared, context, steps=2).fit()
    names = points[-1].keys() - history[-1].keys()
    assert names == {"audio_s_per_s", "data_wait_fraction", "peak_memory_gb", "batch_s", "accumulate"}
    assert all(points[-1][name] > 0 for name in names) and points[-1]["data_wait_fraction"] < 1


def test_prefetched_crops_match_those_of_any_split(prepared):
    loader = tiny.make_pretrainer(prepared, tiny.make_context(), crop_s=1).loader
    expected = [step_data.micro_batches[0].features for step_data in loader.iter_steps(0, 5)][2:]
    loader.accumulate = 2
    for features, step_data in zip(expected, loader.iter_steps(2, 5, prefetch=True), strict=True):
        assert [type(batch) for batch in step_data.micro_batches] == [AudioBatch] * 2
        assert torch.cat([batch.features for batch in step_data.micro_batches]).equal(features)


@pytest.mark.parametrize(
    ("device", "world_size", "hours", "expected"),
    [
        ("cpu", 4, 100, (20, 0.001, 1000)),
        ("cuda", 1, 100, (80, 0.002, 500)),
        ("cuda", 4, 100, (320, 0.004, 250)),
        ("cuda", 4, 1, (180, 0.003, 34)),
    ],
)
def test_sizing_follows_gpu_count_and_corpus_size(prepared, device, world_size, hours, expected):
    sampler = tiny.make_pretrainer(prepared, tiny.make_context()).loader.sampler
    sampler.dataset.frame_counts = torch.full((hours * 360,), 1000).numpy()
    settings = LoopSettings(batch_s=20, gpu_batch_s=80, learning_rate=0.001)
    context = replace(tiny.make_context(world_size=world_size), device=torch.device(device))
    scale = sizing.get_batch_scale(sampler, settings, context)
    assert sizing.get_training_size(sampler, settings, 100, scale) == pytest.approx(expected)
