"""Fine-tuning step time of wav2vec2-base-960h: Sonant against transformers' `Wav2Vec2ForCTC`.

    python benchmarks/finetune.py LIBRISPEECH

Both train the same layers on the same batch, in the same precision, with fused AdamW. Only Sonant's step
includes the `adapt` recipe's dropout, SpecAugment and batch loading. In float32, Sonant runs its frozen
layers in int8, including the feature encoder.
"""

from pathlib import Path

import steps
import torch
import transformers
import typer
from jobs import make_context
from librispeech import MODEL
from timing import Timer, compare_timings, make_call_timer
from torch import nn

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.collation import pad_features
from sonant.dataset.labeled import LabeledDataset
from sonant.training.distributed import DistributedContext
from sonant.training.freezing import CachedEncoder
from sonant.utils.device import select_device
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.recipes import Recipe

# The epochs that `adapt` trains on 1 h of speech on a CPU.
EPOCHS = 3
DROPOUT_KEYS = "layerdrop hidden_dropout attention_dropout activation_dropout feat_proj_dropout final_dropout"


def make_transformers_timer(
    dataset: LabeledDataset, frozen: int, context: DistributedContext, attention: str
) -> Timer:
    overrides = dict.fromkeys(DROPOUT_KEYS.split(), 0.0) | {"apply_spec_augment": False}
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL, attn_implementation=attention, **overrides)
    model.to(context.device).train().freeze_feature_encoder()
    if frozen:
        model.wav2vec2.requires_grad_(False).encoder.layers[frozen:].requires_grad_(True)
    for layer in model.modules():  # avoids casting frozen parameters at each step
        if isinstance(layer, nn.Linear | nn.Conv1d) and not layer.weight.requires_grad:
            layer.to(context.dtype)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-6, fused=True)

    waveforms = pad_features(dataset.get_features(), context.device)[0].flatten(1)
    waveforms = nn.functional.layer_norm(waveforms, waveforms.shape[1:])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(dataset.table["text"].str.upper().tolist(), padding=True, return_tensors="pt")
    labels = ids.input_ids.masked_fill(ids.attention_mask == 0, -100).to(context.device)

    def step() -> None:
        optimizer.zero_grad()
        with context.autocast():
            loss = model(waveforms, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 5)
        optimizer.step()

    return steps.make_device_timer(step, context.device)


def compare_finetuning(
    params: Params, dataset: LabeledDataset, frozen: int, context: DistributedContext, rounds: int
) -> None:
    with steps.prepare_finetune_step(params, dataset, context, frozen_layers=frozen) as (step, trainer):
        candidates = {"Sonant": steps.make_device_timer(step, context.device)}
        if isinstance(encoder := trainer.objective.encoder, CachedEncoder):
            step_timer = candidates.pop("Sonant")
            fill_timer = make_call_timer(encoder.cache.compute_outputs, dataset.get_features())
            candidates[f"Sonant, over {EPOCHS} epochs"] = lambda: fill_timer() / EPOCHS + step_timer()
            candidates["Sonant, with a warm frozen-layer cache"] = step_timer
        baselines = {
            f"transformers, {attention} attention": make_transformers_timer(
                dataset, frozen, context, attention
            )
            for attention in ("sdpa", "eager")
        }
        audio_s = dataset.table["frames"].sum() / FRAMES_PER_S
        title = f"Top {12 - frozen} layers trained on {audio_s:.0f} s, {steps.describe_device(context)}"
        compare_timings(title, candidates, baselines, rounds, (audio_s, "RTFx"))


def main(
    librispeech: Path, device: str = "cpu", clips: int = 2, rounds: int = 5, frozen: list[int] = (8, 0)
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with steps.prepare_project(librispeech, Recipe.adapt) as params:
        for layers in frozen:
            context = make_context(select_device(device))
            compare_finetuning(params, steps.load_train_subset(clips), layers, context, rounds)


if __name__ == "__main__":
    typer.run(main)
