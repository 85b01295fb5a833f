"""Counts n-grams in memory, and scores them for pruning.

Counts have a row per mixture component. Component 0 is all of the text; each other one is a part of it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sonant.lm.trie import BOS, build_trie, find_ngram_nodes, pack_keys

_SCORING_DISCOUNT = 0.9

_COMPONENT_PRIOR = 0.1
"""The mixture weight, relative to component 0, that pruning assumes for each other component."""


class NGramTable(NamedTuple):
    """N-grams of one order."""

    ngrams: np.ndarray
    """[n-grams, order] word ids."""
    counts: np.ndarray
    """[components, n-grams]"""
    scores: np.ndarray
    """The estimated loss of log-likelihood per word if the n-gram is pruned. A suffix never scores less."""
    count_of_counts: np.ndarray
    """[components, 5] `count_counts` of the Kneser-Ney counts, including those of pruned n-grams."""

    def prune(self, threshold: float) -> Self:
        kept = np.flatnonzero(self.scores > threshold)
        return type(self)(self.ngrams[kept], self.counts[:, kept], self.scores[kept], self.count_of_counts)

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """`tables` must have no n-gram in common."""
        ngrams, counts, scores, histograms = zip(*tables, strict=True)
        return cls(np.vstack(ngrams), np.hstack(counts), np.hstack(scores), np.sum(histograms, axis=0))


def get_windows(corpus: np.ndarray, order: int) -> np.ndarray:
    """Return the `order` word ids that end at each position of `corpus` other than a BOS."""
    padded = np.concatenate([np.full(order, BOS, np.int32), corpus])
    return np.lib.stride_tricks.sliding_window_view(padded, order)[1:][corpus != BOS]


def count_counts(counts: np.ndarray) -> np.ndarray:
    """Return how many of `counts` are 1, 2, 3, 4 and higher."""
    return np.bincount(counts.clip(max=5), minlength=6)[1:]


def count_ngrams(windows: np.ndarray, components: np.ndarray, unigram_counts: np.ndarray) -> list[NGramTable]:
    """Return a table for each order from 2. `components` holds the component of each window, or 0.

    An n-gram has the same penultimate word as its suffix and as the other n-grams of its context. The result
    is therefore exact for any subset of the text's `windows` that is selected by that word.
    """
    component_count, word_totals = len(unigram_counts), unigram_counts.sum(1, keepdims=True).clip(1)
    probs = (unigram_counts / word_totals).astype(np.float32)
    tables, suffixes = list[NGramTable](), []
    ids, contexts = windows[:, -1], np.zeros(len(windows), np.int32)
    for order in range(2, windows.shape[1] + 1):
        if order > 2:
            kept = np.flatnonzero(windows[:, 1 - order] != BOS)
            windows, components, ids, contexts = windows[kept], components[kept], ids[kept], contexts[kept]
        contexts = _group_keys(pack_keys(contexts, windows[:, -order]))[0] if tables else windows[:, -2]
        suffix_ids, (ids, examples) = ids, _group_keys(pack_keys(contexts, windows[:, -1]))
        counts = np.stack(
            [
                np.bincount(ids[components == index] if index else ids, minlength=len(examples))
                for index in range(component_count)
            ]
        )
        suffixes.append(suffix_ids[examples])
        probs, gains = _score_ngrams(counts, contexts[examples], probs[:, suffixes[-1]])
        gains[1:] *= _COMPONENT_PRIOR
        # Halving with each order keeps more of the prefixes that the next order needs.
        scores = (gains / word_totals / 2**order).max(0).astype(np.float32)
        histograms = np.stack([*map(count_counts, counts)])
        tables.append(NGramTable(windows[examples, -order:], counts, scores, histograms))

    for lower, higher, suffix_ids in zip(tables[-2::-1], tables[::-1], suffixes[::-1], strict=False):
        np.maximum.at(lower.scores, suffix_ids, higher.scores)
        for index, counts in enumerate(lower.counts):
            # An n-gram that starts a sentence has no preceding word, and keeps its count.
            continuations = np.bincount(suffix_ids[higher.counts[index] > 0], minlength=len(counts))
            lower.count_of_counts[index] = count_counts(np.where(continuations, continuations, counts))
    return tables


def _group_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each key among the distinct keys, and an index into `keys` for each rank."""
    order = np.argsort(keys)
    is_first = np.diff(keys[order], prepend=-1) != 0
    ranks = np.empty(len(keys), np.int32)
    ranks[order] = is_first.cumsum(dtype=np.int32) - 1
    return ranks, order[is_first]


def _score_ngrams(
    counts: np.ndarray, contexts: np.ndarray, lower_probs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each n-gram's probability under absolute discounting, and its log-likelihood gain over backoff.

    The gain is Seymore and Rosenfeld's weighted difference.
    """
    probs, gains = np.zeros(counts.shape, np.float32), np.zeros(counts.shape, np.float32)
    for index, row in enumerate(counts):
        seen = np.flatnonzero(row)
        seen_contexts, discounted = contexts[seen], row[seen] - _SCORING_DISCOUNT
        backoff_counts = (
            _SCORING_DISCOUNT * np.bincount(seen_contexts)[seen_contexts] * lower_probs[index, seen]
        )
        totals = np.bincount(seen_contexts, row[seen])[seen_contexts]
        probs[index, seen] = (discounted + backoff_counts) / totals
        gains[index, seen] = discounted * np.log1p(discounted / backoff_counts)
    return probs, gains


def build_count_trie(
    unigram_counts: np.ndarray, tables: Sequence[NGramTable]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a trie, and its [components, nodes] counts. An n-gram whose prefix was pruned is dropped."""
    keys, counts = np.arange(unigram_counts.shape[1]), [np.pad(unigram_counts, ((0, 0), (1, 0)))]
    for table in tables:
        parents = find_ngram_nodes(keys, table.ngrams[:, :-1])
        level = pack_keys(parents, table.ngrams[:, -1])
        order = np.argsort(level)[np.count_nonzero(parents == 0) :]
        keys = np.append(keys, level[order])
        counts.append(table.counts[:, order])
    return build_trie(keys), np.hstack(counts)
