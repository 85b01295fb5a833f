"""A linear classifier over the pronunciations of a heteronym."""

from typing import NamedTuple

import numpy as np

from sonant.g2p.heteronyms.features import WINDOW

# The two nearest tokens on each side are position-specific; the others (code 0) are a bag of words.
_POSITION_CODES = np.array([0] * (WINDOW - 2) + [1, 2, 3, 4] + [0] * (WINDOW - 2))


class LinearHead(NamedTuple):
    """Dense weights on standardised features, and sparse weights on cues (context tokens).

    The field names are the array keys of the saved `.npz` files.
    """

    mean: np.ndarray  # [dim]
    deviation: np.ndarray  # [dim]
    weights: np.ndarray  # [pronunciations, dim]
    bias: np.ndarray  # [pronunciations]
    cue_keys: np.ndarray  # [cues], ascending; see `pack_cue_keys`.
    cue_weights: np.ndarray  # [cues]

    @classmethod
    def create_zeros(cls, features: np.ndarray, class_count: int) -> "LinearHead":
        weights = np.zeros((class_count, features.shape[1]), np.float32)
        # A sentinel above every real key keeps the result of `searchsorted` in range.
        keys, cue_weights = np.array([np.iinfo(np.int64).max]), np.zeros(1, np.float32)
        return cls(
            features.mean(0),
            features.std(0) + 1e-3,
            weights,
            np.zeros(class_count, np.float32),
            keys,
            cue_weights,
        )

    def resize(self, class_count: int) -> "LinearHead":
        """Returns a copy with zero weights for the added classes."""
        extra = class_count - len(self.bias)
        return self._replace(
            weights=np.pad(self.weights, ((0, extra), (0, 0))), bias=np.pad(self.bias, (0, extra))
        )

    def standardize(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) / self.deviation

    def compute_scores(
        self, candidates: np.ndarray, features: np.ndarray, tokens: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns [occurrences, candidates]."""
        weights = self.weights[candidates]
        scores = (weights @ self.standardize(features)[:, :, None])[:, :, 0] + self.bias[candidates]
        if tokens is not None:
            keys = pack_cue_keys(candidates, tokens)
            indices = np.searchsorted(self.cue_keys, keys)
            scores += np.where(self.cue_keys[indices] == keys, self.cue_weights[indices], 0).sum(2)
        return scores


def pack_cue_keys(candidates: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Packs (pronunciation id, token id, position code) into int64: [occurrences, candidates, tokens]."""
    return (candidates[:, :, None] << 32) + (tokens[:, None, :] << 3) + _POSITION_CODES
