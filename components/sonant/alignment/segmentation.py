"""Cuts an aligned recording at pauses into the segments whose text is reliable enough to train on."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from sonant.alignment.confidence import WordAlignment
from sonant.corpus.alignments import AlignedSegment
from sonant.text.languages import join_words

MIN_SEGMENT_S, MAX_SEGMENT_S = 1.0, 20.0

# A segment extends to the middle of the adjacent pause, by at most this.
MAX_PADDING_S = 1.0

# A shorter gap between CTC peaks may lie inside a word. Subword tokens are further apart than characters.
MIN_PAUSE_S, MIN_PAUSE_TOKEN_INTERVALS = 0.2, 2

# Consecutive words whose mismatch scores sum to more than this are excluded, with the rest of their phrase.
# One wholly misrecognised word of six letters stays below it.
MAX_MISMATCH_SCORE = 20.0


def find_segments(alignment: WordAlignment, duration_s: float, max_duration_s: float) -> list[AlignedSegment]:
    """Return non-overlapping segments of at most `max_duration_s`, in time order."""
    if not alignment.is_spoken.any():
        return []
    segmenter = _Segmenter(alignment, duration_s)
    ranges = (
        part
        for run in segmenter.iter_reliable_runs()
        for part in segmenter.split_run(*run, min(MAX_SEGMENT_S, max_duration_s))
    )
    return [segmenter.make_segment(first, end) for first, end in ranges]


class _Segmenter:
    """Indices refer to the spoken words. A phrase is a sequence of them without a pause."""

    def __init__(self, alignment: WordAlignment, duration_s: float) -> None:
        self._sentences, _, words = alignment.targets
        spoken = np.flatnonzero(alignment.is_spoken)
        self._words, self._scores = words[spoken], alignment.mismatch_scores[spoken]
        starts_s, ends_s = alignment.starts_s[spoken], alignment.ends_s[spoken]
        # The nearest speech on each side of a word, transcribed or not.
        speech_s = np.concatenate([[-np.inf], alignment.speech_times_s, [np.inf]])
        before_s = np.maximum(
            speech_s[speech_s.searchsorted(starts_s - 1e-3) - 1], np.r_[-np.inf, ends_s[:-1]]
        )
        after_s = np.minimum(speech_s[speech_s.searchsorted(ends_s - 1e-3)], np.r_[starts_s[1:], np.inf])
        self._starts_s = np.maximum((before_s + starts_s) / 2, starts_s - MAX_PADDING_S).clip(0).round(2)
        self._ends_s = np.minimum((ends_s + after_s) / 2, ends_s + MAX_PADDING_S).round(2).clip(0, duration_s)
        min_pause_s = max(MIN_PAUSE_S, MIN_PAUSE_TOKEN_INTERVALS * alignment.token_interval_s) - 1e-3
        self._pauses_s = np.minimum(starts_s - before_s, np.r_[np.inf, (after_s - ends_s)[:-1]])
        self._is_pause = self._pauses_s >= min_pause_s
        self._is_new_sentence = np.diff(self._words["sentence"], prepend=-1) > 0

        untranscribed_s = alignment.untranscribed_times_s
        self._follows_speech = np.diff(untranscribed_s.searchsorted(starts_s), prepend=0) > 0
        precedes_speech = np.r_[self._follows_speech[1:], (untranscribed_s > starts_s[-1]).any()]
        self._is_phrase_start = self._is_pause | self._follows_speech
        # Next to untranscribed speech, a cut is exact only at a pause, and only if no word is missing there.
        is_missing = np.r_[False, ~alignment.is_spoken & ~words["is_annotation"], False]
        sentence_indices = np.r_[-1, words["sentence"], -1]
        lacks_previous, lacks_next = (
            is_missing[index] & (sentence_indices[index] == self._words["sentence"])
            for index in (spoken, spoken + 2)
        )
        self._is_unreliable = (
            (self._follows_speech | lacks_previous) & (starts_s - before_s < min_pause_s)
        ) | ((precedes_speech | lacks_next) & (after_s - ends_s < min_pause_s))

    def iter_reliable_runs(self) -> Iterator[tuple[int, int]]:
        """Yield the maximal ranges of reliable phrases that no untranscribed speech interrupts."""
        first = 0
        for start, end in pairwise([0, *(np.flatnonzero(self._is_phrase_start[1:]) + 1), len(self._words)]):
            totals = np.cumsum(np.r_[0, self._scores[start:end]])
            is_mismatch = (totals - np.minimum.accumulate(totals)).max() > MAX_MISMATCH_SCORE
            is_excluded = is_mismatch or self._is_unreliable[start:end].any()
            if is_excluded or self._follows_speech[start]:
                if first < start:
                    yield first, start
                first = end if is_excluded else start
        if first < len(self._words):
            yield first, len(self._words)

    def split_run(self, first: int, end: int, max_duration_s: float) -> Iterator[tuple[int, int]]:
        """Split at each pause between sentences, then at the longest pauses until the parts are short."""
        pending = [(first, end)]
        while pending:
            first, end = pending.pop()
            start_s, end_s, cuts = self._starts_s[first], self._ends_s[end - 1], slice(first + 1, end)
            shorter_part_s = np.minimum(self._starts_s[cuts] - start_s, end_s - self._starts_s[cuts])
            is_allowed = shorter_part_s >= MIN_SEGMENT_S
            is_sentence_cut = is_allowed & self._is_pause[cuts] & self._is_new_sentence[cuts]
            if is_sentence_cut.any():
                index = np.argmax(shorter_part_s * is_sentence_cut)
            elif end_s - start_s > max_duration_s and end - first > 1:
                balance = shorter_part_s / (end_s - start_s)
                index = np.argmax(is_allowed * (1 + self._pauses_s[cuts].clip(0, 2)) + 0.2 * balance)
            else:
                if min(MIN_SEGMENT_S, max_duration_s / 2) <= end_s - start_s <= max_duration_s:
                    yield first, end
                continue
            pending += (first + 1 + int(index), end), (first, first + 1 + int(index))

    def make_segment(self, first: int, end: int) -> AlignedSegment:
        parts = (
            "".join(self._sentences[index][word["start"] : word["end"]] for word in words).strip()
            for index, words in groupby(self._words[first:end], lambda word: word["sentence"])
        )
        return AlignedSegment(float(self._starts_s[first]), float(self._ends_s[end - 1]), join_words(parts))
