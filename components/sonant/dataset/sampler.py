"""Length-bucketed batch sampling, with temperature sampling across corpora."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from sonant.audio.constants import FRAMES_PER_S

if TYPE_CHECKING:  # ONNX inference uses this module without torch
    from sonant.dataset.batch import Batch

# Relative noise on the sort key: varies batch composition between epochs, at the cost of some padding.
LENGTH_JITTER = 0.04


StepIndices = dict[str, np.ndarray]
"""One step's example indices, by dataset name."""


class BatchDataset(ABC):
    frame_counts: np.ndarray
    """The length of each example, in 10 ms frames."""
    corpus_names: np.ndarray
    """The source corpus of each example."""
    is_audio = True
    """Whether `frame_counts` counts towards throughput."""

    @abstractmethod
    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> "Batch":
        """Read and collate on the host. `seeds`, one per example, must be the only source of randomness."""


class StepSampler:
    """Samples each step's global batch. Subclasses add datasets, and choose among them in `iter_steps`."""

    def __init__(self, dataset: BatchDataset, batch_s: float, alpha: float = 1, name: str = "train") -> None:
        self.dataset, self.alpha = dataset, alpha
        self.datasets, self.batch_seconds = {name: dataset}, {name: batch_s}
        self.batch_scale = 1.0

    def add_dataset(self, name: str, dataset: BatchDataset, batch_s: float) -> None:
        self.datasets[name], self.batch_seconds[name] = dataset, batch_s

    def iter_steps(self, steps: int, seed: int) -> Iterator[StepIndices]:
        """Must be deterministic in the arguments, for exact resume."""
        streams = {name: self.iter_batches(name, seed) for name in self.datasets}
        for _ in range(steps):
            yield {name: next(stream) for name, stream in streams.items()}

    def iter_batches(self, name: str, seed: int) -> Iterator[np.ndarray]:
        dataset, batch_s = self.datasets[name], self.batch_seconds[name] * self.batch_scale
        return iterate_training_batches(dataset.frame_counts, batch_s, seed, dataset.corpus_names, self.alpha)

    def get_longest_batches(self) -> StepIndices:
        """Each dataset's batch of its longest examples, which needs the most memory."""
        batches = {}
        for name, dataset in self.datasets.items():
            max_frames = self.batch_seconds[name] * self.batch_scale * FRAMES_PER_S
            order = np.argsort(-dataset.frame_counts, stable=True)
            batches[name] = batch_by_max_frames(order, dataset.frame_counts, max_frames)[0]
        return batches

    def get_audio_seconds(self, step_indices: StepIndices) -> float:
        """Excludes padding and text."""
        pairs = ((self.datasets[name], indices) for name, indices in step_indices.items())
        return (
            sum(int(data.frame_counts[indices].sum()) for data, indices in pairs if data.is_audio)
            / FRAMES_PER_S
        )


def iterate_training_batches(
    frames: np.ndarray, batch_s: float, seed: int, corpora: np.ndarray | None = None, alpha: float = 1.0
) -> Iterator[np.ndarray]:
    """Yield batches of utterance indices indefinitely. Deterministic in the arguments, for exact resume.

    `corpora` names each utterance's corpus. One with a fraction p of the frames has weight p ** alpha.
    """
    quotas = None if corpora is None or alpha == 1 else _compute_quotas(frames, corpora, alpha)
    for epoch in count():
        rng = np.random.default_rng([seed, epoch])
        indices = np.arange(len(frames)) if quotas is None else _sample_epoch(quotas, rng)
        jittered = frames[indices] * rng.uniform(1 - LENGTH_JITTER, 1 + LENGTH_JITTER, len(indices))
        batches = batch_by_max_frames(indices[np.argsort(jittered)], frames, batch_s * FRAMES_PER_S)
        for index in rng.permutation(len(batches)):
            yield batches[index]


def _compute_quotas(frames: np.ndarray, corpora: np.ndarray, alpha: float) -> list[tuple[np.ndarray, int]]:
    """Return each corpus's utterance indices, and how many to sample per epoch."""
    _, corpus_ids = np.unique(corpora, return_inverse=True)
    fractions = np.bincount(corpus_ids, frames) / frames.sum()
    ratios = fractions ** (alpha - 1) / (fractions**alpha).sum()
    members = [np.flatnonzero(corpus_ids == i) for i in range(len(fractions))]
    return [(ids, math.ceil(ratio * len(ids) - 1e-9)) for ids, ratio in zip(members, ratios, strict=True)]


def _sample_epoch(quotas: list[tuple[np.ndarray, int]], rng: np.random.Generator) -> np.ndarray:
    """An utterance repeats only after its whole corpus has been sampled."""
    return np.concatenate([np.resize(rng.permutation(indices), quota) for indices, quota in quotas])


def batch_by_max_frames(order: np.ndarray, frames: np.ndarray, max_frames: float) -> list[np.ndarray]:
    """Split `order` into batches of at most `max_frames`, padded. A longer utterance gets its own batch."""
    starts, max_length = [0], 0
    for position, length in enumerate(frames[order].tolist()):
        max_length = max(max_length, length)
        if position > starts[-1] and max_length * (position - starts[-1] + 1) > max_frames:
            starts.append(position)
            max_length = length
    return np.split(order, starts[1:]) if len(order) else []
