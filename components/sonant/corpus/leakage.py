"""Removes training and pretraining audio that duplicates dev or test data."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sonant.audio.fingerprints import LANDMARK_DTYPE, get_peak_window_samples
from sonant.corpus.near_duplicates import NearDuplicateIndex
from sonant.corpus.segments import Segment, ValidatedSource
from sonant.features.analysis import AudioMetadata

_OVERLAP_TOLERANCE_S = 0.011  # adjacent segments may overlap by a rounding error

_MIN_ANCHOR_MATCHES = 2

_MIN_OVERLAP_S = 2.0  # or half the shorter duration; TTS repeats a word sample for sample

_HASH_FREQUENCY_CUTOFF = 8  # a hash shared by this many anchors is a tone or clipping


class _Interval(NamedTuple):
    start_s: float
    end_s: float
    segment: Segment  # the held-out segment whose audio is in this interval


def remove_leaks(sources: list[ValidatedSource]) -> None:
    """Excludes training audio that overlaps dev or test audio. `text_leakage` does that for plain text."""
    held_out = [
        segment for source in sources for segment in source.segments if segment.split in ("dev", "test")
    ]
    audio_index = _HeldOutAudioIndex(held_out)
    transcribed = {
        segment.content_key: segment
        for source in sources
        for segment in source.segments
        if segment.transcribed
    }
    for source in sources:
        _remove_leaked_segments(source, audio_index, transcribed)


def _remove_leaked_segments(
    source: ValidatedSource, audio_index: "_HeldOutAudioIndex", transcribed: dict[tuple, Segment]
) -> None:
    kept, removed = [], {}
    for segment in source.segments:
        if segment.split not in ("dev", "test") and (other := audio_index.find_match(segment)):
            removed[segment.id] = segment.make_exclusion(f"same audio as in {other.split}: {other.id}")
        elif (
            not segment.transcribed
            and (other := transcribed.get(segment.content_key))
            and other.source != segment.source
        ):
            removed[segment.id] = segment.make_exclusion(
                f"untranscribed copy of a transcribed utterance: {other.id}"
            )
        else:
            kept.append(segment)
    source.segments = kept
    # An entry already rejected for its text is listed once, with `audio_kept` reset.
    for index, reject in enumerate(source.rejects):
        if reject.audio_kept and (leak := removed.pop(reject.id, None)):
            source.rejects[index] = leak._replace(reason=f"{reject.reason}; {leak.reason}", faulty=True)
    source.rejects.extend(removed.values())


def _pick_later_end(first: _Interval, second: _Interval) -> _Interval:
    return second if second.end_s > first.end_s else first


class _IntervalIndex:
    """The held-out intervals of one recording."""

    def __init__(self, intervals: list[_Interval]) -> None:
        intervals = sorted(intervals, key=lambda interval: interval.start_s)
        self._starts = [interval.start_s for interval in intervals]
        self._running_max_end = list(itertools.accumulate(intervals, _pick_later_end))

    def find_overlap(self, segment: Segment) -> Segment | None:
        count = bisect.bisect_left(self._starts, segment.end_s - _OVERLAP_TOLERANCE_S)
        if count and self._running_max_end[count - 1].end_s > segment.start_s + _OVERLAP_TOLERANCE_S:
            return self._running_max_end[count - 1].segment
        return None


class _HeldOutAudioIndex:
    """Matches held-out segments by time within their recording, and by landmark hashes in others."""

    def __init__(self, segments: list[Segment]) -> None:
        self._by_content_hash = defaultdict(list)
        for segment in segments:
            self._by_content_hash[segment.metadata.content_hash].append(segment)
        self._segments = segments
        self._near_duplicates = NearDuplicateIndex(segments)
        candidates = (
            _slice_landmarks(segment.metadata, segment.start_s, segment.end_s) for segment in segments
        )
        segment_anchors = [landmarks[landmarks["anchor"]] for landmarks in candidates]
        self._anchor_counts = list(map(len, segment_anchors))
        anchors = np.concatenate([np.empty(0, LANDMARK_DTYPE), *segment_anchors])
        order = np.argsort(anchors["hash"], kind="stable")
        self._hashes, self._samples = anchors["hash"][order], anchors["sample"][order]
        self._segment_indices = np.repeat(np.arange(len(segments)), self._anchor_counts)[order]
        self._interval_indexes: dict[tuple[str, int], _IntervalIndex] = {}

    def find_match(self, segment: Segment) -> Segment | None:
        if not self._segments:
            return None
        content_hash, channel = segment.metadata.content_hash, segment.recording.channel
        if (content_hash, channel) not in self._interval_indexes:
            candidates = [
                _Interval(other.start_s, other.end_s, other)
                for other in self._by_content_hash.get(content_hash, ())
                if channel == other.recording.channel or -1 in (channel, other.recording.channel)
            ]
            self._interval_indexes[content_hash, channel] = _IntervalIndex(
                [*candidates, *self._find_copies(segment.metadata)]
            )
        overlap = self._interval_indexes[content_hash, channel].find_overlap(segment)
        return overlap or self._near_duplicates.find_original(segment)

    def _find_copies(self, metadata: AudioMetadata) -> Iterator[_Interval]:
        for (segment_index, shift), match_count in self._count_anchor_matches(metadata).items():
            segment = self._segments[segment_index]
            if (
                match_count < min(_MIN_ANCHOR_MATCHES, self._anchor_counts[segment_index])
                or segment.metadata.sample_rate != metadata.sample_rate
            ):
                continue
            shift_s = shift / metadata.sample_rate
            start_s = max(segment.start_s + shift_s, 0)
            end_s = min(segment.end_s + shift_s, metadata.duration_s)
            query = _slice_landmarks(metadata, start_s, end_s)
            reference = _slice_landmarks(segment.metadata, start_s - shift_s, end_s - shift_s)
            if (
                end_s - start_s >= min(_MIN_OVERLAP_S, segment.duration_s / 2, metadata.duration_s / 2)
                and _are_peaks_consistent(query, reference, shift, metadata.sample_rate)
                and _are_peaks_consistent(reference, query, -shift, metadata.sample_rate)
            ):
                yield _Interval(start_s, end_s, segment)

    def _count_anchor_matches(self, metadata: AudioMetadata) -> Counter[tuple[int, int]]:
        """Counts matching anchors per (held-out segment index, shift in samples)."""
        landmarks = np.frombuffer(metadata.landmarks, LANDMARK_DTYPE)
        starts = self._hashes.searchsorted(landmarks["hash"], "left")
        ends = self._hashes.searchsorted(landmarks["hash"], "right")
        return Counter(
            (int(self._segment_indices[anchor]), int(landmarks["sample"][hit] - self._samples[anchor]))
            for hit in np.flatnonzero((ends > starts) & (ends - starts < _HASH_FREQUENCY_CUTOFF))
            for anchor in range(starts[hit], ends[hit])
        )


def _slice_landmarks(metadata: AudioMetadata, start_s: float, end_s: float) -> np.ndarray:
    landmarks = np.frombuffer(metadata.landmarks, LANDMARK_DTYPE)
    # `bisect` reads O(log n) elements; `searchsorted` would first copy the strided array.
    first, end = (
        bisect.bisect(landmarks["sample"], time_s * metadata.sample_rate) for time_s in (start_s, end_s)
    )
    return landmarks[first:end]


def _are_peaks_consistent(landmarks: np.ndarray, others: np.ndarray, shift: int, sample_rate: int) -> bool:
    """Necessary for identical samples: no peak in `others` exceeds the maximum of its window."""
    window = get_peak_window_samples(sample_rate)
    maxima = dict(zip((landmarks["sample"] // window).tolist(), landmarks["height"].tolist(), strict=True))
    peaks = zip(((others["sample"] + shift) // window).tolist(), others["height"].tolist(), strict=True)
    return all(amplitude <= maxima.get(index, amplitude) for index, amplitude in peaks)
