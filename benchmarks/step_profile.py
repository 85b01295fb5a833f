"""What a training step would ask of a GPU, counted on a CPU.

    python benchmarks/step_profile.py LIBRISPEECH --json

Each job runs `Trainer.fit` on the meta device, on real batches, with a tiny random network of the job's
architecture; only `operators` depends on its depth.
Validation, collapse checks and checkpoints, which are not part of a step, do not run.

host_syncs          per step: reads, blocking uploads, and operators whose CUDA kernels synchronise
graph_breaks        inside the blocks, under `torch.compile`
operators           per step, in eager mode
padding_fraction    of the audio frames, over one epoch
batch_shapes        distinct shapes of the padded audio, over one epoch
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import jobs
import numpy as np
import steps
import torch
import transformers
import typer
from host_syncs import META, count_syncs, treat_meta_as_accelerator

from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.sampler import StepSampler
from sonant.features.store import FeatureStore
from sonant.models.pretrained.loading import initialize_encoder, load_hub_model
from sonant.models.settings import EncoderSettings
from sonant.models.whisper.config import WINDOW_FRAMES
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.objectives.seq2seq import Seq2SeqDataset, Seq2SeqObjective
from sonant.training.blocks import BlockExecutor
from sonant.training.callbacks import Callback
from sonant.training.distributed import DistributedContext
from sonant.training.lora import train_low_rank
from sonant.training.trainer import MAX_CONSECUTIVE_FAILURES, Trainer
from sonant.workflows.pretrain import build_pretrainer
from sonant_pipelines.project import layout

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import checkpoints
import whisper_checkpoints

# The interval at which the trainer reads metrics.
PROFILED_STEPS = MAX_CONSECUTIVE_FAILURES

PRETRAIN_JOBS = {
    "data2vec-1": {"mask_frames": 10},
    "data2vec-2": {"mask": "block", "mask_probability": 0.5, "masks": 8, "skip_masked": True},
    "k-means": {"regression_weight": 0, "clusters": {"weight": 1}, "augment": {}},
}
JOINT_TASKS = "speech_to_text speech_to_phonemes transcript_from_phonemes cross_attention distillation"
FINETUNE_JOBS = {
    "ctc": {"consistency_weight": 0.2},
    "multitask": {
        "heads": {"text_layers": 2, "decoder": {"layers": 1}},
        "phases": [
            {"tasks": {name: {} for name in [*JOINT_TASKS.split(), "masked_speech", "speech_to_codes"]}}
        ],
    },
}
FAMILY_JOBS: dict[str, Callable[[Path], object]] = {
    **{name: partial(checkpoints.write_checkpoint, family=name) for name in ("wav2vec2", "hubert", "wavlm")},
    "data2vec-audio": partial(checkpoints.write_checkpoint, family="data2vec"),
    "w2v-bert": checkpoints.write_w2v_bert,
    "parakeet": checkpoints.write_parakeet,
    "whisper-ctc": checkpoints.write_whisper_encoder,
    "whisper": whisper_checkpoints.write_whisper,
}


class StopProfiling(Exception):
    pass


class ProfiledSteps(Callback):
    """Counts from the first step, which excludes the trial of the longest batch."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack

    def on_train_begin(self, step: int) -> None:
        self.counter = self.stack.enter_context(count_syncs())

    def on_step_end(self, step: int, steps: int, metrics: dict[str, float]) -> dict[str, float]:
        if step == PROFILED_STEPS:
            raise StopProfiling
        return {}


def profile_steps(trainer: Trainer) -> dict[str, float]:
    with contextlib.suppress(StopProfiling), contextlib.ExitStack() as stack:
        trainer.callbacks = [profiled := ProfiledSteps(stack)]
        trainer.fit()
    return {
        "host_syncs": profiled.counter.syncs.total() / PROFILED_STEPS,
        "graph_breaks": count_graph_breaks(trainer),
        "operators": profiled.counter.operator_count // PROFILED_STEPS,
    }


def count_graph_breaks(trainer: Trainer) -> int:
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    batch = next(trainer.loader.iter_steps(0, trainer.total_steps)).micro_batches[0]
    executor = BlockExecutor(trainer.objective, is_compiled=True, checkpoints_activations=False)
    with executor.override_forward(), torch.compiler.set_stance(force_backend="eager"):
        trainer.objective(batch.to(META))
    if not counters["stats"]["unique_graphs"]:
        raise RuntimeError("no block was compiled")
    return counters["graph_break"].total()


def profile_padding(trainer: Trainer) -> dict[str, float]:
    sampler, shapes = trainer.loader.sampler, set()
    example_count = frame_count = padded_count = 0
    for step_data in trainer.loader.iter_steps(0, trainer.total_steps):
        for batch in step_data.micro_batches:
            audio = getattr(batch, "audio", batch)
            shapes.add(shape := audio.features.shape[:2])
            frame_count, padded_count = frame_count + int(audio.lengths.sum()), padded_count + shape.numel()
        example_count += len(next(iter(step_data.indices.values())))
        if example_count >= len(sampler.dataset.frame_counts):
            break
    return {"padding_fraction": round(1 - frame_count / padded_count, 4), "batch_shapes": len(shapes)}


def build_whisper_trainer(
    start: Path,
    train: LabeledDataset,
    settings: FinetuneSettings,
    context: DistributedContext,
    stack: contextlib.ExitStack,
) -> Trainer:
    """The encoder-decoder with LoRA adapters, as `adapt` trains it."""
    model = load_hub_model(start)
    network, tokens = model.network.requires_grad_(False), model.tokens
    for layers in network.encoder.blocks.layers, network.decoder.layers:
        stack.enter_context(train_low_rank(layers.requires_grad_(True), rank=4))
    train = train.select_subset(np.flatnonzero(train.table["frames"] <= WINDOW_FRAMES))
    prefix = tokens.make_prefix("en")
    max_count = network.config.max_target_positions - len(prefix)
    labels = [tokens.encode(text)[:max_count] for text in train.table["text"]]
    dataset = Seq2SeqDataset(train, [prefix] * len(train), labels, tokens.end_id, settings.augment)
    objective = Seq2SeqObjective(model, settings.augment)
    return Trainer(objective, StepSampler(dataset, settings.batch_s), settings, 0, context)


def build_trainer(job: str, batch_s: float, stack: contextlib.ExitStack) -> Trainer:
    store, context = (
        FeatureStore(layout.FEATURES),
        jobs.make_context(META, "float32", compile="never", checkpoint_every_s=1e9),
    )
    common, config = {"steps": steps.TOTAL_STEPS, "batch_s": batch_s}, EncoderSettings(layers=3)
    if job in FAMILY_JOBS:
        FAMILY_JOBS[job](start := Path(tempfile.mkdtemp(dir=".")))
        config = EncoderSettings(start=str(start), head="ctc" if job == "whisper-ctc" else "pretrained")
    encoder, _ = initialize_encoder(config, store)
    if job in PRETRAIN_JOBS:
        return build_pretrainer(encoder, store, PretrainSettings(**common, **PRETRAIN_JOBS[job]), 0, context)
    settings = FinetuneSettings(**common, **FINETUNE_JOBS.get(job, {"optimizer": "adamw", "phone_weight": 0}))
    train = LabeledDataset.load(store, layout.LABELS, "train")
    if job == "whisper":
        return build_whisper_trainer(start, train, settings, context, stack)
    return jobs.build_finetuner(encoder, train, layout.LABELS, settings, context)


def profile_jobs(librispeech: Path, names: list[str], batch_s: float) -> Iterator[dict[str, object]]:
    for kind in "fbank", "waveform":
        if selected := [name for name in names if (name in FAMILY_JOBS) == (kind == "waveform")]:
            with steps.prepare_corpus(
                [{"path": librispeech.absolute(), "split": "train"}], featurize={"kind": kind}
            ):
                for job in selected:
                    with treat_meta_as_accelerator(), contextlib.ExitStack() as stack:
                        trainer = build_trainer(job, batch_s, stack)
                        yield {"job": job} | profile_steps(trainer) | profile_padding(trainer)


def main(
    librispeech: Path,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    only: list[str] = (*PRETRAIN_JOBS, *FINETUNE_JOBS, *FAMILY_JOBS),
    batch_s: float = 64,
) -> None:
    if unknown := set(only) - {*PRETRAIN_JOBS, *FINETUNE_JOBS, *FAMILY_JOBS}:
        raise typer.BadParameter(f"unknown job: {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for row in profile_jobs(librispeech, only, batch_s):
        line = json.dumps(row) if as_json else "  ".join(f"{name} {value}" for name, value in row.items())
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
