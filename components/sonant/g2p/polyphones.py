"""Mandarin polyphone disambiguation by phrase lookup (pypinyin), grammar rules and g2pM's BiLSTM.

g2pM is by Kyubyong Park and Seanie Lee (Apache-2.0). Its own inference code is unbatched and can return
a reading of a different character, so only its weights and tables are used.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
from g2pM.g2pM import BOS_TOKEN, EOS_TOKEN, UNK_TOKEN

from sonant.g2p.pinyin import convert_to_simplified, find_phrase_reading, get_g2pm, get_readings, is_frequent

# Added to the model's log-probability of a phrase's reading; tuned on the CPP dev set.
_PHRASE_BONUS, _CONFLICTING_PHRASE_BONUS = 8.0, 4.0
# The model's scores are ignored if all are below this, as for characters unseen in training.
_MIN_LOG_PROB = -8.0
_BATCH_SIZE = 256
# Splits a long line into chunks, at punctuation where possible.
_CHUNK = re.compile(r".{1,200}(?:$|[。！？；，])|.{1,200}")
_DEGREE_ADVERB = "[很太真挺]|非常|特别|比较|十分"
# The model was trained on encyclopedia text and misses these colloquial uses.
# Each pattern is matched at the position of the polyphone.
_GRAMMAR_RULES = {
    "得": {
        "dei3": re.compile("(?<=[我你他她咱们就还也总])得(?=[^到了出知以分罪过的病奖意益名])"),
        "de5": re.compile(f"得(?:{_DEGREE_ADVERB}|越来越|不错|厉害|[好快慢多](?![一-龥]))"),
    },
    "地": {"de5": re.compile(r"(?<=([一-龥]).)(?<=\1)地(?=[^区方球点面上下图址位铁震产])")},
    "长": {"chang2": re.compile("(?<=[很太挺最较更多])长(?![大得出了高辈官])")},
    "只": {
        "zhi1": re.compile("(?<=[0-9一两二三四五六七八九十百千几每哪这那])只(?![是有要能会可不好得在为剩])")
    },
}


def resolve_polyphones(lines: Sequence[str]) -> list[dict[int, str]]:
    """Returns, for each line, a map from the offset of each polyphone to its reading."""
    resolved: list[dict[int, str]] = [{} for _ in lines]
    chunks = [(index, *chunk) for index, line in enumerate(lines) for chunk in _split_chunks(line)]
    chunks.sort(key=lambda chunk: len(chunk[1]))
    for start in range(0, len(chunks), _BATCH_SIZE):
        batch = chunks[start : start + _BATCH_SIZE]
        batch_log_probs = iter(_compute_log_probs([(text, list(offsets)) for _, text, offsets in batch]))
        for index, text, offsets in batch:
            for (position, offset), log_probs in zip(
                offsets.items(), islice(batch_log_probs, len(offsets)), strict=True
            ):
                resolved[index][offset] = _select_reading(
                    get_readings(lines[index][offset]), text, position, log_probs
                )
    return resolved


def _split_chunks(line: str) -> Iterator[tuple[str, dict[int, int]]]:
    """Yields each simplified chunk with polyphones, and a map from their chunk positions to line offsets."""
    # Transcripts often have spaces between words; the model's training text had none.
    offsets = [offset for offset, character in enumerate(line) if not character.isspace()]
    for chunk in _CHUNK.finditer("".join(line.split())):
        start = chunk.start()
        if polyphones := {
            i: offsets[start + i] for i, char in enumerate(chunk[0]) if len(get_readings(char)) > 1
        }:
            yield convert_to_simplified(chunk[0]), polyphones


def _select_reading(readings: Sequence[str], text: str, position: int, log_probs: np.ndarray) -> str:
    phrase_match, is_unambiguous = find_phrase_reading(text, position)
    # The training set has few sentences per character, so it covers few words of a frequent character.
    if phrase_match and is_unambiguous and phrase_match in readings and is_frequent(text[position]):
        return phrase_match
    for reading, pattern in _GRAMMAR_RULES.get(text[position], {}).items():
        if reading in readings and pattern.match(text, position):
            return reading
    class_ids = _get_class_ids()
    scores = {reading: log_probs.item(class_ids[reading]) for reading in readings if reading in class_ids}
    if max(scores.values(), default=-np.inf) < _MIN_LOG_PROB:
        scores = dict.fromkeys(readings, 0.0)
    bonus = _PHRASE_BONUS if is_unambiguous else _CONFLICTING_PHRASE_BONUS
    return max(scores, key=lambda reading: scores[reading] + bonus * (reading == phrase_match))


@cache
def _get_class_ids() -> dict[str, int]:
    return {reading.replace("u:", "v"): index for index, reading in get_g2pm().idx2class.items()}


def _compute_log_probs(chunks: Sequence[tuple[str, list[int]]]) -> np.ndarray:
    """Runs the BiLSTM on (text, polyphone positions) pairs. Returns [positions, classes]."""
    model, ids = get_g2pm(), get_g2pm().char2idx
    sequences = [
        [ids.get(char, ids[UNK_TOKEN]) for char in BOS_TOKEN + text + EOS_TOKEN] for text, _ in chunks
    ]
    index, from_start, from_end = np.array(
        [
            (i, position + 1, len(text) - position)
            for i, (text, positions) in enumerate(chunks)
            for position in positions
        ]
    ).T
    forward = _run_lstm(sequences, model.fw_lstm_cell)[from_start, index]
    backward = _run_lstm([sequence[::-1] for sequence in sequences], model.bw_lstm_cell)[from_end, index]
    logits = model.fc_layer(np.hstack([forward, backward]))
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _run_lstm(sequences: Sequence[list[int]], cell: Callable) -> np.ndarray:
    """Returns [steps, batch, hidden]. Sequences are right-padded, so padding affects no valid state."""
    ids = np.zeros((max(map(len, sequences)), len(sequences)), int)
    for i, sequence in enumerate(sequences):
        ids[: len(sequence), i] = sequence
    zeros = np.zeros((len(sequences), get_g2pm().weight_hh.shape[1]), np.float32)
    state, outputs = (zeros, zeros), []
    for step in ids:
        state = cell(get_g2pm().embeddings[step], state)
        outputs.append(state[0])
    return np.stack(outputs)
