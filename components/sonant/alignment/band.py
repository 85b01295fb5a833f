"""Limits the Viterbi search to a band around anchors: n-grams shared by the greedy output and transcript.

The anchors are chosen globally, so the band follows omissions of any length on either side.
"""

import numpy as np
from numba import njit

from sonant.alignment.emissions import SparseEmissions
from sonant.alignment.targets import BLANK
from sonant.decoding.greedy import get_token_spans

# The band reaches this many anchors before and after a frame, plus this many labels.
MARGIN_ANCHORS, MARGIN_LABELS = 8, 64

# Between distant anchors, the band is narrowed to this many cells, but not below this half-width in labels.
MAX_GAP_CELLS, MIN_HALF_WIDTH = 20_000_000, 1000

# An n-gram holds this many more bits than are needed to identify a position in the transcript.
_EXTRA_NGRAM_BITS = 12

_MAX_NGRAM_ORDER = 32

# Of a repeated n-gram, only this many occurrences are candidates: those nearest in rank.
_MAX_OCCURRENCES = 16


def compute_band(emissions: SparseEmissions, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the end index into `labels` for each frame. Both are non-decreasing."""
    frame_count, label_count = len(emissions.labels), len(labels)
    token_frames = get_token_spans(emissions.labels[:, 0], BLANK)[0]
    hypothesis_indices, label_indices = find_anchors(emissions.labels[token_frames, 0], labels)
    frames = np.concatenate([[0], token_frames[hypothesis_indices], [frame_count]])
    positions = np.concatenate([[0], label_indices, [label_count]])
    # Interval i is from anchor i to anchor i + 1.
    intervals, lengths = np.arange(len(frames) - 1), np.diff(frames)
    before = np.maximum(intervals - MARGIN_ANCHORS, 0)
    after = np.minimum(intervals + 1 + MARGIN_ANCHORS, len(frames) - 1)
    half_widths = np.maximum(MAX_GAP_CELLS // np.maximum(frames[after] - frames[before], 1), MIN_HALF_WIDTH)

    def expand_intervals(values: np.ndarray) -> np.ndarray:
        return np.repeat(values.clip(0, label_count).astype(np.int32), lengths)

    centers = np.interp(np.arange(frame_count), frames, positions).astype(np.int32)
    half_widths = expand_intervals(half_widths)
    starts = np.maximum(expand_intervals(positions[before] - MARGIN_LABELS), centers - half_widths)
    ends = np.minimum(expand_intervals(positions[after] + MARGIN_LABELS), centers + half_widths)
    return np.maximum.accumulate(starts), np.minimum.accumulate(ends[::-1])[::-1].copy()


def find_anchors(hypothesis: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in each sequence of the longest monotonic chain of shared n-grams."""
    frequencies = np.unique(labels, return_counts=True)[1] / len(labels)
    entropy = max(-(frequencies * np.log2(frequencies)).sum(), 1e-3)
    order = min(int(np.ceil((np.log2(len(labels)) + _EXTRA_NGRAM_BITS) / entropy)), _MAX_NGRAM_ORDER)
    queries, keys = _hash_ngrams(hypothesis, order), _hash_ngrams(labels, order)
    key_order, query_order = np.argsort(keys, stable=True), np.argsort(queries, stable=True)
    keys, queries = keys[key_order], queries[query_order]
    first_key, first_query = keys.searchsorted(queries), queries.searchsorted(queries)
    key_counts = keys.searchsorted(queries, "right") - first_key
    query_counts = queries.searchsorted(queries, "right") - first_query
    expected_ranks = (np.arange(len(queries)) - first_query) * key_counts // query_counts
    counts = np.minimum(key_counts, _MAX_OCCURRENCES)
    ranges = np.empty((len(queries), 2), np.int64)
    ranges[query_order, 0] = first_key + (expected_ranks - counts // 2).clip(0, key_counts - counts)
    ranges[query_order, 1] = counts
    return _find_longest_chain(ranges, key_order)


def _hash_ngrams(sequence: np.ndarray, order: int) -> np.ndarray:
    hashes = np.zeros(max(len(sequence) - order + 1, 0), np.int64)
    for offset in range(order):
        hashes = hashes * 1_000_003 + sequence[offset : offset + len(hashes)]
    return hashes


@njit(cache=True, nogil=True)
def _find_longest_chain(ranges: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hunt-Szymanski. `ranges[i]` is the start and count of query i's matches in `positions`, ascending."""
    nodes = np.empty((ranges[:, 1].sum(), 3), np.int32)  # query, position, previous node
    # For each chain length, the lowest position at which such a chain ends, and its node.
    tail_positions, tail_nodes = np.empty(len(ranges), np.int64), np.empty(len(ranges), np.int32)
    length = node_count = 0
    for query in range(len(ranges)):
        for match in range(ranges[query, 0] + ranges[query, 1] - 1, ranges[query, 0] - 1, -1):
            rank = np.searchsorted(tail_positions[:length], positions[match])
            if rank == length or positions[match] < tail_positions[rank]:
                nodes[node_count, 0], nodes[node_count, 1] = query, positions[match]
                nodes[node_count, 2] = tail_nodes[rank - 1] if rank else -1
                tail_positions[rank], tail_nodes[rank] = positions[match], node_count
                length, node_count = max(length, rank + 1), node_count + 1
    chain = np.empty((2, length), np.int64)
    node = tail_nodes[length - 1] if length else -1
    for index in range(length - 1, -1, -1):
        chain[0, index], chain[1, index], node = nodes[node, 0], nodes[node, 1], nodes[node, 2]
    return chain[0], chain[1]
