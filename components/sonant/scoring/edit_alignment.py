"""Batched word alignment of hypotheses with references, matching NIST sclite.

sclite's costs are 4 for a substitution and 3 for a deletion or insertion. Minimising them is equivalent to
maximising a score of 3 per correct word and 1 per substitution.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

Words = Sequence[str]


# A cell packs 4 * score + the last operation, so ties go to the highest operation code: sclite's order.
_DELETION, _INSERTION, _SUBSTITUTION, _CORRECT, _DONE = range(5)

_OPERATION_MASK = 3

_GAIN_SUBSTITUTED, _GAIN_CORRECT = 4 * 1 + _SUBSTITUTION, 4 * 3 + _CORRECT

_OPERATION_LETTERS = bytes.maketrans(bytes(range(_DONE)), b"DISC")

_MAX_BATCH_CELLS = 1 << 24


# Longer texts are split at points with `_ANCHOR_WORDS` matching words on each side.
_MAX_UNSPLIT_WORDS = 400

_ANCHOR_WORDS = 4

# A span of this many words with no anchor is split in its longest matching run. This bounds memory and keeps
# a cell within 16 bits.
_FORCED_SPLIT_WORDS = 4000


class AlignedPair(NamedTuple):
    """One alignment step. `hypothesis` is empty for a deletion, and `reference` for an insertion."""

    operation: str
    reference: str
    hypothesis: str


def align_words(references: Sequence[Words], hypotheses: Sequence[Words]) -> list[str]:
    """Returns each pair's edit path, one letter per step: Correct, Substitution, Deletion or Insertion.

    >>> align_words([["the", "cat", "sat"]], [["cat", "sad", "down"]])
    ['DCIS']
    """
    ref, ref_starts = _hash_words(references)
    hyp, hyp_starts = _hash_words(hypotheses)
    ends = np.stack([ref_starts, hyp_starts], 1)
    long = np.flatnonzero(np.diff(ends, axis=0).max(1) > _MAX_UNSPLIT_WORDS)
    splits = [ends[i] + _find_split_points(references[i], hypotheses[i]) for i in long.tolist()]
    counts = np.ones(len(references), int)
    counts[long] += np.array([len(points) for points in splits], int)
    bounds = np.insert(ends, np.repeat(long + 1, counts[long] - 1), np.concatenate([ends[:0], *splits]), 0)
    chunks = _align_chunks(ref, hyp, bounds[:-1], np.diff(bounds, axis=0))
    return ["".join(chunks[first:end]) for first, end in pairwise([0, *counts.cumsum().tolist()])]


def get_aligned_pairs(path: str, reference: Words, hypothesis: Words) -> list[AlignedPair]:
    ref, hyp = iter(reference), iter(hypothesis)
    return [AlignedPair(op, "" if op == "I" else next(ref), "" if op == "D" else next(hyp)) for op in path]


def _hash_words(texts: Sequence[Words]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the concatenated word hashes (plus a sentinel, so never empty) and each text's offset."""
    starts = np.cumsum([0, *map(len, texts)])
    return np.fromiter(map(hash, chain(*texts, [""])), np.int64, starts[-1] + 1), starts


def _find_split_points(reference: Words, hypothesis: Words) -> np.ndarray:
    """Returns [points, 2] word offsets that split a long pair into independently aligned chunks."""
    points, last = [], (0, 0)
    best, best_length = last, -1
    for point, length in _iter_split_candidates(reference, hypothesis):
        if length >= best_length:
            best, best_length = point, length
        if length >= 2 * _ANCHOR_WORDS or max(point[0] - last[0], point[1] - last[1]) > _FORCED_SPLIT_WORDS:
            points.append(last := best)
            best_length = -1
    return np.array(points, int).reshape(-1, 2)


def _iter_split_candidates(reference: Words, hypothesis: Words) -> Iterator[tuple[tuple[int, int], int]]:
    """Yields points on the Levenshtein path, each with the length of the matching run that contains it."""
    for tag, first, end, hyp_first, hyp_end in Levenshtein.opcodes(
        reference, hypothesis, score_hint=len(reference) // 16
    ).as_list():
        length = max(end - first, hyp_end - hyp_first)
        for step in range(min(length, _MAX_UNSPLIT_WORDS) // 2, length, _MAX_UNSPLIT_WORDS):
            point = min(first + step, end), min(hyp_first + step, hyp_end)
            yield point, length if tag == "equal" else 0


def _align_chunks(ref: np.ndarray, hyp: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> list[str]:
    """`starts` and `sizes` are [chunks, 2]: reference, then hypothesis."""
    paths = [""] * len(sizes)
    for indices in _batch_by_length(sizes.max(1)):
        blocks = (
            words.take(starts[indices, side] + np.arange(sizes[indices, side].max())[:, None], mode="clip")
            for side, words in enumerate((ref, hyp))
        )
        batch_paths = _backtrace_paths(_compute_backpointers(*blocks), sizes[indices])
        for i, path in zip(indices.tolist(), batch_paths, strict=True):
            paths[i] = path
    return paths


def _batch_by_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yields batches of indices with similar lengths, longest first."""
    order = np.argsort(lengths)
    while len(order):
        max_length = int(lengths[order[-1]])
        shorter_count = int(np.searchsorted(lengths[order], max_length * 2 // 3 - 4))
        first = max(shorter_count, len(order) - max(_MAX_BATCH_CELLS // (max_length + 1) ** 2, 1))
        yield order[first:]
        order = order[:first]


def _compute_backpointers(ref: np.ndarray, hyp: np.ndarray) -> np.ndarray:
    """From two [words, batch] arrays, the last operation for prefix lengths i and j at [i + j, i, batch].

    Cells on one anti-diagonal (equal i + j) are independent, so each anti-diagonal is vectorised.
    """
    (rows, batch), columns = ref.shape, len(hyp)
    pointers = np.zeros((rows + columns + 1, rows + 1, batch), np.uint8)
    pointers[:, 0] = _INSERTION
    pointers[0, 0] = _DONE
    prev2, prev, current = np.zeros((3, rows + 1, batch), np.uint16)
    reversed_hyp = np.ascontiguousarray(hyp[::-1])
    bonus, score_mask = np.uint16(_GAIN_CORRECT - _GAIN_SUBSTITUTED), ~np.uint16(_OPERATION_MASK)
    for diagonal in range(2, rows + columns + 1):
        first, end = max(1, diagonal - columns), min(rows + 1, diagonal)
        above, cells, shift = slice(first - 1, end - 1), slice(first, end), columns - diagonal
        best = (ref[above] == reversed_hyp[first + shift : end + shift]) * bonus
        best += prev2[above] + _GAIN_SUBSTITUTED
        np.maximum(best, np.maximum(prev[cells] + _INSERTION, prev[above]), out=best)
        pointers[diagonal, cells] = best & _OPERATION_MASK
        np.bitwise_and(best, score_mask, out=current[cells])
        prev2, prev, current = prev, current, prev2
    return pointers


def _backtrace_paths(pointers: np.ndarray, sizes: np.ndarray) -> list[str]:
    """Follows the backpointers from each pair's last cell."""
    _, rows, batch = pointers.shape
    diagonal = 2 * rows + 1
    steps = np.array([rows + 1, rows, diagonal, diagonal, 0]) * batch
    cells = (sizes.sum(1) * rows + sizes[:, 0]) * batch + np.arange(batch)
    ops = [pointers.take(cells)]
    while ops[-1].min() < _DONE:
        cells -= steps.take(ops[-1])
        ops.append(pointers.take(cells))
    letters = np.stack(ops[::-1], 1).tobytes().translate(_OPERATION_LETTERS).decode()
    starts = range(0, len(letters), len(ops))
    return [letters[start : start + len(ops)].lstrip(chr(_DONE)) for start in starts]
