"""Pretraining step time: Sonant against FunASR's `Data2VecEncoder` and transformers' `Data2VecAudioModel`.

    python benchmarks/pretrain.py LIBRISPEECH

A step covers the teacher and student forward passes (one mask), the backward pass, the optimizer and the EMA
update. Only Sonant's step includes dropout and batch loading.

Against FunASR, both take filterbanks at a 40 ms output frame shift; Sonant's layers also have a convolution.
Against transformers, Sonant runs the same architecture and parameters on waveforms.
"""

import contextlib
import copy
import logging
from pathlib import Path

import steps
import torch
import torch.nn.functional as F
import typer
from jobs import make_context
from timing import Timer, compare_timings, make_call_timer

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.collation import pad_features
from sonant.models.settings import EncoderSettings
from sonant.objectives.masking import sample_span_mask
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant_pipelines.project.recipes import Recipe

CPU = torch.device("cpu")
VERSIONS = {
    "data2vec 1": {"mask_frames": 10},
    "data2vec 2.0": {"mask": "block", "mask_probability": 0.5, "skip_masked": True},
}
TARGET_LAYERS = 8


def make_sonant_timers(
    config: EncoderSettings, crops: int, variants: list[tuple[str, str]]
) -> dict[str, Timer]:
    """`variants` are (precision, optimizer) pairs."""
    timers = {}
    for version, options in VERSIONS.items():
        for precision, optimizer in variants:
            context = make_context(CPU, precision)
            settings = PretrainSettings(optimizer=optimizer, **options)
            name = f"Sonant, {version}, {str(context.dtype).removeprefix('torch.')}, {optimizer}"
            timers[name] = make_call_timer(steps.make_pretrain_step(config, settings, crops, context))
    return timers


def load_batch(crops: int) -> torch.Tensor:
    utterances = steps.load_train_subset(crops).get_features()
    return pad_features([features[: steps.CROP_S * FRAMES_PER_S] for features in utterances], CPU)[0]


def make_funasr_timer(config: EncoderSettings, batch: torch.Tensor) -> Timer:
    """Passes no lengths, so FunASR builds no padding mask. It does not support bfloat16 on a CPU."""
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(None):  # hides warnings about unrelated optional packages
        from funasr.models.data2vec.data2vec_encoder import Data2VecEncoder

    encoder = Data2VecEncoder(
        input_size=batch.shape[2],
        extractor_mode="layer_norm",
        encoder_layers=config.layers,
        encoder_embed_dim=config.width,
        encoder_ffn_embed_dim=config.expansion * config.width,
        encoder_attention_heads=config.heads,
        dropout=0,
        attention_dropout=0,
        conv_pos=95,
        pos_conv_depth=5,
        average_top_k_layers=min(TARGET_LAYERS, config.layers),
        instance_norm_target_layer=True,
    ).train()
    encoder.set_num_updates(0)
    optimizer = torch.optim.AdamW(encoder.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        result = encoder(batch, None, mask=True, features_only=False)
        (result["losses"]["regression"] / result["sample_size"]).backward()
        optimizer.step()
        encoder.set_num_updates(encoder.num_updates + 1)

    return make_call_timer(step)


def save_data2vec_audio(config: EncoderSettings, directory: str) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    hub_config = transformers.Data2VecAudioConfig(
        num_hidden_layers=config.layers,
        hidden_size=config.width,
        intermediate_size=config.expansion * config.width,
        num_attention_heads=config.heads,
        **dict.fromkeys(("layerdrop", "hidden_dropout", "attention_dropout", "activation_dropout"), 0.0),
    )
    transformers.Data2VecAudioModel(hub_config).save_pretrained(directory)


def make_transformers_timer(
    directory: str, waveforms: torch.Tensor, context: DistributedContext, attention: str
) -> Timer:
    """transformers has no data2vec loss. As in Sonant, teacher and student reuse one frozen CNN pass."""
    from transformers import Data2VecAudioModel

    model = Data2VecAudioModel.from_pretrained(directory, attn_implementation=attention).train()
    model.freeze_feature_encoder()
    teacher, targets = copy.deepcopy(model.encoder).requires_grad_(False).eval(), []
    for layer in teacher.layers[-TARGET_LAYERS:]:
        layer.feed_forward.register_forward_hook(lambda module, inputs, output: targets.append(output))
    head = torch.nn.Linear(model.config.hidden_size, model.config.hidden_size)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        targets.clear()
        with context.autocast():
            x, _ = model.feature_projection(model.feature_extractor(waveforms).mT)
            masked = sample_span_mask(torch.ones(x.shape[:2], dtype=torch.bool), 0.65, 10)
            hidden = model.encoder(torch.where(masked[..., None], model.masked_spec_embed.to(x.dtype), x))[0]
            with torch.no_grad():
                teacher(x)
                target = sum(F.instance_norm(output.float().mT).mT for output in targets) / len(targets)
            loss = F.mse_loss(head(hidden[masked]).float(), target[masked])
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(model.encoder.parameters()), 1e-3)

    return make_call_timer(step)


def main(
    librispeech: Path,
    layers: int = 6,
    width: int = 256,
    crops: int = 8,
    rounds: int = 5,
    only: list[str] = ("funasr", "transformers"),
) -> None:
    config = EncoderSettings(layers=layers, width=width, heads=width // 64, expansion=4)
    workload = crops * steps.CROP_S, "RTFx"
    title = f"{layers} layers of {width}, {workload[0]} s per step, {torch.get_num_threads()} thread(s)"
    if "funasr" in only:
        with steps.prepare_project(librispeech, Recipe.small):
            variants = [("auto", "muon"), ("auto", "adamw"), ("float32", "adamw")]
            candidates = make_sonant_timers(config, crops, variants)
            baselines = {"FunASR, float32, adamw": make_funasr_timer(config, load_batch(crops))}
            compare_timings(f"Filterbanks: {title}", candidates, baselines, rounds, workload)
    if "transformers" in only:
        with steps.prepare_project(librispeech, Recipe.adapt):
            save_data2vec_audio(config, "start")
            candidates = make_sonant_timers(EncoderSettings(start="start"), crops, [("auto", "adamw")])
            waveforms, context = load_batch(crops).flatten(1), make_context(CPU)
            baselines = {
                f"transformers, {attention} attention": make_transformers_timer(
                    "start", waveforms, context, attention
                )
                for attention in ("sdpa", "eager")
            }
            compare_timings(f"Waveforms: {title}", candidates, baselines, rounds, workload)


if __name__ == "__main__":
    typer.run(main)
