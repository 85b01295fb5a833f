"""Audio fingerprints for duplicate detection: one landmark at the peak of each 0.12 s window.

A hash of the samples at a peak locates identical samples in another recording, at any offset. A peak that
exceeds those of both adjacent windows is an anchor: it is a landmark under every window alignment.
Peak times, heights and sign patterns match a whole copy that was transcoded or resampled.
"""

import numpy as np

LANDMARK_DTYPE = np.dtype(
    [("hash", "<u8"), ("sample", "<i8"), ("height", "<f4"), ("shape", "<u4"), ("anchor", "?")]
)

PEAK_WINDOW_S = 0.12  # an integer number of samples at every common sample rate

_HASH_OFFSETS = np.arange(16)

_SIGN_OFFSETS_S = np.arange(1, 33) / 1000  # `shape` packs the signs of the samples at these offsets

_HASH_WEIGHTS = np.cumprod(np.full(len(_HASH_OFFSETS), 0x9E3779B97F4A7C15, np.uint64))


def get_peak_window_samples(rate: int) -> int:
    return round(PEAK_WINDOW_S * rate)


def find_landmarks(samples: np.ndarray, first_sample: int, rate: int) -> np.ndarray:
    """Landmarks of a mono float32 block that starts at `first_sample` of its recording."""
    window = get_peak_window_samples(rate)
    first = -first_sample % window
    offsets = np.round(_SIGN_OFFSETS_S * rate).astype(int)
    starts = np.arange(first, len(samples) - window - offsets[-1], window)
    peaks = starts + samples[first : first + len(starts) * window].reshape(-1, window).argmax(axis=1)
    landmarks = np.zeros(len(peaks), LANDMARK_DTYPE)
    landmarks["hash"] = samples.view(np.uint32)[peaks[:, None] + _HASH_OFFSETS] @ _HASH_WEIGHTS
    landmarks["shape"] = np.packbits(samples[peaks[:, None] + offsets] > 0).view("<u4")
    landmarks["sample"] = first_sample + peaks
    landmarks["height"] = heights = samples[peaks]
    landmarks["anchor"][1:-1] = heights[1:-1] > np.maximum(heights[:-2], heights[2:])
    return landmarks
