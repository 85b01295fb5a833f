"""Detects copies of whole recordings after a change of gain, sample format, sample rate or codec.

A transcoded copy preserves the duration, the amplitude envelope, and the times and sign patterns of many
peaks. Two takes of one sentence can match in the first two, but not in the peaks.
"""

import itertools
from collections import defaultdict

import numpy as np

from sonant.audio.fingerprints import LANDMARK_DTYPE, get_peak_window_samples
from sonant.corpus.segments import Segment
from sonant.features.analysis import AudioMetadata

_DURATION_TOLERANCE_S = 0.002

_PEAK_TIME_TOLERANCE_S = 0.00015

_MAX_HAMMING_DISTANCE = 6  # between 32-bit sign patterns

_MIN_MATCHING_PEAKS = 3

_MIN_MATCHING_FRACTION = 0.4  # of the louder half of the peaks

_MAX_AMPLITUDE_CHANGE = 0.2  # of any peak, relative to the highest, after gain normalisation

_MIN_RELATIVE_STD = 0.2  # std / mean of the peak amplitudes; a steady tone has no envelope to compare

_KEY_PEAK_COUNT = 8

_KEY_FREQUENCY_CUTOFF = 8  # a key shared by this many recordings is not discriminative


class NearDuplicateIndex:
    def __init__(self, segments: list[Segment]) -> None:
        self._buckets = defaultdict(list)
        for segment in segments:
            for key in _compute_keys(segment):
                self._buckets[key].append(segment)

    def find_original(self, segment: Segment) -> Segment | None:
        buckets = (self._buckets.get(key, ()) for key in _compute_keys(segment))
        candidates = {
            id(other): other for bucket in buckets if len(bucket) < _KEY_FREQUENCY_CUTOFF for other in bucket
        }
        matches = (
            other for other in candidates.values() if _is_near_duplicate(segment.metadata, other.metadata)
        )
        return next(matches, None)


def _compute_keys(segment: Segment) -> list[int]:
    """Hashes of (duration, times of two consecutive high peaks). A copy probably shares at least one."""
    if (
        segment.metadata.duration_s - segment.duration_s > _DURATION_TOLERANCE_S
        or not segment.metadata.landmarks
    ):
        return []
    peaks = np.frombuffer(segment.metadata.landmarks, LANDMARK_DTYPE)
    loudest = np.sort(peaks["sample"][np.argsort(-peaks["height"], kind="stable")[:_KEY_PEAK_COUNT]])
    times_ms = (loudest * 1000 // segment.metadata.sample_rate).tolist()
    # Durations are often round numbers, so the bucket boundaries are offset.
    duration_bucket = int(segment.duration_s * 10 + 0.37)
    return [hash((duration_bucket, *pair)) for pair in itertools.pairwise(times_ms)]


def _is_near_duplicate(first: AudioMetadata, second: AudioMetadata) -> bool:
    if abs(first.duration_s - second.duration_s) > _DURATION_TOLERANCE_S:
        return False
    peaks_a, peaks_b = _align_landmarks(first, second)
    amplitudes = peaks_a["height"], peaks_b["height"]
    if len(peaks_a) < _MIN_MATCHING_PEAKS or any(
        values.std() <= _MIN_RELATIVE_STD * abs(values.mean()) for values in amplitudes
    ):
        return False
    scaled_a, scaled_b = (values / np.abs(values).mean() for values in amplitudes)
    if np.abs(scaled_a - scaled_b).max() > _MAX_AMPLITUDE_CHANGE * scaled_a.max():
        return False
    loud = (amplitudes[0] >= np.median(amplitudes[0])) & (amplitudes[0] > 0)
    # Transcoding changes every sample. A partial exact match is one TTS voice with different text.
    if (peaks_a["hash"] == peaks_b["hash"])[loud].any():
        return False
    same_time = (
        np.abs(peaks_a["sample"] / first.sample_rate - peaks_b["sample"] / second.sample_rate)
        < _PEAK_TIME_TOLERANCE_S
    )
    same_signs = np.bitwise_count(peaks_a["shape"] ^ peaks_b["shape"]) <= _MAX_HAMMING_DISTANCE
    return bool(
        np.sum(loud & same_time & same_signs) >= max(_MIN_MATCHING_PEAKS, _MIN_MATCHING_FRACTION * loud.sum())
    )


def _align_landmarks(first: AudioMetadata, second: AudioMetadata) -> tuple[np.ndarray, np.ndarray]:
    """The landmarks of the peak windows that both recordings have."""
    peaks_a, peaks_b = (np.frombuffer(metadata.landmarks, LANDMARK_DTYPE) for metadata in (first, second))
    windows = (
        peaks_a["sample"] // get_peak_window_samples(first.sample_rate),
        peaks_b["sample"] // get_peak_window_samples(second.sample_rate),
    )
    _, indices_a, indices_b = np.intersect1d(*windows, return_indices=True)
    return peaks_a[indices_a], peaks_b[indices_b]
