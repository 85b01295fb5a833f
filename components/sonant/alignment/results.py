"""The sentences and words of an alignment, as `sonant align` writes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sonant.alignment.confidence import WordAlignment


@dataclass(frozen=True, slots=True)
class AlignedWord:
    word: str
    """As written, with its punctuation."""
    start_s: float | None
    """None if the word was not spoken."""
    end_s: float | None
    confidence: float


@dataclass(frozen=True, slots=True)
class AlignedSentence:
    text: str
    start_s: float | None
    """None if the sentence was not spoken; `words` is then empty."""
    end_s: float | None
    confidence: float
    words: tuple[AlignedWord, ...]


def iter_aligned_sentences(alignment: WordAlignment) -> Iterator[AlignedSentence]:
    sentences, _, words = alignment.targets
    offsets = words["sentence"].searchsorted(np.arange(len(sentences) + 1)).tolist()
    confidences = alignment.sentence_confidences.round(3).tolist()
    for text, confidence, (first, end) in zip(sentences, confidences, pairwise(offsets), strict=True):
        aligned = tuple(_make_word(alignment, text, index) for index in range(first, end))
        if spoken := [word for word in aligned if word.start_s is not None]:
            yield AlignedSentence(text, spoken[0].start_s, spoken[-1].end_s, confidence, aligned)
        else:
            yield AlignedSentence(text, None, None, confidence, ())


def _make_word(alignment: WordAlignment, sentence: str, index: int) -> AlignedWord:
    word = alignment.targets.words[index]
    text = sentence[word["start"] : word["end"]].strip()
    if not alignment.is_spoken[index]:
        return AlignedWord(text, None, None, 0.0)
    start_s, end_s = (round(float(times_s[index]), 2) for times_s in (alignment.starts_s, alignment.ends_s))
    return AlignedWord(text, start_s, end_s, round(float(alignment.confidences[index]), 3))
