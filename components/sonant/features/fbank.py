"""Kaldi's log mel filterbanks, with the defaults of `torchaudio.compliance.kaldi.fbank`."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sonant.audio.constants import HOP_LENGTH, SAMPLE_RATE
from sonant.features.settings import FeatureSpec

WINDOW_LENGTH = 400
N_FFT = 512
PREEMPHASIS = 0.97
LOW_FREQ_HZ = 20
ENERGY_FLOOR = float(np.finfo(np.float32).eps)
POVEY_WINDOW = np.pad(np.hanning(WINDOW_LENGTH) ** 0.85, (0, N_FFT - WINDOW_LENGTH)).astype(np.float32)

_BAND_COUNT = 5

# Small enough for the CPU cache. Chunk boundaries are fixed, so the output is bit-identical for any
# partition of the input into blocks.
_CHUNK_FRAMES = 256


class _MelBand(NamedTuple):
    """Adjacent mel filters, restricted to the FFT bins where they are non-zero."""

    frequencies: slice
    bins: slice
    weights: np.ndarray


def count_fbank_frames(sample_count: int) -> int:
    return max(0, 1 + (sample_count - WINDOW_LENGTH) // HOP_LENGTH)


def iter_fbank_blocks(blocks: Iterable[np.ndarray], spec: FeatureSpec) -> Iterator[np.ndarray]:
    """Convert float32 mono blocks at 16 kHz to float16 [frames, bins] blocks."""
    bands = _get_mel_bands(spec.bins, spec.scale)
    chunk_samples = WINDOW_LENGTH + (_CHUNK_FRAMES - 1) * HOP_LENGTH
    pending = np.empty(0, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block]) if len(pending) else block
        while len(pending) >= chunk_samples:
            yield _compute_log_mel(pending[:chunk_samples], bands)
            pending = pending[_CHUNK_FRAMES * HOP_LENGTH :]
    if len(pending) >= WINDOW_LENGTH:
        yield _compute_log_mel(pending, bands)


def _compute_log_mel(samples: np.ndarray, bands: list[_MelBand]) -> np.ndarray:
    # With the default `norm`, NumPy computes the FFT in float64.
    parts = np.fft.rfft(_compute_windowed_frames(samples), norm="forward").view(np.float32)
    parts *= parts
    power = parts[:, ::2] + parts[:, 1::2]
    energies = np.empty((len(power), bands[-1].bins.stop), np.float32)
    for band in bands:
        np.matmul(power[:, band.frequencies], band.weights, out=energies[:, band.bins])
    return np.log(np.maximum(energies, ENERGY_FLOOR, out=energies), out=energies).astype(np.float16)


def _compute_windowed_frames(samples: np.ndarray) -> np.ndarray:
    """Equivalent to Kaldi's per-frame DC removal followed by pre-emphasis.

    Both are linear, so the signal is pre-emphasised once and the residual mean subtracted afterwards.
    Only a frame's first sample differs, and the window is zero there.
    """
    emphasised = np.zeros(len(samples) + N_FFT - WINDOW_LENGTH, np.float32)
    np.multiply(samples[:-1], -PREEMPHASIS, out=emphasised[1 : len(samples)])
    emphasised[: len(samples)] += samples
    frames = as_strided(emphasised, (count_fbank_frames(len(samples)), N_FFT), (HOP_LENGTH * 4, 4))
    windowed = frames - (1 - PREEMPHASIS) * _compute_frame_means(samples)[:, None]
    windowed *= POVEY_WINDOW
    return windowed


def _compute_frame_means(samples: np.ndarray) -> np.ndarray:
    """Use partial sums, so that samples in overlapping frames are summed only once."""
    step = math.gcd(WINDOW_LENGTH, HOP_LENGTH)
    sums = samples[: len(samples) // step * step].reshape(-1, step) @ np.ones(step, np.float32)
    kernel = np.full(WINDOW_LENGTH // step, 1 / WINDOW_LENGTH, np.float32)
    return np.convolve(sums, kernel, "valid")[:: HOP_LENGTH // step]


@functools.cache
def get_mel_filters(bins: int) -> np.ndarray:
    """Triangular filters evenly spaced on the mel scale, [frequencies, bins]."""
    edges, width = np.linspace(_hz_to_mel(LOW_FREQ_HZ), _hz_to_mel(SAMPLE_RATE / 2), bins + 2, retstep=True)
    mels = _hz_to_mel(np.fft.rfftfreq(N_FFT, 1 / SAMPLE_RATE))
    return np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / width)


@functools.cache
def _get_mel_bands(bins: int, scale: float) -> list[_MelBand]:
    """The weights include the sample `scale` and undo the FFT's forward normalisation."""
    filters = get_mel_filters(bins) * (scale * N_FFT) ** 2
    bands = []
    for group in np.array_split(np.arange(bins), min(bins, _BAND_COUNT)):
        covered = np.flatnonzero(filters[:, group].any(axis=1))
        rows, columns = slice(covered[0], covered[-1] + 1), slice(group[0], group[-1] + 1)
        bands.append(_MelBand(rows, columns, filters[rows, columns].astype(np.float32)))
    return bands


def _hz_to_mel(hertz: float | np.ndarray) -> np.ndarray:
    return 1127 * np.log1p(hertz / 700)
