"""Training labels from pseudo-labels, in which unreliable words are replaced by CTC wildcards."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from sonant.dataset.batch import WILDCARD
from sonant.dataset.settings import LabelSettings
from sonant.models.asr_model import AsrModel
from sonant.text.languages import join_words
from sonant.text.vocabulary import Vocabulary

ConfidentSpans = list[str | None]
"""A transcript as spans of confident words, with None for each low-confidence span."""

WordRecords = Sequence[dict[str, Any]]
"""A cell of the pseudo-label table's `words`."""


def encode_pseudo_labels(
    table: pd.DataFrame, model: AsrModel, keep_fraction: float, lang: str, settings: LabelSettings | None
) -> pd.DataFrame:
    """Add the training columns of `labels.parquet` to the rows of `table` that have a confident word.

    A word that `model` cannot spell is not confident. Without `settings`, the phoneme labels are empty.
    """
    confidences = [word["confidence"] for words in table["words"] for word in words]
    threshold, tokens = float(np.quantile(confidences or [0], 1 - keep_fraction)), model.tokens
    is_spellable = cache(lambda word: tokens.unknown_id not in tokens.encode(word))
    spans = [_split_by_confidence(words, threshold, is_spellable) for words in table["words"]]
    phones = [np.empty(0, int)] * len(spans)
    if settings and model.phones:
        phones = _encode_phones(spans, model.phones, lang, settings)
    table = table.assign(
        transcribed=True,
        tokens=[_encode_spans(line, tokens) for line in spans],
        phones=phones,
        target_tokens=[np.array(tokens.encode(text), int) for text in table["text"]],
        lang=lang,
        target_lang=lang,
    )
    return table[np.array([any(line) for line in spans], bool)]


def _split_by_confidence(
    words: WordRecords, threshold: float, is_spellable: Callable[[str], bool]
) -> ConfidentSpans:
    groups = groupby(words, lambda word: word["confidence"] >= threshold and is_spellable(word["word"]))
    return [join_words(word["word"] for word in group) if is_kept else None for is_kept, group in groups]


def _encode_phones(
    spans: list[ConfidentSpans], phones: Vocabulary, lang: str, settings: LabelSettings
) -> list[np.ndarray]:
    # Imported lazily: it loads the G2P dictionaries, which no other training code needs.
    from sonant.dataset.labels import phonemize_lines

    phrases = [span for line in spans for span in line if span]
    phonemes = dict(zip(phrases, phonemize_lines(phrases, [lang] * len(phrases), settings)[0], strict=True))
    return [_encode_spans([span and phonemes[span] for span in line], phones) for line in spans]


def _encode_spans(spans: ConfidentSpans, vocabulary: Vocabulary) -> np.ndarray:
    """Returns an empty label if all spans are empty, as for a language without G2P."""
    ids = [i for span in spans for i in (vocabulary.encode(span) if span else [WILDCARD])]
    return np.array(ids if any(spans) else [], int)
