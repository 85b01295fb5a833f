"""Backoff n-gram models, estimated with interpolated, modified Kneser-Ney smoothing (Chen and Goodman)."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sonant.lm.counting import build_count_trie, count_counts, count_ngrams, get_windows
from sonant.lm.trie import BOS, EOS, UNK, get_levels, get_parents, is_valid_trie

RESERVED_WORDS = ["<s>", "</s>", "<unk>"]

LOG_ZERO = -99 * np.log(10)
"""The ARPA convention for log(0)."""

MAX_LOG_WEIGHT = 10 * np.log(10)
"""Upper bound on weights. A backoff may slightly exceed zero, but large ones overflow the beam search."""


_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])

# Fraction of the discounted unigram mass that is assigned to `<unk>`.
_UNK_FRACTION = 0.5


class NGramModel(NamedTuple):
    words: list[str]
    """`RESERVED_WORDS`, then the rest in sorted order. The unigram of word `i` is node `i + 1`."""
    trie: np.ndarray
    """Labelled by word id. Weights are natural logarithms."""

    @property
    def counts(self) -> list[int]:
        """The number of n-grams of each order."""
        return [level.stop - level.start for level in get_levels(self.trie)]

    def save(self, stem: Path) -> None:
        stem.with_suffix(".txt").write_text("\n".join(self.words) + "\n", "utf-8")
        np.save(stem.with_suffix(".npy"), self.trie)

    @classmethod
    def load(cls, stem: Path) -> Self:
        words = stem.with_suffix(".txt").read_text("utf-8").split("\n")[:-1]
        trie = np.load(stem.with_suffix(".npy"), allow_pickle=False)
        if not is_valid_trie(trie) or words[:3] != RESERVED_WORDS or trie["children"][1] != len(words) + 1:
            raise ValueError(f"{stem.name}.npy is not a valid trie for {stem.name}.txt")
        if not all(
            ((trie[name] > 2 * LOG_ZERO) & (trie[name] < MAX_LOG_WEIGHT)).all()
            for name in ("weight", "backoff")
        ):
            raise ValueError(f"{stem.name}.npy has weights out of range")
        return cls(words, trie)


def estimate_kneser_ney(sentences: Iterable[Iterable[str]], order: int) -> NGramModel:
    """Estimate an unpruned model in memory. `estimation.estimate_language_model` is for large text."""
    words, corpus = _encode_corpus(sentences)
    unigram_counts, windows = np.bincount(corpus, minlength=len(words))[None], get_windows(corpus, order)
    tables = count_ngrams(windows, np.zeros(len(windows), np.int8), unigram_counts)
    trie, counts = build_count_trie(unigram_counts, tables)
    apply_kneser_ney(trie, counts[0], [table.count_of_counts[0] for table in tables])
    return NGramModel(words, trie)


def apply_kneser_ney(
    trie: np.ndarray,
    raw_counts: np.ndarray,
    count_of_counts: Sequence[np.ndarray],
    base_probs: np.ndarray | None = None,
) -> None:
    """Set the weights and backoffs of `trie` from each node's count in the text, which may be 0.

    `count_of_counts` describes each order from 2 before pruning. The unigrams are interpolated with
    `base_probs`, which is uniform by default.

    The occurrences of a pruned n-gram go to its context's backoff weight and to its suffix, as in Siivola's
    revised Kneser pruning. Without pruning, that is ordinary Kneser-Ney.
    """
    levels, parents, suffixes = get_levels(trie), get_parents(trie), trie["suffix"][:-1]
    pruned_counts = raw_counts - np.bincount(parents, raw_counts, len(parents))
    # Continuation counts: each n-gram adds 1 to its suffix's count, instead of its own count.
    counts = raw_counts - np.bincount(suffixes, (raw_counts - 1).clip(0), len(parents)).astype(np.int64)
    pruned_counts[0] = counts[BOS + 1] = 0
    if base_probs is None:
        word_count = levels[0].stop - 1
        base_probs = np.full(word_count, (1 - _UNK_FRACTION) / (word_count - 2))
        base_probs[[BOS, UNK]] = 0, _UNK_FRACTION

    probabilities = np.ones(len(counts))
    for level, histogram in zip(levels, [count_counts(counts[levels[0]]), *count_of_counts], strict=False):
        contexts, level_counts = parents[level], counts[level]
        discounts = _compute_discounts(histogram)[level_counts.clip(max=3)]
        totals = (pruned_counts[: level.start] + np.bincount(contexts, level_counts, level.start)).clip(1)
        backoffs = 1 - np.bincount(contexts, level_counts - discounts, level.start) / totals
        lower_order = base_probs if level.start == 1 else probabilities[suffixes[level]]
        probabilities[level] = (level_counts - discounts) / totals[contexts] + backoffs[
            contexts
        ] * lower_order
        trie["backoff"][contexts] = np.log(backoffs)[contexts]
    trie["weight"][:-1] = np.log(probabilities.clip(np.exp(LOG_ZERO)))
    trie["backoff"][0] = 0


def _encode_corpus(sentences: Iterable[Iterable[str]]) -> tuple[list[str], np.ndarray]:
    """Return the word list, and the corpus as word ids with BOS and EOS around each sentence."""
    word_ids: dict[str, int] = defaultdict(
        count(len(RESERVED_WORDS)).__next__, dict.fromkeys(RESERVED_WORDS, UNK)
    )
    corpus = array("i")
    for sentence in sentences:
        corpus.extend([BOS, *map(word_ids.__getitem__, sentence), EOS])
    words = RESERVED_WORDS + sorted(word_ids.keys() - RESERVED_WORDS)
    ranks = np.argsort([BOS, EOS, *(word_ids[word] for word in words[UNK:])]).astype(np.int32)
    return words, ranks[np.array(corpus or [BOS, EOS])]


def _compute_discounts(histogram: np.ndarray) -> np.ndarray:
    """Return the discounts for counts 0, 1, 2 and 3+. Small or repetitive corpora get fallback values."""
    if not (count_of_counts := histogram[:4]).all():
        return _FALLBACK_DISCOUNTS
    ratio = count_of_counts[0] / (count_of_counts[0] + 2 * count_of_counts[1])
    k = np.arange(1, 4)
    discounts = k - (k + 1) * ratio * count_of_counts[1:] / count_of_counts[:-1]
    return np.array([0, *discounts]) if (discounts > 0).all() else _FALLBACK_DISCOUNTS
