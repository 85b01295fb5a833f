"""Top-k CTC emissions, whose size does not depend on the vocabulary: 34 bytes per frame."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import njit

from sonant.alignment.targets import BLANK

TOP_K = 6

COST_SCALE = 16
"""A stored cost is the negative log probability multiplied by this, and at most 255."""

_MAX_COST = 255

_MIN_LOG_RATIO = -8.0  # tokens this far below a frame's best are ignored

_FRAME_DTYPE = np.dtype([("index", "i4"), ("labels", "i4", TOP_K), ("costs", "u1", TOP_K)])


class SparseEmissions(NamedTuple):
    frame_indices: np.ndarray
    """[frames]: the position in the recording. Frames that VAD skipped are absent."""
    labels: np.ndarray
    """[frames, TOP_K], most probable first."""
    costs: np.ndarray
    frame_shift_s: float

    @property
    def is_speech(self) -> np.ndarray:
        return np.asarray(self.labels[:, 0] != BLANK)

    def get_times_s(self, frames: np.ndarray) -> np.ndarray:
        return np.asarray(self.frame_indices[frames] * self.frame_shift_s)

    def get_probabilities(self, frames: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the probability of one label at each of `frames`; about 0 outside the top k."""
        costs = np.where(self.labels[frames] == labels[:, None], self.costs[frames], _MAX_COST).min(1)
        return np.asarray(np.exp(costs / -COST_SCALE))


def compress_emissions(
    chunks: Iterable[tuple[int, np.ndarray]], token_labels: np.ndarray, frame_shift_s: float
) -> SparseEmissions:
    """Each chunk is its first frame's index and its [frames, tokens] log probabilities."""
    buffer = bytearray()  # grows in place, unlike concatenation
    for start, log_probs in chunks:
        frames = np.empty(len(log_probs), _FRAME_DTYPE)
        frames["index"] = start + np.arange(len(frames))
        frames["labels"], frames["costs"] = _select_top_labels(np.ascontiguousarray(log_probs), token_labels)
        buffer += frames.tobytes()
    frames = np.frombuffer(buffer, _FRAME_DTYPE)
    return SparseEmissions(frames["index"], frames["labels"], frames["costs"], frame_shift_s)


@njit(cache=True, nogil=True)
def _select_top_labels(log_probs: np.ndarray, token_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A label's probability is the sum over its tokens. Unused slots are blank with the maximum cost."""
    labels = np.full((len(log_probs), TOP_K), BLANK, np.int32)
    costs = np.full((len(log_probs), TOP_K), _MAX_COST, np.uint8)
    totals, candidates = np.zeros(len(token_labels) + 2), np.empty(len(token_labels), np.int32)
    for frame in range(len(log_probs)):
        best, count = -np.inf, 0
        for token in range(len(token_labels)):
            best = max(best, log_probs[frame, token])
        for token in range(len(token_labels)):
            if log_probs[frame, token] > best + _MIN_LOG_RATIO:
                candidates[count] = token_labels[token]
                totals[candidates[count]] += np.exp(log_probs[frame, token])
                count += 1
        for rank in range(min(count, TOP_K)):
            label = candidates[0]
            for index in range(1, count):
                if totals[candidates[index]] > totals[label]:
                    label = candidates[index]
            if totals[label] > 0:
                labels[frame, rank] = label
                costs[frame, rank] = min(max(round(-COST_SCALE * np.log(totals[label])), 0), _MAX_COST)
                totals[label] = 0
        for index in range(count):
            totals[candidates[index]] = 0
    return labels, costs
