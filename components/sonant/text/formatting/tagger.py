"""Inference and storage of the BiLSTM that predicts punctuation and case, in NumPy."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from sonant.errors import SonantError
from sonant.text.formatting.annotation import Punctuation
from sonant.text.formatting.encoder import EncoderConfig, WordEncoder

FORMATTING_DIRECTORY = "formatting"
"""The subdirectory of a model directory or an export that holds the tagger."""
UNKNOWN_ID = 0
ENCODER_PREFIX = "encoder."

_CONFIG_FILE, _WEIGHTS_FILE = "formatting.json", "weights.safetensors"
_SUFFIX_LENGTH = 3


class TaggerConfig(BaseModel):
    format_version: Literal[1, 2] = 1
    """2 if there is an encoder, which a reader of version 1 would ignore."""
    languages: list[str] = Field(min_length=1)
    """Base language codes, by decreasing amount of training text."""
    vocabulary: list[str]
    """The unknown token, suffix tokens and words, in id order."""
    forms: dict[str, str]
    """Capitalised forms other than an initial capital, such as `NASA` and `iPhone`."""
    marks: dict[str, tuple[str, str, str, str]]
    """The written mark of each `Punctuation` class, by the script of the preceding word."""
    encoder: EncoderConfig | None = None


def get_suffix_token(word: str) -> str:
    return f"##{word[-_SUFFIX_LENGTH:]}"


def get_script(word: str) -> str:
    return unicodedata.name(word[-1], "").partition(" ")[0]


class Tagger:
    def __init__(self, config: TaggerConfig, weights: dict[str, np.ndarray]) -> None:
        self.config, self.weights = config, weights
        self._ids = {word: index for index, word in enumerate(config.vocabulary)}
        encoder_weights = {
            name.removeprefix(ENCODER_PREFIX): x
            for name, x in weights.items()
            if name.startswith(ENCODER_PREFIX)
        }
        self._encoder = WordEncoder(config.encoder, encoder_weights) if config.encoder else None

    @classmethod
    def load(cls, model_directory: Path) -> Self | None:
        """Return None if `model_directory` has no tagger."""
        if not (directory := model_directory / FORMATTING_DIRECTORY).exists():
            return None
        try:
            config = TaggerConfig.model_validate_json((directory / _CONFIG_FILE).read_text("utf-8-sig"))
            tagger = cls(config, load_file(directory / _WEIGHTS_FILE))
            tagger.compute_logits(config.vocabulary[-1:])  # validates the weights' names and shapes
        except (OSError, ValueError, LookupError, SafetensorError) as error:
            raise SonantError(f"{directory} is damaged or from a newer Sonant release: {error}") from error
        return tagger

    def save(self, model_directory: Path) -> None:
        (directory := model_directory / FORMATTING_DIRECTORY).mkdir(parents=True, exist_ok=True)
        (directory / _CONFIG_FILE).write_text(self.config.model_dump_json() + "\n", "utf-8")
        (directory / _WEIGHTS_FILE).write_bytes(save(self.weights))

    def compute_logits(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return punctuation logits, [words, classes], and the log odds of a capital, [words]."""
        weights = self.weights
        ids = [self._ids.get(word) or self._ids.get(get_suffix_token(word), UNKNOWN_ID) for word in words]
        inputs = weights["embeddings"][ids] * weights["embedding_scales"][ids]
        if self._encoder:
            inputs += self._encoder.encode_words(words)
        states = np.hstack([self._run_lstm(inputs, ""), self._run_lstm(inputs[::-1], "_reverse")[::-1]])
        pairs = np.hstack([states, np.pad(states[1:], ((0, 1), (0, 0)))])
        hidden = np.maximum(pairs @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
        logits = hidden @ weights["output.weight"].T + weights["output.bias"]
        return logits[:, : len(Punctuation)], logits[:, len(Punctuation)] + weights["case_bias"][ids]

    def _run_lstm(self, inputs: np.ndarray, direction: str) -> np.ndarray:
        """One direction of `torch.nn.LSTM`, whose gates are ordered input, forget, cell, output."""
        input_weight, state_weight, input_bias, state_bias = (
            self.weights[f"lstm.{name}_l0{direction}"]
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        state = cell = np.zeros(state_weight.shape[1], np.float32)
        states = []
        for projected in inputs @ input_weight.T + input_bias + state_bias:
            gates = (projected + state_weight @ state).reshape(4, -1)
            input_gate, forget_gate, _, output_gate = 0.5 + 0.5 * np.tanh(0.5 * gates)  # sigmoid
            cell = forget_gate * cell + input_gate * np.tanh(gates[2])
            states.append(state := output_gate * np.tanh(cell))
        return np.stack(states)
