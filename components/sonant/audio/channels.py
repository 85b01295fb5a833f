"""Channel selection, and downmixing that corrects inverted polarity."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np

from sonant.errors import SonantError

# Polarity is estimated on a fixed grid of windows, so the downmix is independent of the block size.
_POLARITY_WINDOW_SAMPLES = 1 << 15

# Of 2 cov(a, b) / (var(a) + var(b)). Below its negative, a + b loses over 60% of the pair's energy.
_MIN_SIMILARITY = 0.6


def iter_mono_blocks(blocks: Iterable[np.ndarray], channel: int = -1) -> Iterator[np.ndarray]:
    """Select the zero-based `channel` of [samples, channels] blocks, or downmix them if it is -1."""
    remainder = signs = None
    for block, next_block in pairwise(chain(blocks, [None])):
        assert block is not None
        channel_count = block.shape[1]
        if channel >= channel_count:
            raise SonantError(
                f"no such channel: channel {channel} was requested, "
                f"but the audio has {channel_count} channel(s), numbered from 0"
            )
        if channel >= 0 or channel_count == 1:
            yield np.ascontiguousarray(block[:, max(channel, 0)])
            continue
        signs = np.ones(channel_count, np.float32) if signs is None else signs
        samples = block if remainder is None or not len(remainder) else np.concatenate([remainder, block])
        end = len(samples) - (0 if next_block is None else len(samples) % _POLARITY_WINDOW_SAMPLES)
        remainder = samples[end:]
        if end:
            windows = np.split(samples[:end], range(_POLARITY_WINDOW_SAMPLES, end, _POLARITY_WINDOW_SAMPLES))
            yield np.concatenate([_downmix_window(window, signs) for window in windows])


def to_mono(samples: np.ndarray, channel: int = -1) -> np.ndarray:
    """`iter_mono_blocks` for a whole [samples, channels] array."""
    return np.concatenate([np.empty(0, np.float32), *iter_mono_blocks([samples], channel)])


def _downmix_window(window: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Update `signs` in place and average the channels. A sign persists until a window contradicts it."""
    channels = np.ascontiguousarray(window.T)
    centered = channels - channels.mean(axis=1, keepdims=True)
    covariance = (centered @ centered.T).astype(np.float64)
    variance = covariance.diagonal()
    similarity = 2 * covariance / (variance + variance[:, None] + np.finfo(np.float64).tiny)
    for index in range(1, len(signs)):
        reference = np.abs(similarity[index, :index]).argmax()
        if abs(similarity[index, reference]) > _MIN_SIMILARITY:
            signs[index] = signs[reference] * np.sign(similarity[index, reference])
    return sum(channels[1:] * signs[1:, None], channels[0]) / np.float32(len(signs))
