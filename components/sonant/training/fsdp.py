"""FSDP2: parameters, gradients and optimizer state divided among the ranks.

A copy of the objective is sharded and trained. The original stays a plain module in host memory, and receives
the copy's weights when something reads them, so validation, averaging and saving never see a shard.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard

from sonant.dataset.batch import Batch
from sonant.models.encoder import LayerStack
from sonant.training.data_parallel import GradientAccumulator, LossModule
from sonant.training.distributed import COLLECTIVE_TIMEOUT, DistributedContext
from sonant.training.objective import Objective
from sonant.training.shards import gather_tensor


class ShardedGradientAccumulator(GradientAccumulator):
    """Every rank must run the same layers, in the same order, on the same number of micro-batches."""

    def __init__(self, objective: Objective, context: DistributedContext) -> None:
        self.original, self.device = objective.cpu(), context.device
        # Parameters share their data with the original until they are sharded.
        memo: dict[int, Any] = {id(context): context}
        memo |= {id(p): nn.Parameter(p.data.contiguous(), p.requires_grad) for p in objective.parameters()}
        self.module = LossModule(copy.deepcopy(objective, memo), context)
        assert distributed.group.WORLD
        mesh = distributed.DeviceMesh.from_group(distributed.group.WORLD, context.device.type)
        # Other modules use their weights outside `forward`, so they are gathered together, for a whole pass.
        for stack in self.module.modules():
            for layer in stack.layers if isinstance(stack, LayerStack) else []:
                fully_shard(layer, mesh=mesh)
        fully_shard(self.module, mesh=mesh, ignored_params={self.module.anchor})
        # Reducing a flag with NCCL would synchronise the device.
        self._host_group = distributed.new_group(timeout=COLLECTIVE_TIMEOUT, backend="gloo")

    def accumulate_gradients(
        self, micro_batches: Sequence[Batch], loss_scale: Tensor, reduce: bool = True
    ) -> Tensor:
        """Reduces after every micro-batch, since a rank has no memory for unreduced gradients."""
        sums = torch.zeros(len(self.module.metric_names), 2, device=self.device)
        for batch in micro_batches:
            total, batch_sums = self.module(batch)
            (total * loss_scale).backward()
            sums += batch_sums
        return sums

    def synchronize_flag(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32)
        distributed.all_reduce(flags, group=self._host_group)
        return bool(flags)

    def update_original(self) -> None:
        targets = self.original.to(self.device).state_dict()
        for name, tensor in self.module.objective.state_dict().items():
            targets[name].copy_(gather_tensor(tensor))

    @contextmanager
    def expose_parameters(self, is_needed: bool) -> Iterator[None]:
        if is_needed := self.synchronize_flag(is_needed):
            self.update_original()
        yield
        if is_needed:
            self.original.cpu()
