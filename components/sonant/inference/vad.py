"""Energy-based voice activity detection (VAD): skips silence and splits long recordings at pauses.

Models normalise their input level, so they would hallucinate words in low-level noise.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sonant.audio.constants import SAMPLE_RATE
from sonant.features.fbank import iter_fbank_blocks
from sonant.features.settings import FeatureSpec
from sonant.inference.chunking import LOOKAHEAD_FRAMES, MAX_CHUNK_FRAMES, ChunkBoundary, find_fixed_boundary

# Levels are measured per band in 40 ms steps, in dB relative to full-scale white noise.
BAND_COUNT = 4

STEP_FRAMES = 4

FLOOR_DB = -85  # slightly above 16-bit quantization noise

ACTIVE_LEVEL_DB = -30  # louder steps are always active, even if stationary

MIN_SNR_DB = 8  # stationary noise stays within this margin of the noise floor

LOW_LEVEL_DB, LOW_LEVEL_MIN_SNR_DB = -50, 16  # quiet steps need a larger margin to reject room noise

PAUSE_DROP_DB = 15  # a pause is at least this far below the surrounding speech


MIN_SILENCE_STEPS = LOOKAHEAD_FRAMES // STEP_FRAMES

PADDING_STEPS = 12  # silence retained next to speech

MIN_PAUSE_STEPS = 6  # longer than a stop closure inside a word

MIN_CHUNK_STEPS = 150


_WAVEFORM_FBANK_SPEC = FeatureSpec(bins=24)


def find_vad_boundary(
    features: np.ndarray, overlap: int, spec: FeatureSpec, max_frames: int = MAX_CHUNK_FRAMES
) -> ChunkBoundary:
    """A `BoundaryFinder` that skips silences of 2 s or more, and overlaps only if it finds no pause."""
    levels = _compute_levels(features, spec)
    above_noise = _detect_above_noise(levels)
    is_active = above_noise | _detect_loud(levels)
    is_active[: overlap // STEP_FRAMES] = True
    is_last, max_steps = len(features) <= max_frames, max_frames // STEP_FRAMES
    if not is_active.any():
        return ChunkBoundary(0, len(features) if is_last else max_frames)
    for start, end in find_runs(~is_active):
        if end - start >= MIN_SILENCE_STEPS and start + PADDING_STEPS <= max_steps:
            frame = (start + PADDING_STEPS if start else end - PADDING_STEPS) * STEP_FRAMES
            return ChunkBoundary(frame if start else 0, frame)
    if not is_last:
        peak_levels = levels.max(1)
        is_pause = ~above_noise & (peak_levels < np.percentile(peak_levels, 95) - PAUSE_DROP_DB)
        start, end = max(
            find_runs(is_pause[MIN_CHUNK_STEPS:max_steps]),
            key=lambda run: run[1] - run[0],
            default=(0, 0),
        )
        if end - start >= MIN_PAUSE_STEPS:
            frame = (MIN_CHUNK_STEPS + (start + end) // 2) * STEP_FRAMES
            return ChunkBoundary(frame, frame)
    return find_fixed_boundary(features, max_frames=max_frames)


def detect_activity(features: np.ndarray, spec: FeatureSpec) -> np.ndarray:
    """Flag the steps of `STEP_FRAMES` frames that may hold speech."""
    levels = _compute_levels(features, spec)
    return _detect_above_noise(levels) | _detect_loud(levels)


def _detect_loud(levels: np.ndarray) -> np.ndarray:
    return np.asarray((levels > ACTIVE_LEVEL_DB).any(1))


def _compute_levels(features: np.ndarray, spec: FeatureSpec) -> np.ndarray:
    """Return [steps, bands] levels in dB."""
    if spec.kind == "waveform":
        features, spec = _compute_fbank(features.ravel(), _WAVEFORM_FBANK_SPEC), _WAVEFORM_FBANK_SPEC
    relative = _compute_band_powers(features) / _compute_reference_powers(spec)
    return 10 * np.log10(np.maximum(relative, 10 ** (FLOOR_DB / 10)))


def _detect_above_noise(levels: np.ndarray) -> np.ndarray:
    """Flag the steps at which a band exceeds its noise floor, ignoring isolated clicks.

    The noise floor tracks any level sustained for `MIN_SILENCE_STEPS`, so a noise onset is not flagged.
    """
    if not len(levels):
        return np.zeros(0, bool)
    window = min(MIN_SILENCE_STEPS, len(levels))
    minima = sliding_window_view(levels, window, 0).min(2)
    noise_floor = sliding_window_view(np.pad(minima, ((window - 1,), (0,)), "edge"), window, 0).max(2)
    above = (levels > noise_floor + np.where(levels < LOW_LEVEL_DB, LOW_LEVEL_MIN_SNR_DB, MIN_SNR_DB)).any(1)
    return above & (np.convolve(above, np.ones(3))[1:-1] > 1)


def find_runs(flags: np.ndarray) -> list[list[int]]:
    """Return the start and end index of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _compute_band_powers(fbank: np.ndarray) -> np.ndarray:
    steps, bins = len(fbank) // STEP_FRAMES, fbank.shape[1]
    powers = np.exp(fbank[: steps * STEP_FRAMES], dtype=np.float32)
    by_step = powers.reshape(steps, STEP_FRAMES, bins).sum(1)
    return np.add.reduceat(by_step, np.arange(BAND_COUNT) * bins // BAND_COUNT, 1)


@functools.cache
def _compute_reference_powers(spec: FeatureSpec) -> np.ndarray:
    return _compute_band_powers(_compute_fbank(np.random.default_rng(0).normal(size=SAMPLE_RATE), spec)).mean(
        0
    )


def _compute_fbank(samples: np.ndarray, spec: FeatureSpec) -> np.ndarray:
    return np.concatenate(
        [np.empty((0, spec.bins), np.float16), *iter_fbank_blocks([samples.astype("f")], spec)]
    )
