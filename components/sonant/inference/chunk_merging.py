"""Merges the emissions or words of overlapping chunks without dropping or duplicating words."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.greedy import decode_greedy, get_best_path
from sonant.decoding.results import Word
from sonant.inference.batching import ChunkEmissions, concatenate_emissions
from sonant.text.vocabulary import Vocabulary

# An overlapping chunk is split at the longest gap among this many of its last words.
BOUNDARY_SEARCH_WORDS = 6

# Two chunks' times for one spoken word differ by less than this.
MAX_WORD_SHIFT_S = 0.4


def trim_overlaps(chunks: Iterable[ChunkEmissions]) -> Iterator[ChunkEmissions]:
    """Trim chunks so that each frame belongs to exactly one."""
    previous = None
    for chunk in chunks:
        # A recording that fails to decode ends with an empty chunk.
        if previous and len(chunk.emissions.tokens):
            offset = chunk.start - previous.start
            merge_frame = _find_merge_frame(previous.emissions.tokens[offset:], chunk.emissions.tokens)
            yield previous.split_at(offset + merge_frame)[0]
            chunk = chunk.split_at(merge_frame)[1]
        previous = chunk if chunk.overlaps_next else None
        if not previous:
            yield chunk


def _find_merge_frame(earlier: np.ndarray, later: np.ndarray) -> int:
    """Return the midpoint of the longest run of one shared argmax token in the overlap's central half.

    The chunks may emit a token one frame apart; merging between those frames would drop or duplicate it.
    """
    first, last = len(earlier) // 4, len(earlier) * 3 // 4
    earlier_ids, later_ids = (get_best_path(x[first:last])["id"] for x in (earlier, later))
    edges = np.flatnonzero(
        np.diff(earlier_ids, prepend=-1, append=-1) | np.diff(later_ids, prepend=-1, append=-1)
    )
    best = (np.diff(edges) * (earlier_ids == later_ids)[edges[:-1]]).argmax()
    return first + int(edges[best] + edges[best + 1]) // 2


def snap_to_word_boundaries(
    chunks: Iterable[ChunkEmissions], tokens: Vocabulary, stride: int
) -> Iterator[ChunkEmissions]:
    """Move the frames after a word boundary near the end of each overlapping chunk to the next chunk."""
    remainder = None
    for chunk in (chunk for chunk in chunks if len(chunk.emissions.tokens)):
        if remainder:
            chunk = chunk._replace(start=remainder.start, emissions=concatenate_emissions([remainder, chunk]))
            remainder = None
        if chunk.overlaps_next:
            chunk, remainder = chunk.split_at(_find_word_boundary(chunk.emissions.tokens, tokens, stride))
        yield chunk


def _find_word_boundary(log_probs: np.ndarray, tokens: Vocabulary, stride: int) -> int:
    words = decode_greedy(log_probs, tokens, stride).words[-BOUNDARY_SEARCH_WORDS:]
    gaps = [(before.end_s, after.start_s) for before, after in pairwise(words)]
    if not gaps:  # At most one word, possibly incomplete. Carry over at most half a chunk.
        start_s = words[0].start_s if words else np.inf
        frame = min(start_s * FRAMES_PER_S / stride, len(log_probs))
        return round(frame if frame > len(log_probs) / 2 else len(log_probs))
    start_s, end_s = max(gaps, key=lambda gap: gap[1] - gap[0])
    return round((start_s + end_s) / 2 * FRAMES_PER_S / stride)


def merge_overlapping_words(earlier: list[Word], later: list[Word], start_s: float, end_s: float) -> None:
    """Extend `earlier`, whose audio ends at `end_s`, with `later`, whose audio starts at `start_s`.

    The lists are joined at a word that both have near the middle of the overlap, or else by time.
    """
    if start_s < end_s:
        middle_s = (start_s + end_s) / 2
        first = bisect_right(earlier, start_s, key=lambda word: word.end_s)
        candidates = [
            (4 * shift_s + abs(word.end_s - middle_s), i + 1, j + 1)
            for (i, word), (j, other) in product(enumerate(earlier[first:], first), enumerate(later))
            if (shift_s := abs(_get_middle_s(word) - _get_middle_s(other))) < MAX_WORD_SHIFT_S
            and fold_word(word) == fold_word(other)
        ]
        if candidates:
            _, kept_count, skipped_count = min(candidates)
        else:
            kept_count = bisect_right(earlier, middle_s, first, key=_get_middle_s)
            cut_s = earlier[kept_count - 1].end_s if kept_count else 0
            skipped_count = bisect_right(later, cut_s, key=_get_middle_s)
        del earlier[kept_count:]
        later = later[skipped_count:]
    min_s = earlier[-1].end_s if earlier else 0
    earlier += (replace(w, start_s=max(w.start_s, min_s), end_s=max(w.end_s, min_s)) for w in later)


def _get_middle_s(word: Word) -> float:
    return (word.start_s + word.end_s) / 2


def fold_word(word: Word) -> str:
    return "".join(filter(str.isalnum, word.word)).casefold()
