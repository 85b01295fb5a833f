"""The pronunciation lexicon of an LM's words, consistent with the phoneme head's training labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from sonant.g2p.converter import G2P
from sonant.g2p.phoneme_labels import format_phone_label
from sonant.g2p.settings import G2PSettings
from sonant.lm.language_model import MAX_PHONES_PER_WORD, split_lm_words
from sonant.lm.ngrams import RESERVED_WORDS
from sonant.text.settings import PhoneSettings, TextSettings
from sonant.text.vocabulary import Vocabulary
from sonant.utils.parallel import stream_map

_BATCH_WORDS = 10_000

MAX_CONTEXT_SENTENCES = 2000
"""Sentences sampled to pronounce frequent words in context: in isolation, `a` is read as a letter name."""


def build_pronunciation_table(
    words: list[str],
    texts: Mapping[str, Sequence[str]],
    phones: Vocabulary,
    text_settings: TextSettings,
    g2p_settings: G2PSettings,
    phone_settings: PhoneSettings,
) -> np.ndarray:
    """Return [words, MAX_PHONES_PER_WORD] phone ids, padded with -1.

    `texts` maps each language to its sentences, with the primary language first.
    """
    phones_only = phone_settings.model_copy(
        update={"word_boundaries": False, "pad_with_spaces": False, "silence": False}
    )
    variant_counts: dict[str, Counter[str]] = defaultdict(Counter)
    primary, *others = texts
    for lang in [*others, primary]:
        lines = texts[lang]
        make_g2p = partial(G2P, lang, symbols=text_settings.symbols, characters=True, **dict(g2p_settings))
        for line in make_g2p().convert(lines[:: len(lines) // MAX_CONTEXT_SENTENCES + 1]):
            for word in line:
                variant_counts[word.text][format_phone_label([word], phones_only)] += 1
        lang_words = (
            words[len(RESERVED_WORDS) :]
            if lang == primary
            else (word for line in lines for word in split_lm_words(line))
        )
        remaining = sorted(set(lang_words) - variant_counts.keys())
        batches = (remaining[i : i + _BATCH_WORDS] for i in range(0, len(remaining), _BATCH_WORDS))
        labels = stream_map(
            partial(_pronounce_words, make_g2p, phones_only), batches, "Pronouncing word batches"
        )
        for text, label in zip(remaining, chain.from_iterable(labels), strict=True):
            variant_counts[text][label] += 1

    table = np.full((len(words), MAX_PHONES_PER_WORD), -1, np.int16)
    for row, text in zip(table, words, strict=True):
        ids = phones.encode(variant_counts[text].most_common(1)[0][0]) if text in variant_counts else []
        if len(ids) <= MAX_PHONES_PER_WORD and phones.unknown_id not in ids:
            row[: len(ids)] = ids
    return table


def _pronounce_words(make_g2p: Callable[[], G2P], settings: PhoneSettings, words: list[str]) -> list[str]:
    return [format_phone_label(parts, settings) for parts in make_g2p().convert(words)]
