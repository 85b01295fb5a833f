"""Random crops of bounded length from all training audio, transcribed or not."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.batch import AudioBatch
from sonant.dataset.sampler import BatchDataset
from sonant.errors import SonantError
from sonant.features.store import FeatureStore

# Shorter utterances have too few frames for normalisation and masked prediction.
MIN_ENCODER_FRAMES = 4


class RandomCropDataset(BatchDataset):
    def __init__(
        self,
        store: FeatureStore,
        get_output_lengths: Callable[[Tensor], Tensor],
        crop_s: float,
        collate_fn: Callable[[list[np.ndarray], np.ndarray], AudioBatch] | None = None,
    ) -> None:
        """`get_output_lengths` is the encoder's method of that name. `collate_fn` takes crops and seeds."""
        # Translations of one recording have separate index entries for the same audio.
        index = store.index.drop_duplicates(["shard", "first_frame", "frames"])
        lengths = get_output_lengths(torch.tensor(index["frames"].to_numpy())).numpy()
        index = index[(index["split"] == "train") & (lengths >= MIN_ENCODER_FRAMES)]
        if index.empty:
            raise SonantError("no training audio is long enough to mask. Set pretrain.steps to 0.")
        self.store, self.store_indices = store, index.index.to_numpy()
        self.corpus_names, self.collate_fn = index["source"].to_numpy(), collate_fn
        self.frame_counts = index["frames"].to_numpy().clip(max=round(crop_s * FRAMES_PER_S))

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray) -> AudioBatch:
        ranges = map(self.get_crop_range, indices, seeds)
        crops = [features[crop] for features, crop in zip(self.get_features(indices), ranges, strict=True)]
        return self.collate_fn(crops, seeds) if self.collate_fn else AudioBatch.collate(crops)

    def get_longest_features(self, count: int) -> list[np.ndarray]:
        return self.get_features(np.argsort(-self.frame_counts, stable=True)[:count])

    def get_features(self, indices: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
        """Return whole utterances."""
        return [self.store[index] for index in self.store_indices[indices]]

    def get_crop_range(self, index: int, seed: int) -> slice:
        frames = int(self.frame_counts[index])
        start = int(seed) % (len(self.store[self.store_indices[index]]) - frames + 1)
        return slice(start, start + frames)

    def disable_cropping(self) -> Self:
        """Return a copy that loads whole utterances."""
        dataset = copy.copy(self)
        dataset.frame_counts = self.store.index["frames"].to_numpy()[self.store_indices]
        return dataset
