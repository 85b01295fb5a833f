"""A word n-gram LM with a character n-gram LM for out-of-vocabulary (OOV) words."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sonant.errors import SonantError
from sonant.lm.ngrams import RESERVED_WORDS, NGramModel, estimate_kneser_ney
from sonant.lm.trie import UNK, build_character_trie, get_levels, get_parents, iter_node_batches
from sonant.text.languages import HAN_CHARACTER

CHARACTER_LM_ORDER = 5

MAX_PHONES_PER_WORD = 24

WORD_RANGE_DTYPE = np.dtype([("first", "i4"), ("stop", "i4"), ("is_word", "?")], align=True)


_PRONUNCIATIONS_FILE = "pronunciations.npy"


def separate_han_characters(text: str) -> str:
    """Put spaces around each Chinese character, which the LM treats as a word."""
    return text if text.isascii() else HAN_CHARACTER.sub(r" \g<0> ", text)


def split_lm_words(text: str) -> list[str]:
    return separate_han_characters(text).split()


class LmTables(NamedTuple):
    """The arrays that the beam search kernels read."""

    ngrams: np.ndarray
    cumulative_probs: np.ndarray
    """Cumulative sum, over n-grams, of each one's probability in excess of its backoff estimate."""
    lexicon: np.ndarray
    """Character trie of the words."""
    word_ranges: np.ndarray
    """Per `lexicon` node, the range of word ids with that prefix, and whether the prefix is a word."""
    character_lm: np.ndarray
    """Labelled by code point."""
    pronunciations: np.ndarray
    """[words, MAX_PHONES_PER_WORD] phone ids, padded with -1."""


class LanguageModel:
    """P(word | history) = P_word(word | history) + P_word(<unk> | history) * P_character(word)."""

    def __init__(
        self,
        word_lm: NGramModel,
        character_lm: NGramModel | None = None,
        pronunciations: np.ndarray | None = None,
    ) -> None:
        self.word_lm = word_lm
        self.character_lm = character_lm or estimate_kneser_ney(
            word_lm.words[len(RESERVED_WORDS) :], CHARACTER_LM_ORDER
        )
        shape = len(word_lm.words), MAX_PHONES_PER_WORD
        self.pronunciations = np.full(shape, -1, np.int16) if pronunciations is None else pronunciations
        if (self.pronunciations.shape, self.pronunciations.dtype) != (shape, np.int16):
            raise ValueError(f"expected int16 pronunciations of shape {shape}")

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.word_lm.save(directory / "words")
        self.character_lm.save(directory / "spelling")
        np.save(directory / _PRONUNCIATIONS_FILE, self.pronunciations)

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            pronunciations = np.load(directory / _PRONUNCIATIONS_FILE, allow_pickle=False)
            return cls(
                NGramModel.load(directory / "words"), NGramModel.load(directory / "spelling"), pronunciations
            )
        except (OSError, ValueError, EOFError) as error:
            raise SonantError(
                f"the language model in {directory} is damaged or incomplete: {error}"
            ) from error

    @cached_property
    def phone_ids(self) -> np.ndarray:
        """The phone ids that occur in pronunciations, which excludes blank and word boundaries."""
        return np.unique(self.pronunciations[self.pronunciations >= 0])

    @cached_property
    def tables(self) -> LmTables:
        lexicon, end_nodes = build_character_trie(self.word_lm.words[len(RESERVED_WORDS) :])
        character_lm = self.character_lm.trie.copy()
        characters = self.character_lm.words[len(RESERVED_WORDS) :]
        code_points = np.array([*range(len(RESERVED_WORDS)), *(ord(char[0]) for char in characters)])
        character_lm["label"] = code_points.take(character_lm["label"], mode="clip")
        character_lm["weight"][0] = character_lm["weight"][UNK + 1]
        ngrams, ranges = self.word_lm.trie, _compute_word_ranges(lexicon, end_nodes)
        return LmTables(
            ngrams, _compute_cumulative_probs(ngrams), lexicon, ranges, character_lm, self.pronunciations
        )


def _compute_cumulative_probs(ngrams: np.ndarray) -> np.ndarray:
    all_parents, weights, cumulative = get_parents(ngrams), ngrams["weight"], np.zeros(len(ngrams))
    for nodes in iter_node_batches(slice(0, len(all_parents))):
        parents = all_parents[nodes]
        backoff_probs = np.exp(ngrams["backoff"][parents] + weights[ngrams["suffix"][nodes]]) * (parents > 0)
        cumulative[nodes + 1] = (np.exp(weights[nodes]) - backoff_probs).clip(0)
    return cumulative.cumsum(out=cumulative)


def _compute_word_ranges(lexicon: np.ndarray, end_nodes: np.ndarray) -> np.ndarray:
    """Word ids are in sorted order, so the words with a common prefix form a range."""
    words, parents = np.arange(len(end_nodes), dtype=np.int32) + len(RESERVED_WORDS), get_parents(lexicon)
    ranges = np.zeros(len(lexicon), WORD_RANGE_DTYPE)
    ranges["first"] = len(end_nodes) + len(RESERVED_WORDS)
    ranges["first"][end_nodes], ranges["stop"][end_nodes], ranges["is_word"][end_nodes] = (
        words,
        words + 1,
        True,
    )
    for level in reversed(get_levels(lexicon)):
        np.minimum.at(ranges["first"], parents[level], ranges["first"][level].copy())
        np.maximum.at(ranges["stop"], parents[level], ranges["stop"][level].copy())
    return ranges
