"""Detection of representation collapse in pretraining."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sonant.dataset.batch import AudioBatch
from sonant.dataset.random_crop import RandomCropDataset
from sonant.training.callbacks import Callback, is_interval_step
from sonant.training.distributed import DistributedContext
from sonant.training.objective import TrainingError

COLLAPSE_THRESHOLDS = {"target_std": 0.1, "content_share": 0.05, "prediction_std": 0.01}
PAIR_FRAMES = 256
PAIR_COUNT = 4
NUM_CONTENT_CHECKS = 20


class CollapseCheck(Callback):
    """Aborts pretraining on collapse, and prevents checkpoints of a collapsed encoder."""

    def __init__(
        self,
        compute_representations: Callable[[AudioBatch], tuple[list[Tensor], Tensor]],
        audio: RandomCropDataset,
        warmup_fraction: float,
        context: DistributedContext,
    ) -> None:
        """`compute_representations` returns the outputs to check, and their non-padding mask."""
        self.compute_representations, self.warmup_fraction = compute_representations, warmup_fraction
        self.batch = AudioBatch.collate(make_reversed_pairs(audio.get_longest_features(PAIR_COUNT)))
        self.context = context

    def reads_parameters(self, step: int, steps: int) -> bool:
        return is_interval_step(step, steps, NUM_CONTENT_CHECKS)

    def on_step_end(self, step: int, steps: int, metrics: dict[str, float]) -> dict[str, float]:
        content = self._compute_content_metrics() if self.reads_parameters(step, steps) else {}
        checked = metrics | content
        if step <= self.warmup_fraction * steps:  # when it may legitimately be low
            checked.pop("prediction_std", None)
        if reason := detect_collapse(checked):
            raise TrainingError(
                f"pretraining collapsed: {reason}. Lower pretrain.learning_rate or raise "
                "pretrain.teacher_decay."
            )
        return content

    def should_checkpoint(self) -> bool:
        return not detect_collapse(self._compute_content_metrics())

    @torch.no_grad()
    def _compute_content_metrics(self) -> dict[str, float]:
        """Uses the same utterances at every step and on every rank."""
        with self.context.autocast():
            outputs, valid = self.compute_representations(self.batch.to(self.context.device))
        return {"content_share": min(compute_content_fraction(output, valid) for output in outputs)}


def compute_mean_std(frames: Tensor, weights: Tensor) -> Tensor:
    """The weighted standard deviation over `frames` [..., channels], averaged over channels."""
    with torch.autocast(frames.device.type, enabled=False):
        frames, weights = frames.detach().flatten(0, -2), (weights / weights.sum().clamp(min=1)).flatten()
        return (weights @ (frames - weights @ frames).square_() + 1e-6).sqrt().mean()


def make_reversed_pairs(utterances: list[np.ndarray]) -> list[np.ndarray]:
    """The centre crops, followed by their time reversals: the same positions with different content."""
    crops = [features[max(0, len(features) - PAIR_FRAMES) // 2 :][:PAIR_FRAMES] for features in utterances]
    return crops + [features[::-1] for features in crops]


def compute_content_fraction(outputs: Tensor, valid: Tensor) -> float:
    """The fraction of output variance due to content, not position, on a `make_reversed_pairs` batch."""
    forwards, backwards = outputs.float()[valid].chunk(2)
    variance = (forwards.var(0, correction=0) + backwards.var(0, correction=0)).mean()
    return float((forwards - backwards).square().mean() / (variance + 1e-6))


def detect_collapse(metrics: dict[str, float]) -> str | None:
    failed = [
        name for name, threshold in COLLAPSE_THRESHOLDS.items() if metrics.get(name, threshold) < threshold
    ]
    return (
        f"{failed[0]} is {metrics[failed[0]]:.4f}, below {COLLAPSE_THRESHOLDS[failed[0]]}" if failed else None
    )
