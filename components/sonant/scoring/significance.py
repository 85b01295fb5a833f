"""Paired bootstrap significance test between two systems."""

import numpy as np
from numpy.typing import ArrayLike

BOOTSTRAP_RESAMPLES = 10_000


def compute_improvement_probability(errors: ArrayLike, other_errors: ArrayLike) -> float:
    """Fraction of utterance resamples in which `errors` sums to less than `other_errors`."""
    gains, sizes = np.unique(np.subtract(other_errors, errors), return_counts=True)
    # Utterances with equal gains are exchangeable, so a resample is a multinomial draw over groups.
    draws = np.random.default_rng(0).multinomial(sizes.sum(), sizes / sizes.sum(), BOOTSTRAP_RESAMPLES)
    return float(np.mean(draws @ gains > 0))
