"""Inference of the tagger's optional BERT encoder, in NumPy. Each word takes one position."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import regex
from pydantic import BaseModel, Field

WINDOW_WORDS = 64
"""The sequence length in training and inference."""

# The words at each edge of a window are only context.
_MARGIN_WORDS = 14
_MAX_WORD_CHARACTERS = 100
_LAYER_NORM_EPSILON = 1e-12
_WORD_PART, _ACCENT = regex.compile(r"\p{P}|\P{P}+"), regex.compile(r"\p{Mn}")


class EncoderConfig(BaseModel):
    name: str
    """The checkpoint that was fine-tuned."""
    layer_count: int = Field(ge=1)
    head_count: int = Field(ge=1)
    pieces: list[str]
    """The uncased WordPiece vocabulary, in id order."""


class WordEncoder:
    def __init__(self, config: EncoderConfig, weights: Mapping[str, np.ndarray]) -> None:
        """`weights` has the names of transformers' `BertModel`, and a scaled int8 table, `pieces`."""
        self._config, self._table = config, weights["pieces"]
        self._weights = {name: x.astype(np.float32) for name, x in weights.items() if name != "pieces"}
        self._ids = {piece: index for index, piece in enumerate(config.pieces)}

    def split_word(self, word: str) -> list[int]:
        """Return WordPiece ids, by greedy longest match."""
        ids = []
        for part in _WORD_PART.findall(_ACCENT.sub("", unicodedata.normalize("NFD", word))):
            start, part = 0, part[:_MAX_WORD_CHARACTERS]
            while start < len(part):
                prefix = "##" if start else ""
                ends = (end for end in range(len(part), start, -1) if prefix + part[start:end] in self._ids)
                if (end := next(ends, None)) is None:
                    return [self._ids["[UNK]"]]
                ids.append(self._ids[prefix + part[start:end]])
                start = end
        return ids or [self._ids["[UNK]"]]

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """Return [words, dim]: the sum of each word's piece embeddings, scaled to the norm of one."""
        return np.stack(
            [self._embed_pieces(ids).sum(axis=0) / len(ids) ** 0.5 for ids in map(self.split_word, words)]
        )

    def embed_delimiters(self) -> np.ndarray:
        """Return [2, dim]: the embeddings that start and end a sequence."""
        return self._embed_pieces([self._ids["[CLS]"], self._ids["[SEP]"]])

    def encode_words(self, words: Sequence[str]) -> np.ndarray:
        """Return [words, projection dim], from overlapping windows."""
        outputs, start = [], 0
        while start < len(words):
            first = max(min(start - _MARGIN_WORDS, len(words) - WINDOW_WORDS), 0)
            last = first + WINDOW_WORDS
            end = last if last >= len(words) else last - _MARGIN_WORDS
            outputs.append(self._encode_window(words[first:last])[start - first : end - first])
            start = end
        return np.concatenate(outputs)

    def _embed_pieces(self, ids: list[int]) -> np.ndarray:
        return self._table[ids] * self._weights["piece_scales"][ids]

    def _encode_window(self, words: Sequence[str]) -> np.ndarray:
        start, end = self.embed_delimiters()
        x = np.vstack([start, self.embed_words(words), end])
        x += self._weights["embeddings.position_embeddings.weight"][: len(x)]
        x += self._weights["embeddings.token_type_embeddings.weight"][0]
        x = self._apply_layer_norm(x, "embeddings")
        for index in range(self._config.layer_count):
            x = self._run_layer(x, f"encoder.layer.{index}")
        return self._apply_linear(x[1:-1], "projection")

    def _run_layer(self, x: np.ndarray, name: str) -> np.ndarray:
        queries, keys, values = (  # [heads, positions, head dim]
            self._apply_linear(x, f"{name}.attention.self.{part}")
            .reshape(len(x), self._config.head_count, -1)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = queries @ keys.mT / queries.shape[-1] ** 0.5
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = (scores @ values / scores.sum(axis=-1, keepdims=True)).swapaxes(0, 1).reshape(x.shape)
        x = x + self._apply_linear(attended, f"{name}.attention.output.dense")
        x = self._apply_layer_norm(x, f"{name}.attention.output")
        hidden = self._apply_linear(x, f"{name}.intermediate.dense")
        # The tanh approximation of GELU, since NumPy has no erf.
        hidden *= 0.5 + 0.5 * np.tanh((2 / np.pi) ** 0.5 * hidden * (1 + 0.044715 * hidden * hidden))
        x = x + self._apply_linear(hidden, f"{name}.output.dense")
        return self._apply_layer_norm(x, f"{name}.output")

    def _apply_linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _apply_layer_norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(
            x.var(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON
        )
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]
