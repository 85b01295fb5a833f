"""Context biasing: an Aho-Corasick trie that scores the characters matching a user's phrases."""

from collections.abc import Iterable, Sequence

import numpy as np

from sonant.errors import SonantError
from sonant.lm.language_model import split_lm_words
from sonant.lm.trie import EOS, build_character_trie, get_levels, get_parents
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings
from sonant.text.vocabulary import Vocabulary

MAX_PHRASE_LENGTH = 200

MAX_CHARACTERS_PER_TOKEN = 1.5
"""Cap on scored characters. Inserting a false token costs only one frame, regardless of its length."""


_WORD_BOUNDARY = chr(EOS)

_NORMALIZATIONS = TextSettings(), TextSettings(cleaners=("numbers", "abbreviations", "punctuation"))


def normalize_phrases(
    phrases: Iterable[str], vocabulary: Vocabulary, language: str | None
) -> tuple[str, ...]:
    """Return the distinct normalised forms of `phrases` that `vocabulary` can encode. Skips blank ones."""
    forms = []
    for phrase in filter(None, map(str.strip, phrases)):
        if len(phrase) > MAX_PHRASE_LENGTH:
            raise SonantError(f"phrase {phrase[:40]!r}... exceeds {MAX_PHRASE_LENGTH} characters")
        # The model may have been trained with case and accents, so every encodable form is kept.
        texts = [normalize(phrase, language or "en", settings) for settings in _NORMALIZATIONS]
        encodable = [text for text in texts if text and vocabulary.unknown_id not in vocabulary.encode(text)]
        if not encodable:
            raise SonantError(f"the vocabulary cannot encode phrase {phrase!r}; respell or remove it")
        forms += encodable
    return tuple(dict.fromkeys(forms))


def build_phrase_trie(phrases: Sequence[str], vocabulary: Vocabulary) -> np.ndarray:
    """Each matched character immediately scores up to 1, which is subtracted if the match then fails."""
    trie, end_nodes = build_character_trie(
        [_WORD_BOUNDARY.join(["", *split_lm_words(phrase), ""]) for phrase in phrases]
    )
    parents, is_end = get_parents(trie), np.isin(np.arange(len(trie)), end_nodes)
    char_weights = np.ones(len(trie))
    np.minimum.at(
        char_weights, end_nodes, [_compute_character_weight(phrase, vocabulary) for phrase in phrases]
    )
    for level in reversed(get_levels(trie)):
        np.minimum.at(char_weights, parents[level], char_weights[level].copy())
    matched, committed, pending = np.zeros((3, len(trie)))
    for level in get_levels(trie):
        level_parents, suffixes = parents[level], trie["suffix"][level]
        matched[level] = matched[level_parents] + char_weights[level] * (trie["label"][level] != EOS)
        # A shorter phrase that ends at this node keeps its score even if the longer match fails.
        committed[level] = np.where(is_end[level], matched[level], committed[suffixes])
        pending[level] = np.where(
            is_end[level], 0, pending[level_parents] + matched[level] - matched[level_parents]
        )
        trie["weight"][level] = np.where(
            is_end[level], 0, pending[level] - pending[level_parents] + committed[level]
        )
        trie["backoff"][level] = pending[suffixes] - pending[level]
    return trie


def _compute_character_weight(phrase: str, vocabulary: Vocabulary) -> float:
    return MAX_CHARACTERS_PER_TOKEN * len(vocabulary.encode(phrase)) / len("".join(phrase.split()))
