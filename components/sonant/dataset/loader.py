"""Loads each training step's micro-batches for one rank."""

import gc
import math
from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sonant.dataset.batch import Batch, FillerBatch
from sonant.dataset.sampler import StepIndices, StepSampler

GPU_LOADER_PROCESSES = 2


class StepData(NamedTuple):
    step: int
    indices: StepIndices
    """The global batch, before sharding."""
    micro_batches: list[Batch]
    """This rank's shard; empty if there are more ranks than examples."""


@dataclass
class StepLoader(Dataset[StepData]):
    """An example's random crop depends on `seed` and the step, but not on sharding or `accumulate`."""

    sampler: StepSampler
    seed: int
    accumulate: int = 1
    """Micro-batches per dataset and step. A change during iteration applies from the next step."""
    rank: int = 0
    world_size: int = 1
    adds_fillers: bool = False
    """Gives every rank the same number of micro-batches of each dataset."""

    def __getitem__(self, key: tuple[int, StepIndices]) -> StepData:
        step, step_indices = key
        rng, micro_batches = np.random.default_rng([self.seed, step]), []
        for name, indices in step_indices.items():
            seeds = rng.integers(2**32, size=len(indices))
            shard = np.arange(self.rank, len(indices), self.world_size)
            dataset, max_shard_size = self.sampler.datasets[name], math.ceil(len(indices) / self.world_size)
            for positions in np.array_split(shard, self.accumulate)[:max_shard_size]:
                if len(positions):
                    micro_batches.append(dataset.load_batch(indices[positions], seeds[positions]))
                elif self.adds_fillers:
                    micro_batches.append(FillerBatch(dataset.load_batch(indices[:1], seeds[:1])))
        return StepData(step, step_indices, micro_batches)

    def iter_steps(
        self, completed_steps: int, steps: int, prefetch: bool = False
    ) -> Generator[StepData, None, None]:
        """Yield the steps after `completed_steps`. `prefetch` loads them in worker processes, for a GPU."""
        while completed_steps < steps:
            accumulate = self.accumulate
            loader = DataLoader(
                self,
                batch_size=None,
                sampler=islice(
                    enumerate(self.sampler.iter_steps(steps, self.seed), 1), completed_steps, None
                ),
                collate_fn=_prepare_for_pickling if prefetch else _return_unchanged,  # type: ignore[arg-type]
                worker_init_fn=_freeze_inherited_objects,
                num_workers=GPU_LOADER_PROCESSES if prefetch else 0,
                pin_memory=prefetch and torch.cuda.is_available(),
                generator=torch.Generator(),  # leaves the global RNG state unchanged
            )
            for step_data in loader:
                yield step_data
                completed_steps = step_data.step
                if self.accumulate != accumulate:
                    break


def _freeze_inherited_objects(worker_id: int) -> None:
    """Otherwise garbage collection in a forked worker writes to, and so copies, the parent's pages."""
    gc.freeze()


def _prepare_for_pickling(step_data: StepData) -> StepData:
    return step_data._replace(micro_batches=[each.prepare_for_pickling() for each in step_data.micro_batches])


def _return_unchanged(step_data: StepData) -> StepData:
    return step_data
