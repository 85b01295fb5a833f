"""Calibrates a teacher's word confidences on dev."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from rapidfuzz.distance import Levenshtein

# Confidences are rounded to three decimals, so many are exactly 0 or 1.
_MARGIN = 5e-4

_MIN_SLOPE = 0.01


class ScoredWords(NamedTuple):
    words: list[str]
    confidences: np.ndarray


class ConfidenceCalibrator(NamedTuple):
    """Platt scaling: maps a word's confidence to the probability that it is correct, preserving the order."""

    slope: float
    intercept: float

    @classmethod
    def fit(cls, hypotheses: Sequence[ScoredWords], references: Sequence[list[str]]) -> Self:
        """Logistic regression with an L2 penalty, by a majorisation that converges for any data."""
        logits = _compute_logits(np.concatenate([[], *(line.confidences for line in hypotheses)]))
        is_correct = np.concatenate([[], *map(_mark_correct_words, hypotheses, references)])
        inputs, weights = np.stack([logits, np.ones_like(logits)], 1), np.zeros(2)
        inverse_bound = np.linalg.inv(inputs.T @ inputs / 4 + np.eye(2))
        for _ in range(200):
            weights += inverse_bound @ (
                inputs.T @ (is_correct - _compute_sigmoid(inputs @ weights)) - weights
            )
        return cls(max(float(weights[0]), _MIN_SLOPE), float(weights[1]))

    def __call__(self, confidences: np.ndarray) -> np.ndarray:
        return _compute_sigmoid(self.slope * _compute_logits(confidences) + self.intercept)


def _mark_correct_words(hypothesis: ScoredWords, reference: list[str]) -> np.ndarray:
    is_correct = np.zeros(len(hypothesis.words))
    for block in Levenshtein.opcodes(hypothesis.words, reference).as_matching_blocks():
        is_correct[block.a : block.a + block.size] = 1
    return is_correct


def _compute_logits(confidences: np.ndarray) -> np.ndarray:
    clipped = confidences.clip(_MARGIN, 1 - _MARGIN)
    return np.log(clipped / (1 - clipped))


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
