"""Banded CTC Viterbi search with a filler state, which absorbs untranscribed speech and skips words.

Each label has three states: the label, the blank after it, and the filler before it. A label or blank
scores its log probability relative to the frame's best, floored at `-MAX_FRAME_COST`, plus `SPEECH_BONUS`
if the best is not blank. The filler scores 0, so it wins where about half of the speech frames disagree
with the transcript. Entering or leaving the filler has a cost, and is possible only between words.

Backpointers are held for one block of frames, and recomputed from a checkpoint during the backtrace.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import njit

from sonant.alignment.band import compute_band
from sonant.alignment.emissions import COST_SCALE, SparseEmissions
from sonant.alignment.targets import BLANK, WILDCARD, Targets

MAX_FRAME_COST, SPEECH_BONUS = 6.0, 3.0

# A wildcard beats the filler on speech and loses on silence, so that it spans exactly the spoken word.
WILDCARD_SPEECH_SCORE, WILDCARD_SILENCE_SCORE = 0.3, -0.02

# The cost of a filler transition at the edge of a sentence or annotation, and between other words.
SENTENCE_GAP_COST, WORD_GAP_COST = 3.0, 16.0

# Added unless the transition is at a pause. It keeps short sentences from matching inside other speech.
NO_PAUSE_COST, PAUSE_S = 14.0, 0.16

# Per blank frame inside a sentence, so that an unrecognised first or last letter stays next to the rest.
INNER_BLANK_COST = 0.01

BLOCK_CELLS = 1 << 23

FILLER = -1
"""The path value of the filler state. Label i is 2i, and the blank after it is 2i + 1."""

_LABEL, _BLANK, _FILLER = range(3)

# A backpointer byte has the label state's predecessor in bits 0-1, and these flags.
_FROM_BLANK, _FROM_LABEL, _FROM_FILLER = 1, 2, 3
_BLANK_ENTERED, _FILLER_SKIPPED, _FILLER_ENTERED = 4, 8, 16


class _Trellis(NamedTuple):
    labels: np.ndarray
    gap_costs: np.ndarray
    """[labels + 1]: the cost of a filler transition before each label."""
    top_labels: np.ndarray
    top_costs: np.ndarray
    pause_before: np.ndarray
    pause_after: np.ndarray
    band_starts: np.ndarray
    band_ends: np.ndarray


def find_best_path(emissions: SparseEmissions, targets: Targets) -> np.ndarray:
    """Return the state at each frame; see `FILLER`."""
    path = np.empty(len(emissions.labels), np.int32)
    if not len(path):
        return path
    starts, ends = compute_band(emissions, targets.labels)
    trellis = _Trellis(
        targets.labels,
        _compute_gap_costs(targets),
        emissions.labels,
        emissions.costs,
        *_detect_pauses(emissions),
        starts,
        ends,
    )
    boundaries = np.flatnonzero(np.diff(np.cumsum(ends - starts) // BLOCK_CELLS)) + 1
    blocks = list(pairwise([0, *boundaries.tolist(), len(path)]))
    scores = np.zeros((len(targets.labels) + 1, 3))
    label_scores = np.full(max(targets.labels.max(), emissions.labels.max(), WILDCARD) + 1, -MAX_FRAME_COST)
    checkpoints = []
    for first, end in blocks:
        window = slice(starts[first - 1], ends[first - 1] + 1) if first else slice(1)
        checkpoints.append((window, scores[window].copy()))
        backpointers = _run_forward(trellis, scores, label_scores, first, end)
    state = _FILLER, len(targets.labels)
    for (first, end), (window, checkpoint) in zip(blocks[::-1], checkpoints[::-1], strict=True):
        if end < len(path):
            scores[window] = checkpoint
            backpointers = _run_forward(trellis, scores, label_scores, first, end)
        state = _trace_back(starts[first:end], ends[first:end], backpointers, path[first:end], *state)
    return path


def _compute_gap_costs(targets: Targets) -> np.ndarray:
    words = targets.words
    is_edge = np.diff(words["sentence"], prepend=-1) != 0
    is_edge[1:] |= words["is_annotation"][1:] != words["is_annotation"][:-1]
    costs = np.append(np.full(len(targets.labels), np.inf), SENTENCE_GAP_COST)
    costs[words["first_label"]] = np.where(is_edge, SENTENCE_GAP_COST, WORD_GAP_COST)
    return costs


def _detect_pauses(emissions: SparseEmissions) -> tuple[np.ndarray, np.ndarray]:
    """Flag the frames without speech in the preceding `PAUSE_S`, and in the following `PAUSE_S`."""
    width = max(round(PAUSE_S / emissions.frame_shift_s), 1)
    totals = np.cumsum(np.pad(emissions.is_speech, (width + 1, width)), dtype=np.int32)
    is_pause = totals[width:] == totals[:-width]
    return is_pause[: -width - 1], is_pause[width + 1 :]


@njit(cache=True, nogil=True)
def _run_forward(
    trellis: _Trellis, scores: np.ndarray, label_scores: np.ndarray, first: int, end: int
) -> np.ndarray:
    """Advance `scores`, [labels + 1, 3], over the frames from `first` to `end`, and return backpointers."""
    labels, gap_costs, top_labels, top_costs, pause_before, pause_after, band_starts, band_ends = trellis
    backpointers = np.empty((band_ends[first:end] - band_starts[first:end]).sum(), np.uint8)
    cell = 0
    for frame in range(first, end):
        for index in range(band_ends[frame - 1] if frame else 0, band_ends[frame]):
            scores[index, _LABEL] = scores[index, _BLANK] = -np.inf
            scores[index + 1, _FILLER] = scores[index, _FILLER]
        for rank in range(top_labels.shape[1] - 1, -1, -1):
            relative = (np.float64(top_costs[frame, 0]) - np.float64(top_costs[frame, rank])) / COST_SCALE
            label_scores[top_labels[frame, rank]] = max(relative, -MAX_FRAME_COST)
        is_speech = top_labels[frame, 0] != BLANK
        bonus = SPEECH_BONUS if is_speech else 0.0
        label_scores[WILDCARD] = (WILDCARD_SPEECH_SCORE if is_speech else WILDCARD_SILENCE_SCORE) - bonus
        blank_score = label_scores[BLANK] + bonus
        entry_cost = 0.0 if pause_before[frame] else NO_PAUSE_COST
        exit_cost = 0.0 if pause_after[frame] else NO_PAUSE_COST
        # The `old_` scores are those of the previous frame.
        old_label = old_blank = -np.inf
        filler = scores[band_starts[frame], _FILLER]
        old_filler = filler
        previous = -1
        for index in range(np.uint64(band_starts[frame]), np.uint64(band_ends[frame])):
            label, following = labels[index], index + np.uint64(1)
            best, pointer = scores[index, _LABEL], 0
            if old_blank > best:
                best, pointer = old_blank, _FROM_BLANK
            if label != previous and old_label > best:
                best, pointer = old_label, _FROM_LABEL
            entered = old_filler - gap_costs[index] - entry_cost
            if entered > best:
                best, pointer = entered, _FROM_FILLER
            old_label, old_blank, previous = scores[index, _LABEL], scores[index, _BLANK], label
            best += label_scores[np.uint32(label)] + bonus
            blank_cost = INNER_BLANK_COST * (gap_costs[following] > SENTENCE_GAP_COST)
            scores[index, _LABEL] = best
            scores[index, _BLANK] = max(old_label, old_blank) + blank_score - blank_cost
            pointer |= _BLANK_ENTERED * (old_label > old_blank)
            old_filler, exited = scores[following, _FILLER], best - gap_costs[following] - exit_cost
            pointer |= _FILLER_SKIPPED * (filler > old_filler)
            filler = max(filler, old_filler)
            pointer |= _FILLER_ENTERED * (exited > filler)
            scores[following, _FILLER] = filler = max(filler, exited)
            backpointers[np.uint64(cell)] = pointer
            cell += 1
        for rank in range(top_labels.shape[1]):
            label_scores[top_labels[frame, rank]] = -MAX_FRAME_COST
    return backpointers


@njit(cache=True, nogil=True)
def _trace_back(
    starts: np.ndarray, ends: np.ndarray, backpointers: np.ndarray, path: np.ndarray, kind: int, index: int
) -> tuple[int, int]:
    """Fill one block's `path` from its final state, and return the state before its first frame."""
    cell = len(backpointers)
    for frame in range(len(path) - 1, -1, -1):
        cell -= ends[frame] - starts[frame]
        row = cell - starts[frame]
        index = min(index, ends[frame])
        while kind == _FILLER and index > starts[frame]:
            pointer = backpointers[row + index - 1]
            if not pointer & (_FILLER_ENTERED | _FILLER_SKIPPED):
                break
            kind, index = _LABEL if pointer & _FILLER_ENTERED else _FILLER, index - 1
        path[frame] = FILLER if kind == _FILLER else 2 * index + kind
        if kind == _BLANK:
            kind = _LABEL if backpointers[row + index] & _BLANK_ENTERED else _BLANK
        elif kind == _LABEL:
            source = backpointers[row + index] & 3
            kind = _FILLER if source == _FROM_FILLER else _BLANK if source == _FROM_BLANK else _LABEL
            index -= 1 if source in (_FROM_BLANK, _FROM_LABEL) else 0
    return kind, index
