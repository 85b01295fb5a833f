"""A split's stored features, joined with their labels."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from sonant.audio.constants import FRAMES_PER_S
from sonant.features.store import FeatureStore


@dataclass(frozen=True)
class LabeledDataset:
    store: FeatureStore
    table: pd.DataFrame
    """The label columns, plus each utterance's store index (`row`) and frame count (`frames`)."""

    @classmethod
    def load(cls, store: FeatureStore, labels: Path, split: str) -> Self:
        table = pd.read_parquet(
            labels / "labels.parquet", filters=[("paired", "==", True), ("split", "==", split)]
        )
        entries = store.index[["id", "frames"]].assign(row=np.arange(len(store.index)))
        return cls(store, table.merge(entries, on="id"))

    def __len__(self) -> int:
        return len(self.table)

    def select_subset(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.store, self.table.iloc[indices])

    def repeat_utterances(self, ids: Collection[str], count: int) -> Self:
        """Return the dataset with `count` copies of each utterance in `ids`, and one of each other."""
        return self.select_subset(
            np.repeat(np.arange(len(self)), np.where(self.table["id"].isin(ids), count, 1))
        )

    def sample_duration(self, duration_s: float) -> Self:
        """Return utterances in a fixed random order, up to the one that reaches `duration_s` in total."""
        order = np.random.default_rng(0).permutation(len(self))
        last_index = self.table["frames"].iloc[order].cumsum().searchsorted(duration_s * FRAMES_PER_S)
        return self.select_subset(order[: last_index + 1])

    def get_features(self) -> list[np.ndarray]:
        """Each utterance's [frames, bins], as a view of its shard."""
        return [self.store[index] for index in self.table["row"]]

    def get_audio_ids(self) -> np.ndarray:
        """Return one id per utterance, equal for those with the same audio (such as translations)."""
        entries = self.store.index.iloc[self.table["row"]]
        return entries.groupby(["shard", "first_frame", "frames"], sort=False).ngroup().to_numpy()
