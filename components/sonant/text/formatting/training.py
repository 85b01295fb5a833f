"""Trains the punctuation and case tagger on written text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from sonant.text.formatting.encoder import WINDOW_WORDS
from sonant.text.formatting.network import EncoderBranch, PretrainedEncoder, TaggerNetwork
from sonant.text.formatting.tagger import UNKNOWN_ID, Tagger, TaggerConfig, get_suffix_token
from sonant.text.formatting.training_data import (
    Passage,
    count_forms,
    count_punctuated_words,
    select_irregular_forms,
    select_marks,
)
from sonant.utils.console import create_progress_bar

MIN_TRAINING_WORDS = 200

_MIN_STEPS, _WEIGHT_DECAY, _ENCODER_LEARNING_RATE = 100, 0.1, 3e-4
# Rarer words share their suffix's embedding, which trains it for unknown words.
_MIN_COUNT, _MAX_EMBEDDING_COUNT = 4, 10_000
# Added to the case logit of a word that has no embedding of its own, for its case in the training text.
_RARE_WORD_CASE_BIAS = 3.0
_IGNORED = -100


class _Schedule(NamedTuple):
    batch_size: int
    sequence_length: int
    max_steps_per_epoch: int
    warmup_steps: int
    learning_rate: float


_LSTM_SCHEDULE = _Schedule(16, 48, 1500, 20, 6e-3)
# A word costs about 15 times as much with the encoder, so an epoch has at most 100,000 words.
_ENCODER_SCHEDULE = _Schedule(6, WINDOW_WORDS, 260, 50, 3e-3)


class WordVectors(NamedTuple):
    """Pretrained vectors, which generalise the tagger to words that the training text lacks."""

    words: Sequence[str]
    vectors: np.ndarray  # [words, dim], with unit variance


def train_tagger(
    passages: Sequence[Passage],
    epochs: int,
    pretrained: WordVectors | None = None,
    encoder: PretrainedEncoder | None = None,
) -> Tagger | None:
    """Return None if `passages` has fewer than `MIN_TRAINING_WORDS` punctuated words. Deterministic."""
    word_counts = count_punctuated_words(passages)
    if word_counts.total() < MIN_TRAINING_WORDS:
        return None
    counts = Counter(word.word for passage in passages for word in passage.words)
    pretrained = pretrained or WordVectors([], np.zeros((0, 1), np.float32))
    suffixes = _select_frequent(Counter(map(get_suffix_token, counts)))
    # Ids below the number of trained embeddings are their indices.
    trained = ["<unknown>", *suffixes, *_select_frequent(counts)]
    vocabulary = list(dict.fromkeys([*trained, *counts, *pretrained.words]))
    ids = {word: index for index, word in enumerate(vocabulary)}
    embedding_ids = np.array(
        [
            (index * (index < len(trained)), ids.get(get_suffix_token(word.removeprefix("##")), UNKNOWN_ID))
            for word, index in ids.items()
        ]
    )
    embedding_ids[: len(suffixes) + 1, 0] = UNKNOWN_ID
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        branch = EncoderBranch(encoder, vocabulary) if encoder else None
        network = TaggerNetwork(embedding_ids, _select_vectors(vocabulary, pretrained), branch)
        _fit_network(network, [_encode_passage(passage, ids) for passage in passages], epochs)

    forms, case_bias = count_forms(passages), np.zeros(len(vocabulary), np.float32)
    for word, form_counts in forms.items():
        if ids[word] >= len(trained):
            case_bias[ids[word]] = _RARE_WORD_CASE_BIAS * (1 - 2 * form_counts[word] / form_counts.total())
    if not any(passage.is_cased for passage in passages):
        case_bias[:] = -np.inf
    config = TaggerConfig(
        format_version=2 if encoder else 1,
        languages=[lang for lang, _ in word_counts.most_common()],
        vocabulary=vocabulary,
        forms=select_irregular_forms(forms),
        marks=select_marks(passages),
        encoder=encoder.config if encoder else None,
    )
    return Tagger(config, network.export_weights() | {"case_bias": case_bias})


def _select_frequent(counts: Counter[str]) -> list[str]:
    return [token for token, count in counts.most_common(_MAX_EMBEDDING_COUNT) if count >= _MIN_COUNT]


def _select_vectors(vocabulary: list[str], pretrained: WordVectors) -> np.ndarray:
    """A word with an apostrophe falls back to its stem, and an unknown word to zeros."""
    rows = {word: row for row, word in enumerate(pretrained.words)}
    vectors = np.pad(pretrained.vectors, ((0, 1), (0, 0)))
    return vectors[[rows.get(word, rows.get(word.partition("'")[0], -1)) for word in vocabulary]]


def _encode_passage(passage: Passage, ids: dict[str, int]) -> np.ndarray:
    """Return [words, 4]: the id, the punctuation label, the case label and whether a sentence starts."""
    return np.array(
        [
            (
                ids[word.word],
                word.punctuation if passage.is_punctuated else _IGNORED,
                word.is_capitalized if passage.is_cased and not word.is_initial else _IGNORED,
                word.is_initial,
            )
            for word in passage.words
        ]
    )


def _iter_batches(passages: list[np.ndarray], schedule: _Schedule) -> Iterator[torch.Tensor]:
    """Yield [batch, words, 4]. Passages are joined in a new order in each epoch, for new sentence pairs."""
    generator, length = np.random.default_rng(0), schedule.sequence_length
    while True:
        stream = np.concatenate([passages[index] for index in generator.permutation(len(passages))])
        starts = np.arange(0, len(stream), length)
        # Like a transcript, a sequence starts with a sentence where one is near.
        sentence_starts = np.flatnonzero(stream[:, 3])
        previous = sentence_starts[np.searchsorted(sentence_starts, starts, side="right") - 1]
        starts = generator.permutation(np.where(starts - previous < length // 4, previous, starts))
        for batch in np.array_split(starts, max(len(starts) // schedule.batch_size, 1)):
            yield torch.from_numpy(stream[(batch[:, None] + np.arange(length)) % len(stream)])


def _fit_network(network: TaggerNetwork, passages: list[np.ndarray], epochs: int) -> None:
    schedule = _ENCODER_SCHEDULE if network.encoder else _LSTM_SCHEDULE
    batch_count = sum(map(len, passages)) // (schedule.batch_size * schedule.sequence_length)
    step_count = max(epochs * min(batch_count, schedule.max_steps_per_epoch), _MIN_STEPS)
    pretrained = dict.fromkeys(network.encoder.bert.parameters() if network.encoder else ())
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in network.parameters() if parameter not in pretrained]},
        {"params": list(pretrained), "lr": _ENCODER_LEARNING_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, schedule.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / schedule.warmup_steps, 1 - step / step_count)
    )
    batches = _iter_batches(passages, schedule)
    with create_progress_bar() as bar:
        for _ in bar.track(range(step_count), description="Learning case and punctuation"):
            ids, punctuation, case, _ = next(batches).unbind(-1)
            logits, is_labeled = network(ids), case != _IGNORED
            loss = functional.cross_entropy(
                logits[..., :-1].flatten(0, 1), punctuation.flatten(), reduction="sum"
            ) + functional.binary_cross_entropy_with_logits(
                logits[..., -1][is_labeled], case[is_labeled].float(), reduction="sum"
            )
            optimizer.zero_grad()
            (loss / ids.numel()).backward()
            optimizer.step()
            scheduler.step()
