"""Gradient accumulation over micro-batches and ranks, with DDP."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sonant.dataset.batch import Batch, FillerBatch
from sonant.training.blocks import find_blocks
from sonant.training.distributed import DistributedContext
from sonant.training.objective import Objective, TrainingError


class LossModule(nn.Module):
    """What DDP or FSDP wraps. Its output always requires a gradient, so every rank joins the reduction."""

    def __init__(self, objective: Objective, context: DistributedContext) -> None:
        super().__init__()
        self.context, self.metric_names = context, ("loss", *objective.metric_names)
        self.anchor = nn.Parameter(torch.zeros((), device=context.device))
        if not context.is_sharded:
            # DDP reduces buckets in reverse registration order, so one late gradient near the end (a mask
            # embedding, say) would delay all buckets. Parameters outside the blocks are registered first.
            in_blocks = {parameter for block in find_blocks(objective) for parameter in block.parameters()}
            self.registration_order = nn.ParameterList(
                sorted(objective.parameters(), key=in_blocks.__contains__)
            )
        self.objective = objective

    def forward(self, batch: Batch | None) -> tuple[Tensor, Tensor]:
        """Returns the summed loss, and each metric's sum and count as [metrics, 2]."""
        sums = torch.zeros(len(self.metric_names), 2, device=self.context.device)
        if batch is None:
            return 0 * self.anchor, sums
        if isinstance(batch, FillerBatch):
            return 0 * self.forward(batch.batch)[0], sums
        with self.context.autocast():
            loss = self.objective(batch.to(self.context.device))
        loss.add_term("loss", loss.total, loss.normalizer)
        for name, pair in loss.statistics.items():
            for cell, value in zip(sums[self.metric_names.index(name)], pair, strict=True):
                cell.add_(value)
        return loss.total + 0 * self.anchor, sums


class GradientAccumulator:
    """Construct it while all trainable parameters require gradients. A collective if `world_size` > 1."""

    def __init__(self, objective: Objective, context: DistributedContext) -> None:
        self.module, self.ddp = LossModule(objective.to(context.device), context), None
        if context.world_size > 1:
            # Task schedules, LayerDrop, `freeze_steps` and empty shards all leave parameters unused.
            self.ddp = DistributedDataParallel(
                self.module,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def accumulate_gradients(
        self, micro_batches: Sequence[Batch], loss_scale: Tensor, reduce: bool = True
    ) -> Tensor:
        """Add the scaled gradients to `grad`, and average over ranks during the last backward pass.

        Returns this rank's metric sums and counts. Parameters that no rank used get no gradient.
        """
        batches: Sequence[Batch | None] = micro_batches or [None]
        sums = []
        for position, batch in enumerate(batches, 1):
            is_reducing = bool(self.ddp) and reduce and position == len(batches)
            with self.ddp.no_sync() if self.ddp and not is_reducing else nullcontext():
                total, batch_sums = (self.ddp or self.module)(batch)
                try:
                    (total * loss_scale).backward()
                except torch.OutOfMemoryError as error:
                    if is_reducing:  # some buckets are already reduced, so one rank cannot retry
                        raise TrainingError(
                            "out of memory while reducing gradients. Raise accumulate."
                        ) from error
                    raise
            sums.append(batch_sums)
        return torch.stack(sums).sum(0)

    def synchronize_flag(self, flag: bool) -> bool:
        """Whether this rank must join an action that reads the parameters: if sharded, any rank's `flag`."""
        return flag

    def update_original(self) -> None:
        """If a sharded copy is trained, copy its weights to the objective, and move that to the device."""

    def expose_parameters(self, is_needed: bool) -> AbstractContextManager[None]:
        """Within the context, the objective has the current weights if `is_needed`. Every rank must enter."""
        return nullcontext()
