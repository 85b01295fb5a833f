"""Finds the spans of a token stream that overlap reference utterances.

The work per token is bounded by the length of a reference, so the time is linear in the size of the text.
"""

from typing import NamedTuple

import numpy as np

from sonant.corpus.token_stream import TokenStream

_MIN_OVERLAP_WORDS = 8  # a shorter part of an utterance may be an ordinary phrase
_MIN_GAPPED_WORDS = 11  # fewer would match templated sentences that differ in one slot
_MIN_UTTERANCE_WORDS = 5  # a shorter utterance is removed only where it forms a sentence
_SEED_TOKENS = 3
_MAX_SEED_OCCURRENCES = 2
_MAX_GAP_TOKENS = 6  # on either side, where a number or word is spelled differently
_FILTER_BITS = 22


class Match(NamedTuple):
    start: int  # token indices
    end: int
    reference: int  # line index in the reference stream


class _HashTable:
    """A vectorised multimap from 64-bit hashes, which keeps the first `max_values` values of each."""

    def __init__(self, hashes: np.ndarray, values: np.ndarray, max_values: int = 1) -> None:
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._values, self._max_values = hashes[order], values[order], max_values
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[hashes >> (64 - _FILTER_BITS)] = True

    def find_values(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (index in `hashes`, value) pairs, as two arrays."""
        indices = np.flatnonzero(self._filter[(hashes >> (64 - _FILTER_BITS)).view(np.int64)])
        slots = np.searchsorted(self._hashes, hashes[indices])[:, None] + np.arange(self._max_values)
        is_equal = self._hashes.take(slots, mode="clip") == hashes[indices, None]
        rows, columns = np.nonzero(is_equal & (slots < len(self._hashes)))
        return indices[rows], self._values[slots[rows, columns]]


class OverlapIndex:
    def __init__(self, references: TokenStream) -> None:
        """Each line of `references` is an utterance. A match names the first of equal ones."""
        self._references = references
        starts, ends = references.line_starts[:-1], references.line_starts[1:]
        hashes, lengths = references.hash_spans(starts, ends), ends - starts
        lines = np.sort(np.unique(hashes + lengths.astype(np.uint64), return_index=True)[1])
        lines = lines[lengths[lines] > 0]
        self._utterances = _HashTable(hashes[lines], lines)
        self._token_lines = np.repeat(np.arange(len(lengths)), lengths)
        tokens = np.flatnonzero(np.isin(self._token_lines, lines))
        token_ends = ends[self._token_lines[tokens]]
        seeds = tokens[tokens + _SEED_TOKENS <= token_ends]
        self._seeds = _HashTable(
            references.hash_spans(seeds, seeds + _SEED_TOKENS), seeds, _MAX_SEED_OCCURRENCES
        )
        # Exact spans: the windows of `_MIN_OVERLAP_WORDS` words, and the whole of each shorter utterance.
        window_ends = tokens + references.count_tokens(_MIN_OVERLAP_WORDS, tokens)
        is_span = (window_ends <= token_ends) | np.isin(tokens, starts)
        firsts, lasts = tokens[is_span], np.minimum(window_ends, token_ends)[is_span]
        self._span_lengths = np.unique(lasts - firsts).tolist()
        span_hashes = references.hash_spans(firsts, lasts) + (lasts - firsts).astype(np.uint64)
        self._spans = _HashTable(span_hashes, self._token_lines[firsts])

    def find_matches(self, stream: TokenStream) -> list[Match]:
        matches, short_matches = self._find_gapped_overlaps(stream), list[Match]()
        for length in self._span_lengths:
            starts, lines = self._spans.find_values(stream.hash_windows(length) + np.uint64(length))
            is_long = length >= stream.count_tokens(_MIN_UTTERANCE_WORDS, starts)
            matches += _select_matches(is_long, starts, starts + length, lines)
            # A run of one-word utterances, such as digits, is ordinary text.
            is_candidate = (length > 1) | (stream.is_boundary[starts] & stream.is_boundary[starts + length])
            short_matches += _select_matches(is_candidate & ~is_long, starts, starts + length, lines)
        # Whole lines also match if their spacing differs: "well known" and "wellknown".
        starts, ends = stream.line_starts[:-1], stream.line_starts[1:]
        indices, lines = self._utterances.find_values(stream.hash_spans(starts, ends))
        matches += _select_matches(slice(None), starts[indices], ends[indices], lines)
        return matches + _select_sentences(sorted(short_matches), matches, stream.is_boundary)

    def _find_gapped_overlaps(self, stream: TokenStream) -> list[Match]:
        """Aligns the text with a reference in both directions from each seed that they share."""
        references = self._references
        seeds, positions = self._seeds.find_values(stream.hash_windows(_SEED_TOKENS))
        lines = self._token_lines[positions]
        firsts, lasts = references.line_starts[lines], references.line_starts[lines + 1]
        forward_counts, forward_lengths = _align_prefixes(
            _Spans(stream.hashes, seeds, seeds + lasts - firsts + _MAX_GAP_TOKENS),
            _Spans(references.hashes, positions, lasts),
        )
        backward_counts, backward_lengths = _align_prefixes(
            _Spans(stream.hashes, seeds - (positions - firsts) - _MAX_GAP_TOKENS, seeds).reverse(),
            _Spans(references.hashes, firsts, positions).reverse(),
        )
        counts, starts, ends = (
            forward_counts + backward_counts,
            seeds - backward_lengths,
            seeds + forward_lengths,
        )
        # The normaliser leaves digits in most languages, so one side may have them where the other has words.
        differs_in_numbers = stream.has_numbers(starts - 1, ends + 1) != references.has_numbers(firsts, lasts)
        min_word_counts = stream.count_tokens(_MIN_UTTERANCE_WORDS, seeds)
        is_leak = differs_in_numbers & (counts >= np.maximum(min_word_counts, 0.6 * (lasts - firsts)))
        is_leak |= counts >= stream.count_tokens(_MIN_GAPPED_WORDS, seeds)
        return list(dict.fromkeys(_select_matches(is_leak, starts, ends, lines)))


def _select_matches(selection: np.ndarray | slice, *columns: np.ndarray) -> list[Match]:
    return list(map(Match, *(column[selection].tolist() for column in columns)))


class _Spans(NamedTuple):
    hashes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray  # may exceed the length of `hashes`

    def reverse(self) -> "_Spans":
        return _Spans(self.hashes[::-1].copy(), len(self.hashes) - self.ends, len(self.hashes) - self.starts)


def _align_prefixes(text: _Spans, reference: _Spans) -> tuple[np.ndarray, np.ndarray]:
    """Greedily aligns each pair across short gaps. Returns the match counts and aligned lengths of `text`."""
    indices, positions, counts = text.starts.copy(), reference.starts.copy(), np.zeros(len(text.starts), int)
    text_ends, offsets = text.ends.clip(max=len(text.hashes)), np.arange(_MAX_GAP_TOKENS + 2)[:, None]
    active = np.arange(len(counts))
    while len(
        active := active[(indices[active] < text_ends[active]) & (positions[active] < reference.ends[active])]
    ):
        is_equal = text.hashes[indices[active]] == reference.hashes[positions[active]]
        gapped = active[~is_equal]
        rows, columns = indices[gapped] + offsets, positions[gapped] + offsets
        # [text offset, reference offset, pair]. Past their ends, the two sides have different padding.
        left = np.where(rows < text_ends[gapped], text.hashes.take(rows, mode="clip"), 0)
        right = np.where(columns < reference.ends[gapped], reference.hashes.take(columns, mode="clip"), 1)
        matches = left[:, None] == right
        # Two tokens must match after a gap, or the last token of the reference.
        resumes = matches[:-1, :-1] & (matches[1:, 1:] | (columns[1:] == reference.ends[gapped]))
        is_equal[~is_equal] = is_resumed = resumes.any((0, 1))
        first = resumes[..., is_resumed].reshape((_MAX_GAP_TOKENS + 1) ** 2, -1).argmax(0)
        indices[gapped[is_resumed]] += first // (_MAX_GAP_TOKENS + 1)
        positions[gapped[is_resumed]] += first % (_MAX_GAP_TOKENS + 1)
        active = active[is_equal]
        for array in indices, positions, counts:
            array[active] += 1
    return counts, indices - text.starts


def _select_sentences(candidates: list[Match], leaks: list[Match], is_boundary: np.ndarray) -> list[Match]:
    """The short utterances that, alone or in a run, fill the text between two boundaries or `leaks`."""
    open_starts, open_ends = {leak.end for leak in leaks}, {leak.start for leak in leaks}
    anchored, selected = [], []
    for match in candidates:
        if match.start in open_starts or is_boundary[match.start]:
            open_starts.add(match.end)
            anchored.append(match)
    for match in reversed(anchored):
        if match.end in open_ends or is_boundary[match.end]:
            open_ends.add(match.start)
            selected.append(match)
    return selected
