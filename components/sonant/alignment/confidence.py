"""Derives word times and confidences from a Viterbi path, and decides which sentences were spoken."""

from typing import NamedTuple

import numpy as np

from sonant.alignment.emissions import COST_SCALE, SparseEmissions
from sonant.alignment.targets import BLANK, WILDCARD, Targets
from sonant.alignment.viterbi import FILLER

# The expected 1 - confidence of text that differs from its audio, and its range for text that does not.
MISMATCH_ERROR_RATE, MIN_ERROR_RATE, MAX_ERROR_RATE = 0.7, 0.03, 0.35

# The largest assumed ratio of a model's error rate to the one that its own probabilities imply.
MAX_OVERCONFIDENCE = 4

MIN_SENTENCE_CONFIDENCE = 0.45

# The prior log odds that a sentence on the Viterbi path was spoken.
SPOKEN_LOG_ODDS = 8.0

# A line with this many aligned words is spoken regardless of its other words, as in unpunctuated text.
LONG_LINE_WORDS = 100

MAX_WILDCARD_S_PER_CHARACTER = 0.8

_WINDOW_WORDS = 20


class WordAlignment(NamedTuple):
    """Arrays over the words of `targets`, except for the last four fields."""

    targets: Targets
    is_spoken: np.ndarray
    starts_s: np.ndarray
    ends_s: np.ndarray
    confidences: np.ndarray
    """The mean probability of the path over the word's non-blank frames and any speech inserted after it."""
    mismatch_scores: np.ndarray
    """The log-likelihood ratio that the word differs from its audio, given the recording's error rate."""
    sentence_confidences: np.ndarray
    speech_times_s: np.ndarray
    """The start of each frame that is non-blank in the greedy output."""
    untranscribed_times_s: np.ndarray
    """Those of `speech_times_s` that belong to no spoken word."""
    token_interval_s: float
    """The median time between the starts of consecutive labels."""


def score_path(path: np.ndarray, emissions: SparseEmissions, targets: Targets) -> WordAlignment:
    words, is_speech = targets.words, emissions.is_speech
    frames = np.flatnonzero((path != FILLER) & (is_speech | (path % 2 == 0)))
    label_indices, is_blank = np.divmod(path[frames], 2)
    labels = np.where(is_blank, BLANK, targets.labels[label_indices])
    frame_words = words["first_label"].searchsorted(label_indices, "right") - 1
    # A wildcard is located by the speech that it spans, and is no evidence for or against its word.
    is_scored = labels != WILDCARD
    is_timed = (labels != BLANK) & (is_scored | is_speech[frames])
    times_s = emissions.get_times_s(frames[is_timed])
    starts_s, ends_s = np.full((2, len(words)), np.nan)
    np.fmin.at(starts_s, frame_words[is_timed], times_s)
    np.fmax.at(ends_s, frame_words[is_timed], times_s + emissions.frame_shift_s)
    max_wildcard_s = MAX_WILDCARD_S_PER_CHARACTER * (words["end"] - words["start"] + 1)
    is_aligned = ends_s - starts_s <= np.where(words["has_wildcard"], max_wildcard_s, np.inf)

    probabilities = emissions.get_probabilities(frames[is_scored], labels[is_scored])
    frame_counts = np.bincount(frame_words[is_scored], minlength=len(words))
    confidences = np.bincount(frame_words[is_scored], probabilities, len(words)) / frame_counts.clip(1)
    is_aligned &= ~(words["is_annotation"] & (frame_counts > 0) & (confidences < MIN_SENTENCE_CONFIDENCE))
    confidences, frame_counts = confidences * is_aligned, frame_counts * is_aligned
    # Evidence is counted in letters, so that thresholds apply to any frame rate and vocabulary.
    letters_per_frame = words["letter_count"][is_aligned].sum() / max(frame_counts.sum(), 1)
    skipped_weights = words["letter_count"] * ~words["is_annotation"]
    weights = np.where(is_aligned, frame_counts * letters_per_frame, skipped_weights)

    def sum_by_sentence(values: np.ndarray) -> np.ndarray:
        return np.bincount(words["sentence"], values, len(targets.sentences))

    error_rate = _estimate_error_rate(emissions, confidences[is_aligned], weights[is_aligned])
    mismatch_scores = weights * (
        (1 - confidences) * np.log(MISMATCH_ERROR_RATE / error_rate)
        + confidences * np.log((1 - MISMATCH_ERROR_RATE) / (1 - error_rate))
    )
    sentence_confidences = sum_by_sentence(confidences * weights) / sum_by_sentence(weights).clip(1e-9)
    is_sentence_spoken = (
        (sentence_confidences >= MIN_SENTENCE_CONFIDENCE)
        & (sum_by_sentence(mismatch_scores) < SPOKEN_LOG_ODDS)
        & (sum_by_sentence(frame_counts > 0) * 2 >= sum_by_sentence(is_aligned))
    ) | (sum_by_sentence(confidences >= MIN_SENTENCE_CONFIDENCE) >= LONG_LINE_WORDS)
    is_spoken = is_aligned & is_sentence_spoken[words["sentence"]]
    confidences = np.where(
        is_aligned & (frame_counts == 0), sentence_confidences[words["sentence"]], confidences
    )

    is_untranscribed = is_speech.copy()
    is_untranscribed[frames[is_spoken[frame_words]]] = False
    intervals_s = np.diff(times_s[np.diff(label_indices[is_timed], prepend=-1) > 0])
    return WordAlignment(
        targets,
        is_spoken,
        starts_s,
        ends_s,
        confidences,
        mismatch_scores,
        sentence_confidences,
        emissions.get_times_s(is_speech),
        emissions.get_times_s(is_untranscribed),
        float(np.median(intervals_s)) if len(intervals_s) else 0.0,
    )


def _estimate_error_rate(emissions: SparseEmissions, confidences: np.ndarray, weights: np.ndarray) -> float:
    """Return the model's error rate on this recording: a median over windows, which ignores paraphrases.

    The model's own uncertainty bounds it, since all that aligns in a wrong transcript is chance matches.
    """
    offsets = np.arange(0, len(weights), _WINDOW_WORDS)
    if not len(offsets) or not emissions.is_speech.any():
        return MIN_ERROR_RATE
    errors, totals = (np.add.reduceat(values, offsets) for values in ((1 - confidences) * weights, weights))
    uncertainty = 1 - np.exp(emissions.costs[emissions.is_speech, 0] / -COST_SCALE).mean()
    rate = min(np.median(errors / totals.clip(1e-9)), MAX_OVERCONFIDENCE * uncertainty)
    return float(np.clip(rate, MIN_ERROR_RATE, MAX_ERROR_RATE))
