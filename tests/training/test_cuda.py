"""CPU/GPU parity of training and inference. Skipped without a GPU, unless SONANT_TEST_DEVICE is cpu."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import checkpoints
import tiny
from sonant import Recognizer
from sonant.augment.pipeline import perturb_features
from sonant.augment.recordings import collate_with_recordings
from sonant.augment.settings import AugmentSettings
from sonant.augment.spectrogram import augment_normalized
from sonant.dataset.collation import pad_features
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSettings
from sonant.inference.torch_backend import compute_emissions
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.settings import EncoderSettings
from sonant.training.settings import ComputeSettings
from sonant_pipelines.project import layout

GPU = os.environ.get("SONANT_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(GPU == "cuda" and not torch.cuda.is_available(), reason="no CUDA GPU")

DEMO_DIRECTORY = Path(layout.__file__).with_name("demo")
MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
AUDIO_FILES = sorted((DEMO_DIRECTORY / "dev").iterdir())[:5]
TRAINERS = {
    "data2vec-1": (tiny.make_pretrainer, {"channel_mask_probability": 0.1}),
    "data2vec-2": (tiny.make_pretrainer, tiny.DATA2VEC_2 | {"optimizer": "adamw"}),
    "k-means": (tiny.make_pretrainer, tiny.CLUSTERS | {"augment": {}, "regression_weight": 0}),
    "ctc": (tiny.make_finetuner, {"consistency_weight": 0.2, "layer_drop": 0.2, "freeze_steps": 2}),
    "every-task": (tiny.make_finetuner, tiny.ALL_TASKS),
}


def make_gpu_context(precision="auto", **compute):
    compute = ComputeSettings(precision=precision, checkpoint_every_s=1e-9, **compute)
    return replace(tiny.make_context(), device=torch.device(GPU), compute=compute)


def compute_relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected)
    return float((actual - expected).norm() / expected.norm())


def test_gradient_matches_cpu(prepared):
    on_gpu, on_cpu = (
        tiny.make_deterministic_finetuner(prepared, context)
        for context in (make_gpu_context("float32"), tiny.make_context())
    )
    for trainer in on_gpu, on_cpu:
        trainer.compute_gradient(tiny.load_first_examples(trainer, 5))
    assert (
        compute_relative_error(*(tiny.flatten_gradients(each.objective) for each in (on_gpu, on_cpu))) < 0.01
    )


@pytest.mark.parametrize("name", ["ctc", "data2vec-2"])
def test_compiled_gradient_matches_eager(enriched, name):
    """On CUDA, this compares FlexAttention with the dense bias."""
    gradients = []
    for is_compiled in False, True:
        context = make_gpu_context("float32", compile="always" if is_compiled else "never")
        if name == "ctc":
            trainer = tiny.make_deterministic_finetuner(enriched, context)
        else:
            trainer = tiny.make_pretrainer(enriched, context, tiny.make_encoder(dropout=0), **tiny.DATA2VEC_2)
        with torch.compiler.set_stance(force_backend=None if GPU == "cuda" else "eager"):
            trainer.compute_gradient(tiny.load_first_examples(trainer, 5))
        assert trainer.blocks.is_compiled == is_compiled
        gradients.append(tiny.flatten_gradients(trainer.objective).cpu())
    assert compute_relative_error(*gradients) < 0.01


@pytest.mark.parametrize("name", ["ctc", "data2vec-1"])
def test_fsdp_on_one_rank_matches_plain_training(enriched, name, monkeypatch):
    make_trainer, settings = TRAINERS[name]
    settings = settings | {"layer_drop": 0, "steps": 4}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if GPU == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        plain, sharded = (
            [
                point["loss"]
                for point in make_trainer(enriched, make_gpu_context("float32", fsdp=fsdp), **settings).fit()
            ]
            for fsdp in (False, True)
        )
    finally:
        torch.distributed.destroy_process_group()
    assert sharded == pytest.approx(plain, 0.01)


@pytest.mark.skipif(GPU != "cuda", reason="needs CUDA itself")
@pytest.mark.parametrize("name", TRAINERS)
def test_step_does_not_synchronize(enriched, name):
    make_trainer, settings = TRAINERS[name]
    trainer = make_trainer(enriched, make_gpu_context(), steps=100, **settings)
    *warm_up, last = trainer.loader.iter_steps(96, 100, prefetch=True)
    for step_data in warm_up:
        trainer.train_step(step_data)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(last)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"] if GPU == "cuda" else ["float32"])
@pytest.mark.parametrize("name", TRAINERS)
def test_loss_decreases_and_checkpoint_loads_on_cpu(enriched, name, precision):
    make_trainer, settings = TRAINERS[name]
    context = make_gpu_context(precision)
    trainer = make_trainer(enriched, context, steps=40, **settings)
    losses = [metrics["loss"] for metrics in trainer.fit() if "loss" in metrics]
    assert len(losses) >= (30 if precision == "float16" else 40)  # loss scaling skips updates
    assert np.mean(losses[-10:]) < np.mean(losses[:10])

    resumed = make_trainer(enriched, tiny.make_context(context.checkpoint_path), steps=40, **settings)
    resumed.fit()
    assert tiny.flatten_parameters(resumed.objective).equal(tiny.flatten_parameters(trainer.objective).cpu())


@pytest.mark.parametrize(
    ("kind", "front_end"), [("fbank", "log_mel"), ("waveform", "log_mel"), ("waveform", "sinc")]
)
def test_each_input_is_augmented_and_encoded(kind, front_end):
    spec = FeatureSettings(kind=kind).spec
    encoder = ConvAttentionEncoder(EncoderSettings(layers=1, width=32, front_end=front_end), spec).eval()
    utterances = [load_features(file, spec) for file in AUDIO_FILES]
    expected = encoder(*pad_features(utterances, torch.device("cpu"))).detach()
    features, lengths = pad_features(utterances, torch.device(GPU))
    assert compute_relative_error(encoder.to(GPU)(features, lengths).detach(), expected) < 0.01

    source = {"path": DEMO_DIRECTORY / "dev", "probability": 1}
    settings = AugmentSettings(rooms=source, noises=source, volume_db=6)
    audio = collate_with_recordings(utterances, np.arange(len(utterances)), settings).to(torch.device(GPU))
    with make_gpu_context().autocast():
        output = encoder(
            *perturb_features(audio, settings, spec), lambda *x: augment_normalized(*x, settings)
        )
    output.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


@pytest.mark.parametrize("name", ["format-1", "format-2/own", "format-2/hub", *checkpoints.FAMILIES])
def test_emissions_match_cpu(name, tmp_path):
    directory = tmp_path if name in checkpoints.FAMILIES else MODELS_DIRECTORY / name
    if directory == tmp_path:
        checkpoints.write_checkpoint(directory, name)
    on_cpu = Recognizer.load(directory, "cpu")
    utterances = [on_cpu.extract_features(file) for file in AUDIO_FILES]
    expected = np.concatenate(
        [output.tokens for _, output in compute_emissions(on_cpu.model.network, utterances)]
    )
    for precision, tolerance in {"float32": 0.002, "bfloat16": 0.03}.items():
        on_gpu = Recognizer.load(directory, GPU, precision=precision)
        log_probs = [output.tokens for _, output in compute_emissions(on_gpu.model.network, utterances)]
        assert compute_relative_error(np.concatenate(log_probs), expected) < tolerance
        assert len(on_gpu.transcribe(AUDIO_FILES)) == len(AUDIO_FILES)
