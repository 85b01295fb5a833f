from itertools import islice

import numpy as np
import pytest

from sonant.dataset.sampler import iterate_training_batches

CORPORA = np.repeat(["large", "small"], [450, 100])
FRAMES = np.random.default_rng(0).integers(50, 150, 550) * np.where(CORPORA == "large", 2, 1)


def sample_indices(count, seed=0, **sampling):
    return np.concatenate(list(islice(iterate_training_batches(FRAMES, 10, seed, **sampling), count)))


@pytest.mark.parametrize(("alpha", "fraction"), [(1, 0.1), (0.5, 0.25), (0, 0.5)])
def test_corpus_weight_is_its_fraction_to_the_power_alpha(alpha, fraction):
    indices = sample_indices(1000, corpora=CORPORA, alpha=alpha)
    assert np.average(CORPORA[indices] == "small", weights=FRAMES[indices]) == pytest.approx(
        fraction, abs=0.02
    )
    counts = np.bincount(indices)
    assert np.ptp(counts[CORPORA == "small"]) <= 8 and (counts > 0).mean() > 0.98


def test_sampling_is_deterministic_in_the_seed():
    first, repeated, other = (sample_indices(300, seed, corpora=CORPORA, alpha=0.5) for seed in (0, 0, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first[:50], other[:50])


def test_corpora_have_no_effect_when_alpha_is_one():
    assert np.array_equal(sample_indices(300), sample_indices(300, corpora=CORPORA))
