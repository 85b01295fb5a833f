from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from sonant.dataset.sampler import iterate_training_batches
from sonant.errors import SonantError
from sonant.training.optimizer import get_learning_rate, orthogonalize
from sonant.training.settings import LoopSettings
from sonant.training.trainer import MAX_CONSECUTIVE_FAILURES


def make_interrupt_callback(interrupt_step):
    def report_progress(step, steps, metrics):
        if step == interrupt_step:
            raise KeyboardInterrupt

    return report_progress


@pytest.mark.parametrize(
    "make_trainer",
    [
        tiny.make_pretrainer,
        partial(tiny.make_pretrainer, augment={}, **tiny.DATA2VEC_2, **tiny.CLUSTERS),
        partial(tiny.make_finetuner, freeze_steps=10, layer_drop=0.2, **tiny.ALL_TASKS),
    ],
)
def test_resume_is_exact(enriched, tmp_path, make_trainer):
    reference = make_trainer(enriched, tiny.make_context(), steps=20)
    history = reference.fit()
    checkpoint, reported_steps = tmp_path / "checkpoint", []
    with pytest.raises(KeyboardInterrupt):
        make_trainer(
            enriched,
            tiny.make_context(checkpoint, make_interrupt_callback(8), checkpoint_every_s=1e-9),
            steps=20,
        ).fit()
    resumed = make_trainer(
        enriched, tiny.make_context(checkpoint, lambda step, *_: reported_steps.append(step)), steps=20
    )

    assert resumed.fit() == history
    assert reported_steps == list(range(8, 21))
    torch.testing.assert_close(
        resumed.objective.state_dict(), reference.objective.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("steps", "first_step"), [(1, 1), (3, 3)])
def test_truncated_checkpoint_is_reported_and_previous_is_loaded(prepared, tmp_path, steps, first_step):
    reported_steps, messages = [], []
    context = replace(
        tiny.make_context(tmp_path / "checkpoint", checkpoint_every_s=1e-9), log_fn=messages.append
    )
    tiny.make_pretrainer(prepared, context, steps=steps).fit()
    context.checkpoint_path.write_bytes(context.checkpoint_path.read_bytes()[:-100])
    tiny.make_pretrainer(
        prepared, replace(context, report_progress=lambda step, *_: reported_steps.append(step)), steps=4
    ).fit()

    assert "is truncated or corrupt" in messages[0]
    assert reported_steps[0] == first_step


def test_repeated_nan_aborts_and_keeps_last_good_checkpoint(prepared, tmp_path):
    context = tiny.make_context(tmp_path / "checkpoint", checkpoint_every_s=1e-9)
    trainer = tiny.make_pretrainer(prepared, context, steps=30)
    tiny.inject_nan_loss(trainer, range(5, 31))
    with pytest.raises(
        SonantError, match=f"step {4 + MAX_CONSECUTIVE_FAILURES}: the loss .* not finite.* of step 4,"
    ):
        trainer.fit()
    assert (
        tiny.make_pretrainer(prepared, context, steps=30).fit()
        == tiny.make_pretrainer(prepared, tiny.make_context(), steps=30).fit()
    )


def test_accumulated_gradient_matches_full_batch(prepared):
    trainers = [
        tiny.make_deterministic_finetuner(prepared, tiny.make_context(), accumulate=count)
        for count in (1, 3, 20)
    ]
    for trainer in trainers:
        trainer.compute_gradient(tiny.load_first_examples(trainer, 8))
    expected, *gradients = (tiny.flatten_gradients(trainer.objective) for trainer in trainers)
    torch.testing.assert_close(gradients, [expected] * 2, rtol=1e-3, atol=1e-4)
    assert expected.norm() > 1


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=200), st.integers(1, 60))
def test_epoch_contains_each_utterance_once_within_batch_s(lengths, batch_s):
    frames, indices = np.array(lengths), []
    for batch in islice(iterate_training_batches(frames, batch_s, seed=0), len(frames)):
        assert len(batch) == 1 or len(batch) * frames[batch].max() <= batch_s * 100
        indices += batch.tolist()
    assert sorted(indices[: len(frames)]) == list(range(len(frames)))


SCHEDULES = {
    "linear": [0.1, 1, 1, 0.5, 0],
    "cosine": [0.1, 1, 1, 0.5, 0],
    "tri_stage": [0.109, 1, 1, 0.1, 0.01],
    "inverse_sqrt": [0.1, 1, 1, (4 / 7) ** 0.5, 0.4**0.5],
}


@given(st.integers(1, 500), st.floats(0, 0.99), st.floats(0, 0.99), st.sampled_from(list(SCHEDULES)))
def test_learning_rate_is_positive_and_at_most_peak(steps, warmup, hold, schedule):
    settings = LoopSettings(learning_rate=1, warmup_share=warmup, hold_share=hold, schedule=schedule)
    assert all(0 < get_learning_rate(step, steps, settings) <= 1 for step in range(1, steps + 1))


@pytest.mark.parametrize(("schedule", "expected"), SCHEDULES.items())
def test_schedule_warms_up_holds_and_decays(schedule, expected):
    settings = LoopSettings(learning_rate=1, warmup_share=0.1, hold_share=0.3, schedule=schedule)
    actual = [get_learning_rate(step, 10_000, settings) for step in (100, 1000, 4000, 7000, 10_000)]
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_orthogonalize_gives_singular_values_near_one(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(1e-4 * torch.randn(shape)))
    assert 0.6 < values.min() <= values.max() < 1.3
