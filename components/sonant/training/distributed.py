"""The execution context of a training process: device, rank, collectives and reporting."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

from sonant.training.settings import ComputeSettings
from sonant.utils.console import log_message
from sonant.utils.device import has_fast_bfloat16

# One rank may decode for hours while the others wait. Ray detects dead workers.
COLLECTIVE_TIMEOUT = timedelta(days=7)

ProgressCallback = Callable[[int, int, dict[str, float]], None]
"""Receives the step, the total step count, and the step's metrics (empty on most steps)."""


@dataclass(frozen=True)
class DistributedContext:
    compute: ComputeSettings
    device: torch.device
    checkpoint_path: Path
    report_progress: ProgressCallback
    rank: int = 0
    world_size: int = 1
    """Above 1, the default process group must be initialised."""
    log_fn: Callable[[str], None] = log_message

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files and reports progress."""
        return self.rank == 0

    @property
    def is_sharded(self) -> bool:
        """Whether training uses FSDP. A worker that runs in process has no process group."""
        return self.compute.fsdp and distributed.is_initialized()

    @property
    def scratch_directory(self) -> Path:
        """For files with the same lifetime as the checkpoint."""
        return self.checkpoint_path.with_suffix(".files")

    @property
    def dtype(self) -> torch.dtype:
        if self.compute.precision != "auto":
            return getattr(torch, self.compute.precision)
        if has_fast_bfloat16(self.device):
            return torch.bfloat16
        return torch.float16 if self.device.type == "cuda" else torch.float32

    def log_message(self, message: str) -> None:
        if self.is_main_process:
            self.log_fn(message)

    def autocast(self) -> torch.autocast:
        dtype = None if self.dtype == torch.float32 else self.dtype
        # The cache would keep a copy of every layer's gathered weights until the end of the forward pass.
        return torch.autocast(self.device.type, dtype, enabled=bool(dtype), cache_enabled=not self.is_sharded)

    def barrier(self) -> None:
        self.all_reduce_sum(torch.zeros(1, device=self.device)).item()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place. A collective: every rank must call it."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values
