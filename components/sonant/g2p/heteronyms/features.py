"""Context features of a heteronym occurrence: predicted part of speech, topic, neighbours and case."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TAGS = ("NN", "NNS", "NNP", "JJ", "RB", "VB", "VBP", "VBZ", "VBD", "VBN", "VBG")
WINDOW = 16  # Context tokens on each side.
PAD_ID, UNK_ID = 0, 1

_TOKEN = re.compile(r"[^\W_]+(?:'[tT]\b)?|'(?i:[sdm]|ll|re|ve)\b|\S")
_SENTENCE_BOUNDARIES = frozenset('.!?"')
_DIGIT = re.compile(r"[1-9]")
_PUNCTUATION = re.compile(r"(?:[^\w'’]|(?<!\w)['’]|['’](?!\w))+")


class Occurrence(NamedTuple):
    """A heteronym as written, with its left and right context."""

    before: str
    text: str
    after: str

    @classmethod
    def from_span(cls, sentence: str, start: int, end: int) -> "Occurrence":
        # No model uses more context, and the limit keeps the cost linear in the line length.
        max_chars = 160
        return cls(
            sentence[max(start - max_chars, 0) : start], sentence[start:end], sentence[end : end + max_chars]
        )

    @property
    def word(self) -> str:
        return self.text.lower()

    def to_transcript_style(self) -> "Occurrence":
        """Converts to uppercase and removes punctuation, as in ASR transcripts."""
        before, after = _PUNCTUATION.sub(" ", self.before), _PUNCTUATION.sub(" ", self.after)
        return Occurrence(before.upper().lstrip(), self.text.upper(), after.upper().rstrip())


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text.replace("’", "'").replace("“", '"').replace("”", '"'))


def normalize_token(token: str) -> str:
    return _DIGIT.sub("0", token.lower())


def get_suffix_token(token: str) -> str:
    """Returns the fallback vocabulary entry of an out-of-vocabulary word."""
    return f"##{token[-2:]}"


class Vocabulary(dict[str, int]):
    def __missing__(self, token: str) -> int:
        normalized = normalize_token(token)
        return self.get(normalized) or self.get(get_suffix_token(normalized), UNK_ID)


class ContextFeatures(NamedTuple):
    tokens: np.ndarray  # [occurrences, 2 * WINDOW]: token ids, excluding the heteronym.
    features: np.ndarray  # [occurrences, dim]
    block_dims: list[int]  # The size of each block concatenated in `features`.
    tag_probs: np.ndarray  # [occurrences, TAGS]


@dataclass(frozen=True)
class ContextNetwork:
    """Two int8 embedding tables, and an MLP that predicts the POS tag of a masked word from its context."""

    vocabulary: Vocabulary
    weights: dict[str, np.ndarray]

    def extract_features(self, occurrences: Sequence[Occurrence]) -> ContextFeatures:
        encoded = np.array([self._encode_occurrence(occurrence) for occurrence in occurrences])
        tokens, case_flags = (encoded[:, : 2 * WINDOW], encoded[:, 2 * WINDOW :].astype(np.float32))
        hidden, tag_probs = self._predict_tags(tokens)
        embeddings = self.weights["meanings"].take(tokens, axis=0).astype(np.float32)
        topic = _l2_normalize((self.weights["rarity"][tokens][:, None] @ embeddings)[:, 0])
        before, after = embeddings[:, WINDOW - 1] / 127, embeddings[:, WINDOW] / 127
        blocks = [hidden, np.log(tag_probs + 1e-4), topic, before, after, case_flags]
        return ContextFeatures(tokens, np.hstack(blocks), [block.shape[1] for block in blocks], tag_probs)

    def _encode_occurrence(self, occurrence: Occurrence) -> list[int]:
        """Returns the context token ids followed by the case flags."""
        before, after = (tokenize(occurrence.before)[-WINDOW:], tokenize(occurrence.after)[:WINDOW])
        ids = [PAD_ID] * (WINDOW - len(before))
        ids += map(self.vocabulary.__getitem__, map(str.lower, before + after))
        ids += [PAD_ID] * (WINDOW - len(after))
        return ids + _get_case_flags(occurrence, [".", ".", *before][-2:], after[0] if after else ".")

    def _predict_tags(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = self.weights
        window = len(weights["first"]) // weights["grammar"].shape[1] // 2
        vectors = weights["grammar"].take(tokens[:, WINDOW - window : WINDOW + window], axis=0)
        hidden = vectors.reshape(len(tokens), -1).astype(np.float32)
        for layer in ("first", "second"):
            hidden = np.maximum(hidden @ weights[layer] + weights[f"{layer}_bias"], 0)
        logits = hidden @ weights["tags"] + weights["tags_bias"]
        unnormalized = np.exp(logits - logits.max(axis=1, keepdims=True))
        return hidden, unnormalized / unnormalized.sum(axis=1, keepdims=True)


def _get_case_flags(occurrence: Occurrence, previous: list[str], following: str) -> list[int]:
    """Capitalisation of the word and its neighbours; all False in text of a single case."""
    text = "".join(occurrence)
    if text.isupper() or text.islower():
        return [False] * 5
    starts_sentence, is_title = previous[1] in _SENTENCE_BOUNDARIES, occurrence.text.istitle()
    follows_name = previous[1].istitle() and previous[0] not in _SENTENCE_BOUNDARIES
    is_lower = occurrence.text.islower()
    return [
        is_title and starts_sentence,
        is_title and not starts_sentence,
        is_lower,
        follows_name,
        following.istitle(),
    ]


def _l2_normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
