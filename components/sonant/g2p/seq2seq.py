"""Batched NumPy inference of g2p_en's seq2seq model (Kyubyong Park and Jongseok Kim, Apache-2.0)."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from string import ascii_lowercase

import numpy as np

from sonant.g2p.lexicon import get_cmudict, get_package_file
from sonant.g2p.words import CONSONANTS, STRESSED_VOWELS, Phones

_END_OF_WORD = "$"
# The checkpoint's vocabularies. Its phone set has an extra unstressed UW.
_LETTER_IDS = {letter: i for i, letter in enumerate(_END_OF_WORD + ascii_lowercase, 2)}
_BOS_ID, _EOS_ID, _FIRST_PHONE_ID = 2, 3, 4
_PHONES = ["UW0" if phone == "UW" else phone for phone in sorted([*CONSONANTS, *STRESSED_VOWELS, "UW"])]
# Longer words were rare in the training data, and the model is unreliable on them.
_MAX_PART_LENGTH = 14
_MIN_PART_LENGTH = 4
_MAX_DECODE_STEPS = 24
_BATCH_SIZE = 256


class _GRUCell:
    """PyTorch's GRU cell. As sigmoid(x) is (1 + tanh(x / 2)) / 2, most weights are stored halved."""

    def __init__(self, weights: Mapping[str, np.ndarray], name: str) -> None:
        self._recurrent = np.ascontiguousarray(weights[f"{name}_w_hh"].T) / 2
        self.hidden_size = len(self._recurrent)
        # The input projections are precomputed per token: [tokens, 3 * hidden] and [tokens, hidden].
        inputs = weights[f"{name}_emb"] @ weights[f"{name}_w_ih"].T + weights[f"{name}_b_ih"]
        self._candidate_inputs = inputs[:, 2 * self.hidden_size :].copy()
        inputs[:, 2 * self.hidden_size :] = 0
        self._gate_inputs = (inputs + weights[f"{name}_b_hh"]) / 2

    def step(self, token_ids: Sequence[int], states: np.ndarray) -> np.ndarray:
        hidden_size = self.hidden_size
        preactivations = states @ self._recurrent
        preactivations += self._gate_inputs.take(token_ids, axis=0)
        gates = np.tanh(preactivations[:, : 2 * hidden_size])
        gates += 1
        candidate = gates[:, :hidden_size] * preactivations[:, 2 * hidden_size :]
        candidate += self._candidate_inputs.take(token_ids, axis=0)
        np.tanh(candidate, out=candidate)
        return candidate + gates[:, hidden_size:] * (states - candidate) * 0.5


class _Seq2SeqModel:
    def __init__(self) -> None:
        with np.load(get_package_file("g2p_en", "checkpoint20.npz")) as weights:
            self._encoder, self._decoder = _GRUCell(weights, "enc"), _GRUCell(weights, "dec")
            self._output = np.ascontiguousarray(weights["fc_w"].T)
            self._output_bias = weights["fc_b"]
        self._output_bias[:_EOS_ID] = -np.inf

    def __call__(self, words: Sequence[str]) -> list[Phones]:
        return self._decode(self._encode([word + _END_OF_WORD for word in words]))

    def _encode(self, words: Sequence[str]) -> np.ndarray:
        """Returns each word's final hidden state. Each common prefix is encoded once."""
        indices, states = {"": 0}, np.zeros((1, self._encoder.hidden_size), np.float32)
        final_states: dict[str, np.ndarray] = {}
        for length in range(1, max(map(len, words)) + 1):
            prefixes = list(dict.fromkeys(word[:length] for word in words if len(word) >= length))
            previous_states = states.take([indices[prefix[:-1]] for prefix in prefixes], axis=0)
            states = self._encoder.step([_LETTER_IDS[prefix[-1]] for prefix in prefixes], previous_states)
            indices = {prefix: index for index, prefix in enumerate(prefixes)}
            final_states |= {
                word: states[index] for word, index in indices.items() if word[-1] == _END_OF_WORD
            }
        return np.array([final_states[word] for word in words])

    def _decode(self, states: np.ndarray) -> list[Phones]:
        hypotheses: list[list[str]] = [[] for _ in states]
        active, token_ids = hypotheses, [_BOS_ID] * len(hypotheses)
        for step in range(_MAX_DECODE_STEPS):
            states = self._decoder.step(token_ids, states)
            logits = states @ self._output + self._output_bias
            if step == 0:
                logits[:, _EOS_ID] = -np.inf  # Forbids an empty output.
            token_ids = logits.argmax(axis=1).tolist()
            if _EOS_ID in token_ids:
                indices = [index for index, token_id in enumerate(token_ids) if token_id != _EOS_ID]
                if not indices:
                    break
                states = states[indices]
                active, token_ids = [active[i] for i in indices], [token_ids[i] for i in indices]
            for phones, token_id in zip(active, token_ids, strict=True):
                phones.append(_PHONES[token_id - _FIRST_PHONE_ID])
        return list(map(tuple, hypotheses))


_load_model = cache(_Seq2SeqModel)


def predict_phones(words: Iterable[str]) -> dict[str, Phones]:
    """Predicts the phones of out-of-vocabulary `words`, which must contain only the letters a to z."""
    word_parts = {word: _split_long_word(word) for word in words}
    phones = {part: get_cmudict().get(part) or () for parts in word_parts.values() for part in parts}
    oov_parts = sorted(part for part in phones if not phones[part])
    for start in range(0, len(oov_parts), _BATCH_SIZE):
        batch = oov_parts[start : start + _BATCH_SIZE]
        phones.update(zip(batch, _load_model()(batch), strict=True))
    return {word: tuple(phone for part in word_parts[word] for phone in phones[part]) for word in word_parts}


def _split_long_word(word: str) -> list[str]:
    """Splits recursively, preferably where the prefix or the suffix is a dictionary word."""
    if len(word) <= _MAX_PART_LENGTH:
        return [word]
    offsets = (
        range(_MIN_PART_LENGTH, len(word) - _MIN_PART_LENGTH + 1) if len(word) <= 4 * _MAX_PART_LENGTH else ()
    )
    coverage = {
        offset: sum(len(part) for part in (word[:offset], word[offset:]) if get_cmudict().get(part))
        for offset in offsets
    }
    # A short match is usually spurious: "impossibilities" does not end in "ties".
    is_compound = max(coverage.values(), default=0) >= _MAX_PART_LENGTH / 2
    offset = max(coverage, key=coverage.__getitem__) if is_compound else len(word) // 2
    return _split_long_word(word[:offset]) + _split_long_word(word[offset:])
