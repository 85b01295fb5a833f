"""Chooses the batch size, learning rate and step count from the corpus and the hardware."""

import math
from typing import NamedTuple

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.sampler import StepSampler
from sonant.training.distributed import DistributedContext
from sonant.training.settings import LoopSettings

# With fewer, each batch spans so wide a range of lengths that much of it is padding.
MIN_BATCHES_PER_EPOCH = 20


class TrainingSize(NamedTuple):
    batch_s: float
    learning_rate: float
    steps: int


def get_batch_scale(sampler: StepSampler, settings: LoopSettings, context: DistributedContext) -> float:
    """The factor by which `gpu_batch_s` enlarges `batch_s` on this hardware."""
    if context.device.type == "cpu" or not settings.gpu_batch_s:
        return 1
    max_batch_s = sampler.dataset.frame_counts.sum() / FRAMES_PER_S / MIN_BATCHES_PER_EPOCH
    return max(1, float(min(settings.gpu_batch_s * context.world_size, max_batch_s)) / settings.batch_s)


def get_training_size(
    sampler: StepSampler, settings: LoopSettings, auto_steps_scale: int, batch_scale: float
) -> TrainingSize:
    """The learning rate follows the square-root scaling rule. Automatic steps shrink by the same factor."""
    hours = sampler.dataset.frame_counts.sum() / FRAMES_PER_S / 3600
    auto_steps = math.ceil(auto_steps_scale * math.sqrt(hours / batch_scale))
    return TrainingSize(
        settings.batch_s * batch_scale,
        settings.learning_rate * math.sqrt(batch_scale),
        auto_steps if settings.steps == "auto" else settings.steps,
    )
