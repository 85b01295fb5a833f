"""Estimates the duration of an adaptation run from rates measured on this machine."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.training.freezing import BATCH_FRAMES, CachedEncoder, FrozenLayerCache
from sonant.training.trainer import Trainer

# A forward pass takes about this fraction of the time of a gradient computation on the same audio.
FORWARD_FRACTION = 0.3

# Forward passes of the unfrozen layers in the tune and evaluate stages, for the result and the start.
SCORING_PASSES = {"dev": 6, "test": 2}


def log_expected_duration(
    trainer: Trainer, train: LabeledDataset, validation: LabeledDataset, settings: FinetuneSettings
) -> None:
    """Times the first step's gradient computation, which changes no parameter. Every rank must call it."""
    context, (batch_s, learning_rate, steps) = trainer.context, trainer.size
    if context.device.type != "cpu":  # a backward pass that reduces cannot recover from running out of memory
        trainer.try_longest_batch()
    step_data = next(trainer.loader.iter_steps(0, steps))
    # The first call fills the cache for its batch, and initialises the kernels.
    step_s = min(_measure_seconds(lambda: trainer.compute_gradient(step_data).cpu()) for _ in range(2))
    if not context.is_main_process:
        return
    forward_s_per_frame = FORWARD_FRACTION * step_s / (batch_s * FRAMES_PER_S)
    split_frames = train.store.index.groupby("split")["frames"].sum()
    validation_frames = validation.table["frames"].sum()
    seconds = {}
    if isinstance(encoder := trainer.objective.encoder, CachedEncoder):
        later_frames = split_frames.drop("train").sum() - validation_frames
        utterances = train.get_features() + validation.get_features()
        seconds["frozen layers"] = _estimate_frozen_seconds(encoder.cache, utterances, later_frames)
    validation_count = settings.validations + settings.average_best - 1
    seconds["training"] = steps * step_s + validation_count * validation_frames * forward_s_per_frame
    seconds["tuning and evaluation"] = forward_s_per_frame * sum(
        split_frames.get(split, 0) * count for split, count in SCORING_PASSES.items()
    )
    parts = ", ".join(f"{name} {value / 60:.1f}" for name, value in seconds.items())
    context.log_message(
        f"{steps:,} steps of {batch_s:.3g} s, {settings.optimizer} at {learning_rate:.3g}. "
        f"At the measured {step_s:.2g} s a step, the run is expected to take about "
        f"{math.ceil(sum(seconds.values()) / 60)} min ({parts})."
    )


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _estimate_frozen_seconds(
    cache: FrozenLayerCache, utterances: Sequence[np.ndarray], later_frames: int
) -> float:
    """Estimate the time to cache `utterances` and `later_frames` more, by caching one batch per core."""
    if not (missing := cache.select_missing(utterances)):
        return 0
    frames = np.cumsum(list(map(len, missing)))
    count = max(1, int(frames.searchsorted(BATCH_FRAMES * torch.get_num_threads())))
    seconds = _measure_seconds(lambda: cache.fill(missing[:count]))
    return seconds * (frames[-1] + later_frames) / max(1, frames[count - 1])
