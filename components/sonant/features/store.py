"""Random access to the features of a corpus, in memory-mapped shards with a subdirectory per split."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.utils.splits import SPLITS

FORMAT_VERSION = 1

INDEX_FILE = "index.parquet"

METADATA_FILE = "features.json"


def get_shard_path(directory: Path, shard: int) -> Path:
    """A shard is raw float16 [frames, bins]."""
    return directory / f"shard-{shard:05}.f16"


class FeatureStore:
    """`store[i]` is the read-only float16 [frames, bins] matrix of row `i` of the table `index`.

    `index` has the columns `id`, `source`, `split`, `frames`, `shard` and `first_frame`. `mean` and `std`
    are per-bin CMVN statistics of the training split. Train comes first and test last, so that the rows of a
    split do not depend on the later splits.
    """

    def __init__(self, directory: str | Path) -> None:
        import pandas as pd  # slow to import, and featurize does not need it

        self._directory = Path(directory)
        # Up to release 0.4, one directory held all splits.
        is_flat = (self._directory / METADATA_FILE).exists()
        parts = [self._directory] if is_flat else [self._directory / split for split in SPLITS]
        metadata = list(map(_read_metadata, parts))
        self.spec = FeatureSpec(**metadata[0]["spec"])
        self.mean = np.array(metadata[0]["mean"], np.float32)
        self.std = np.array(metadata[0]["std"], np.float32)
        self._shards: list[np.ndarray] = []
        indexes = []
        for part, part_metadata in zip(parts, metadata, strict=True):
            index = pd.read_parquet(part / INDEX_FILE)
            indexes.append(index.assign(shard=index["shard"] + len(self._shards)))
            for shard, frames in enumerate(part_metadata["shard_frames"]):
                self._shards.append(self._map_shard(get_shard_path(part, shard), frames))
        self.index = pd.concat(indexes, ignore_index=True)
        self._locations = self.index[["shard", "first_frame", "frames"]].to_numpy()

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> np.ndarray:
        shard, first, frames = self._locations[index]
        return self._shards[shard][first : first + frames]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Pickle only the path, so that each process maps the shards instead of receiving a copy."""
        return FeatureStore, (self._directory.absolute(),)

    def _map_shard(self, path: Path, frames: int) -> np.ndarray:
        if not path.is_file() or path.stat().st_size != frames * self.spec.bins * 2:
            raise SonantError(
                f"{path} is missing or truncated; rebuild it with `dvc repro --force featurize`"
            )
        return np.asarray(np.memmap(path, np.float16, "r", shape=(frames, self.spec.bins)))


def _read_metadata(directory: Path) -> dict[str, Any]:
    if not (directory / METADATA_FILE).is_file():
        raise SonantError(f"{directory} contains no features; run the featurize stage first")
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    if metadata["format_version"] != FORMAT_VERSION:
        raise SonantError(f"{directory} was written by another version of Sonant; rerun the featurize stage")
    return metadata
