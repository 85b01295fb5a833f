"""The interface between the training loop and a loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sonant.errors import SonantError
from sonant.models.encoder import Encoder

Count = int | Tensor
"""A count that depends on device values stays a tensor, since reading it would synchronise."""


@dataclass
class Loss:
    """Summed losses, so that sharding and gradient accumulation leave the batch gradient unchanged."""

    normalizer: Count
    total: Tensor = field(default_factory=lambda: torch.zeros(()))
    statistics: dict[str, tuple[Tensor, Count]] = field(default_factory=dict)
    """Each metric's sum and count."""

    def add_term(self, name: str, summed: Tensor, count: Count, weight: float = 0) -> None:
        self.statistics[name] = summed.detach(), count
        if weight:
            self.total = self.total + weight * summed

    def merge(self, other: "Loss") -> None:
        self.normalizer = self.normalizer + other.normalizer
        self.total = self.total + other.total
        self.statistics |= other.statistics


class TrainingError(SonantError):
    """Aborts training. `Trainer` adds the step and the last good checkpoint to the message."""


class Objective(nn.Module, ABC):
    """Maps a `Batch` to its summed loss. Checkpoints store its `state_dict`."""

    metric_names: tuple[str, ...]
    """The metrics that `forward` may report, besides the total loss."""
    auto_steps_scale: ClassVar[int]
    """The value of `steps: auto` for one hour of audio."""
    encoder: Encoder

    def on_step_begin(self, step: int, steps: int) -> None:
        """Called before each step's first micro-batch, and again if the step is retried."""

    @abstractmethod
    def forward(self, batch: Any) -> Loss:
        """`batch` is on the device. Avoid `item`, `tolist` and boolean indexing, which synchronise a GPU."""

    def on_optimizer_step(self, progress: float) -> None:
        """Called after each step's update, with the completed fraction of the steps."""
