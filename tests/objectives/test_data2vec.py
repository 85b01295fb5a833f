import contextlib

import numpy as np
import pandas as pd
import pytest
import torch

import tiny
from sonant.dataset.batch import AudioBatch
from sonant.dataset.collation import pad_features
from sonant.dataset.loader import StepData
from sonant.errors import SonantError
from sonant.objectives.kmeans import OnlineKMeans
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.utils.padding import make_non_pad_mask
from sonant.workflows.pretrain import pretrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import probe

VARIANTS = {
    "data2vec 1": {},
    "smooth L1, channel masks": {
        "smooth_l1_beta": 0.5,
        "channel_mask_probability": 0.2,
        "optimizer": "adamw",
    },
    "data2vec 2.0": tiny.DATA2VEC_2,
    "inverse blocks": tiny.DATA2VEC_2 | {"mask": "inverse_block"},
    "clusters alone": {"regression_weight": 0, "augment": {}} | tiny.CLUSTERS,
}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_loss_decreases(prepared, settings):
    history = tiny.make_pretrainer(
        prepared, tiny.make_context(), steps=60, learning_rate=0.01, **settings
    ).fit()
    assert np.mean([metrics["loss"] for metrics in history[-10:]]) < 0.85 * history[0]["loss"]


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_short_utterances_give_finite_gradient(prepared, settings):
    trainer = tiny.make_pretrainer(prepared, tiny.make_context(), mask_frames=10, **settings)
    batch = AudioBatch(torch.randn(3, 800, 80), torch.tensor([800, 40, 12]), 800)
    assert trainer.compute_gradient(StepData(1, {}, [batch])).isfinite().all()
    assert 0 < tiny.flatten_gradients(trainer.objective).norm() < torch.inf


def test_targets_are_invariant_to_batch_composition_and_padding(prepared):
    objective = tiny.make_pretrainer(prepared, tiny.make_context()).objective
    store = tiny.load_dataset(prepared, "train").store
    short, long = store[0][:101], store[1]

    def compute_targets(*utterances, noise=0):
        features, lengths = pad_features(utterances, "cpu")
        features[0, 101:] += noise * torch.randn_like(features[0, 101:])
        return objective.teacher(*objective.encoder.pre_encode(features, lengths))[0, :25]

    torch.testing.assert_close(
        compute_targets(short, long, noise=50), compute_targets(short), rtol=0, atol=1e-5
    )


def test_teacher_input_is_not_masked_or_augmented(prepared):
    targets = []
    for settings in {}, {"augment": {"speed": 0, "time_warp_s": 0}, "channel_mask_probability": 0.5}:
        trainer = tiny.make_pretrainer(prepared, tiny.make_context(), **settings)
        trainer.objective.teacher.register_forward_hook(lambda *call: targets.append(call[2][call[1][1]]))
        trainer.compute_gradient(tiny.load_first_examples(trainer, 3))
    torch.testing.assert_close(*targets)


@pytest.mark.parametrize("settings", [{}, tiny.DATA2VEC_2])
def test_student_is_invariant_to_masked_frames_and_other_utterances(prepared, settings):
    objective = tiny.make_pretrainer(prepared, tiny.make_context(), **settings).objective.eval()
    x, valid = torch.randn(2, 40, 32), make_non_pad_mask(torch.tensor([20, 40]), 40)
    masked = valid & (torch.arange(40) % 7 < 3)

    def run_student(x):
        torch.manual_seed(0)
        return objective.student(objective.encoder, x, valid, masked)[0, :20]

    visible = (valid & ~masked & torch.tensor([[True], [False]]))[..., None]
    torch.testing.assert_close(run_student(torch.where(visible, x, 9 * torch.randn_like(x))), run_student(x))


def test_dropping_frames_preserves_relative_positions():
    blocks, x = tiny.make_encoder().blocks.eval(), torch.randn(1, 30, 32)
    visible = torch.arange(30) % 5 > 1
    expected, _ = blocks.forward_layers(x, visible[None])
    actual, _ = blocks.forward_layers(x[:, visible], visible[None, visible], positions=visible.nonzero().T)
    torch.testing.assert_close(actual, expected[:, visible], rtol=0, atol=1e-5)


def test_teacher_ema_follows_decay_schedule(prepared):
    objective = tiny.make_pretrainer(prepared, tiny.make_context(), teacher_decay=(0.5, 0.9)).objective
    for progress, decay in (0, 0.5), (0.15, 0.7), (1, 0.9):
        for parameter in objective.encoder.parameters():
            parameter.data += 1
        expected = tiny.flatten_parameters(objective.encoder.blocks).lerp(
            tiny.flatten_parameters(objective.teacher), decay
        )
        objective.on_optimizer_step(progress)
        torch.testing.assert_close(tiny.flatten_parameters(objective.teacher), expected)


def test_k_means_finds_clusters():
    torch.manual_seed(0)
    labels, k_means = torch.arange(400) % 2, OnlineKMeans(2, 3)
    vectors, ids = 5 * labels[:, None] + torch.randn(400, 3), torch.randint(2, (400,))
    for _ in range(20):
        k_means.reset_statistics()
        k_means.accumulate_statistics(vectors, ids, torch.ones(400, dtype=torch.bool))
        k_means.update_centroids(tiny.make_context())
        _, ids = k_means.assign_clusters(vectors)
    assert (ids == labels).float().mean() in (0, 1)


def inject_collapse(trainer, step, modules, transform):
    def hook(module, arguments, original):
        return transform(original) if trainer.state.step > step else original

    for module in modules:
        module.register_forward_hook(hook)


def test_constant_teacher_aborts_and_reports_last_good_checkpoint(prepared, tmp_path):
    trainer = tiny.make_pretrainer(
        prepared, tiny.make_context(tmp_path / "saved", checkpoint_every_s=1e-9), steps=1000
    )
    ffn_modules = [layer.feed_forward for layer in trainer.objective.teacher.blocks.layers]
    inject_collapse(trainer, 10, ffn_modules, torch.ones_like)
    with pytest.raises(SonantError, match=r"step 20: .*collapsed: target_std .* of step 10, is .*saved"):
        trainer.fit()


def test_position_only_output_is_detected_as_collapse(prepared):
    trainer, table = tiny.make_pretrainer(prepared, tiny.make_context(), steps=20), torch.randn(100, 32)
    inject_collapse(trainer, 3, [trainer.objective.encoder.front_end], lambda x: 0 * x + table[: x.shape[1]])
    with pytest.raises(SonantError, match=r"step 4: .*collapsed: content_share"):
        trainer.fit()
    summed, count = trainer.compute_gradient(tiny.load_first_examples(trainer, 4))[
        trainer.metric_names.index("target_std")
    ]
    assert summed / count > 0.5


def test_rising_loss_without_collapse_does_not_abort(prepared):
    trainer = tiny.make_pretrainer(prepared, tiny.make_context(), steps=12)
    trainer.objective.teacher.register_forward_hook(lambda *call: call[2] * trainer.state.step)
    history = trainer.fit()
    assert history[-1]["step"] == 12
    assert history[-1]["loss"] > 10 * history[0]["loss"]


def test_snapshots_are_saved_and_probed(prepared, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "artifacts").mkdir()
    for directory in layout.FEATURES, layout.LABELS:
        (tmp_path / directory).symlink_to(prepared / directory)
    paths = {"features": layout.FEATURES, "output": layout.ENCODER, "snapshots": layout.SNAPSHOTS}
    settings, context = PretrainSettings(steps=6, batch_s=6), tiny.make_context(tmp_path / "checkpoint")
    with contextlib.chdir(tmp_path):
        pretrain(context, **paths, encoder_settings=tiny.make_encoder().settings, settings=settings, seed=0)
        probe.run(Params())
        results = pd.read_csv(layout.METRIC_HISTORIES["probe"])

    assert results["step"].tolist() == [0, 3, 6]
    assert results["per"].between(1, 99).all()
    assert results["loss"].is_unique
