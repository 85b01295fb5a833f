"""The measurements of the GPU check. Each prints its table rows as it obtains them.

Rates are seconds of unpadded LibriSpeech audio per second, with random weights. transformers gets the same
batches, already on the device, with no dropout or augmentation. On a CPU, all sizes are tiny.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import jobs
import numpy as np
import torch
from check import ROOT, ROW_PREFIX

from sonant import Recognizer
from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.batch import IGNORE_INDEX
from sonant.dataset.collation import pad_features
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import batch_by_max_frames
from sonant.evaluation.decoder_tuning import tune_decoder
from sonant.evaluation.settings import TuneSettings
from sonant.features.store import FeatureStore
from sonant.models.pretrained.loading import initialize_encoder
from sonant.models.serialization import load_model, save_encoder, save_model
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.settings import TextSettings
from sonant.training.blocks import BlockExecutor
from sonant.training.trainer import Trainer
from sonant.utils.device import select_device
from sonant.utils.padding import make_non_pad_mask
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import build_pretrainer
from sonant_pipelines.project import layout

DEVICE = select_device(os.environ["SONANT_TEST_DEVICE"])
ON_GPU = DEVICE.type == "cuda"
AN4, LIBRISPEECH = ROOT / "data/an4", ROOT / "data/librispeech"
AN4_OVERRIDES = (
    {"steps": 2000, "gpu_batch_s": 80, "validations": 5} if ON_GPU else {"steps": 10, "validations": 1}
)
MAX_AN4_WER = 10
FLOP_COUNT_STEPS = 5
BATCH_S, TIMED_STEPS, CORPUS_COPIES = (320, 24, 6) if ON_GPU else (10, 2, 1)


def print_row(name: str, value: object) -> None:
    print(f"{ROW_PREFIX}| {name} | {value} |")


def load_split(project: Path, split: str) -> LabeledDataset:
    return LabeledDataset.load(FeatureStore(project / layout.FEATURES), project / layout.LABELS, split)


def measure_rate(run: Callable[[], float]) -> float:
    """`run` returns the seconds of audio that it processed. Its first call is the warm-up."""
    run()
    torch.get_device_module(DEVICE).synchronize()
    started_at, audio_s = time.perf_counter(), run()
    torch.get_device_module(DEVICE).synchronize()
    return audio_s / (time.perf_counter() - started_at)


def measure_training_rates(title: str, trainer: Trainer) -> None:
    """Includes data loading. FLOPs are counted in eager mode, on the first steps."""
    sampler, matmul_flops = trainer.loader.sampler, jobs.measure_matmul_flops(trainer.context)
    sample = list(trainer.loader.iter_steps(0, min(TIMED_STEPS, FLOP_COUNT_STEPS)))
    flops = jobs.count_flops(lambda: list(map(trainer.train_step, sample)))
    flops_per_audio_s = flops / sum(sampler.get_audio_seconds(step_data.indices) for step_data in sample)
    for is_compiled in (False, True) if ON_GPU else (False,):
        trainer.blocks = BlockExecutor(trainer.objective, is_compiled, checkpoints_activations=False)
        steps = trainer.loader.iter_steps(0, trainer.total_steps, prefetch=ON_GPU)

        def run_steps(steps=steps) -> float:
            audio_s = 0.0
            for _, step_data in zip(range(TIMED_STEPS), steps, strict=False):
                trainer.train_step(step_data)
                audio_s += sampler.get_audio_seconds(step_data.indices)
            return audio_s

        rate, mode = measure_rate(run_steps), "compiled" if trainer.blocks.is_compiled else "eager"
        utilization = f"{rate * flops_per_audio_s / matmul_flops:.0%} of {matmul_flops / 1e12:.3g} TFLOP/s"
        mode += " (compilation failed)" * (is_compiled != trainer.blocks.is_compiled)
        print_row(f"{title}, Sonant, {mode}", f"{rate:,.0f} s/s, {utilization}")


def check_an4() -> None:
    params, context = json.loads((AN4 / "params.json").read_text()), make_context()
    device_name = torch.cuda.get_device_name() if ON_GPU else "CPU, with tiny networks"
    print_row(
        "Device",
        f"{device_name}, {context.dtype}, torch {torch.__version__}",
    )
    torch.manual_seed(0)
    config = EncoderSettings(**params["encoder"])
    save_encoder(initialize_encoder(config, FeatureStore(AN4 / layout.FEATURES))[0], Path("encoder"))
    settings, started_at = FinetuneSettings(**params["finetune"] | AN4_OVERRIDES), time.perf_counter()
    paths = {"encoder": Path("encoder"), "features": AN4 / layout.FEATURES, "labels": AN4 / layout.LABELS}
    finetune(context, **paths, output=Path("model"), settings=settings, seed=0)
    print_row(f"AN4: {settings.steps} steps from scratch", f"{time.perf_counter() - started_at:.0f} s")
    model, test = load_model(Path("model")), load_split(AN4, "test")
    model.network.to(DEVICE)
    tuning = TuneSettings(trials=4) if ON_GPU else TuneSettings(method="greedy")
    strategy, _ = tune_decoder(
        model, AN4 / layout.LANGUAGE_MODEL, load_split(AN4, "dev"), tuning, TextSettings()
    )
    texts = [
        transcript.text for transcript in Recognizer(model, strategy).transcribe_features(test.get_features())
    ]
    counts = build_error_table(test.table["text"], texts, ()).sum()
    print_row("AN4: test WER", f"{(wer := to_percent(counts['errors'], counts['words'])):.1f}%")
    if ON_GPU and wer > MAX_AN4_WER:
        sys.exit(f"the WER is above {MAX_AN4_WER}%")


def measure_data2vec() -> None:
    store = FeatureStore(LIBRISPEECH / layout.FEATURES)
    encoder, _ = initialize_encoder(EncoderSettings(size="base" if ON_GPU else "tiny"), store)
    masking = {"mask": "block", "mask_probability": 0.5, "mask_frames": 3, "masks": 8, "skip_masked": True}
    settings = PretrainSettings(
        steps=10_000, batch_s=BATCH_S, optimizer="adamw", learning_rate=1e-4, **masking
    )
    trainer = build_pretrainer(encoder, store, settings, 0, make_context(compile="never"))
    measure_training_rates("data2vec 2.0 at Base size, 8 masks", trainer)


def measure_wav2vec2() -> None:
    import transformers

    import checkpoints

    train, context = load_split(LIBRISPEECH, "train"), make_context(compile="never")
    train = train.select_subset(np.tile(np.arange(len(train) if ON_GPU else 4), CORPUS_COPIES))
    dropouts = "layerdrop hidden_dropout attention_dropout activation_dropout feat_proj_dropout final_dropout"
    options = dict.fromkeys(dropouts.split(), 0.0) | ({} if ON_GPU else checkpoints.TINY_CONFIG)
    config = transformers.Wav2Vec2Config(vocab_size=64, apply_spec_augment=False, **options)
    transformers.Wav2Vec2Model(config).save_pretrained("start")
    encoder, _ = initialize_encoder(EncoderSettings(start="start"), train.store)
    augment = {"speed": 0.1, "time_warp_s": 0, "noise_snr_db": None}
    settings = FinetuneSettings(
        steps=10_000, batch_s=BATCH_S, optimizer="adamw", learning_rate=1e-5, phone_weight=0, augment=augment
    )
    trainer = jobs.build_finetuner(encoder, train, LIBRISPEECH / layout.LABELS, settings, context)
    save_model(trainer.objective.model, Path("model"))
    peer = transformers.Wav2Vec2ForCTC(config).to(DEVICE)
    print_row("Fine-tuning wav2vec2 Base, transformers", f"{measure_peer_training(peer, trainer):,.0f} s/s")
    measure_transcription(peer, train, context.dtype)
    del peer
    measure_training_rates("Fine-tuning wav2vec2 Base", trainer)


def measure_peer_training(model: torch.nn.Module, trainer: Trainer) -> float:
    model.train().freeze_feature_encoder()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
    batches = [data.micro_batches[0].to(DEVICE) for data in trainer.loader.iter_steps(0, TIMED_STEPS)]
    audio_s = sum(int(batch.audio.lengths.sum()) for batch in batches) / FRAMES_PER_S

    def run_steps() -> float:
        for batch in batches:
            tokens = batch.targets.tokens
            labels = tokens.ids.where(make_non_pad_mask(tokens.lengths, tokens.ids.shape[1]), IGNORE_INDEX)
            optimizer.zero_grad()
            with trainer.context.autocast():
                loss = model(batch.audio.features.flatten(1), labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5)
            optimizer.step()
        return audio_s

    return measure_rate(run_steps)


def measure_transcription(peer: torch.nn.Module, dataset: LabeledDataset, dtype: torch.dtype) -> None:
    """Greedy decoding of decoded audio. transformers gets length-sorted batches, and stops at token ids."""
    utterances, frames = dataset.get_features(), dataset.table["frames"].to_numpy()
    recognizer, peer = Recognizer.load("model", DEVICE.type), peer.eval().to(dtype)

    @torch.inference_mode()
    def run_peer() -> Iterable[object]:
        for batch in batch_by_max_frames(np.argsort(frames), frames, BATCH_S * FRAMES_PER_S):
            waveforms = pad_features([utterances[index] for index in batch], DEVICE)[0].flatten(1)
            yield peer(waveforms.to(dtype)).logits.argmax(2).cpu()

    for name, run in {
        "transformers": run_peer,
        "Sonant": lambda: recognizer.transcribe_features(utterances),
    }.items():
        rate = measure_rate(lambda run=run: list(run()) and frames.sum() / FRAMES_PER_S)
        print_row(f"Transcription with wav2vec2 Base, {name}", f"{rate:,.0f} s/s")


def make_context(**compute: object) -> jobs.DistributedContext:
    return replace(jobs.make_context(DEVICE, **compute), log_fn=print)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        {"an4": check_an4, "wav2vec2": measure_wav2vec2, "data2vec": measure_data2vec}[sys.argv[1]]()
