"""Converts written sentences to CTC labels, and records which written word each label belongs to."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex

from sonant.errors import SonantError
from sonant.text.characters import UNSPACED_SCRIPTS, fold_characters
from sonant.text.languages import SYMBOL_PATTERN
from sonant.text.normalizer import Normalizer
from sonant.text.vocabulary import WORD_START, Vocabulary

BLANK = 0

WILDCARD = 1
"""The label of characters that the vocabulary lacks, such as digits. It matches any speech."""

_NON_SPEECH = regex.compile(rf"^{WORD_START}?(?:{SYMBOL_PATTERN})$|[\p{{P}}{WORD_START}]")
_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_BRACKETS_TO_SPACES = str.maketrans("[]<>", "    ")
# A leading timestamp, number or speaker label, or bracketed text. Such text may or may not be spoken.
_ANNOTATION = regex.compile(
    r"^[^\p{L}]*(?:(?:[^\s:：,，]{1,20} ){0,4}[^\s:：,，]{1,20} ?(?::(?!\S)|：))?"
    r"|\[[^\[\]]*\]|[(（][^()（）]*[)）]|<[^<>]*>|【[^【】]*】"
)
_OPENING_PUNCTUATION = regex.compile(r"(?r)(?<=\s)[^\s\w]*|[\p{Ps}\p{Pi}]*")

WORD_DTYPE = np.dtype(
    [
        ("sentence", "i4"),
        ("start", "i4"),  # character offsets in the sentence, including adjacent punctuation
        ("end", "i4"),
        ("first_label", "i4"),
        ("letter_count", "i4"),  # of the spoken form, without wildcards
        ("has_wildcard", "?"),
        ("is_annotation", "?"),
    ]
)


class Targets(NamedTuple):
    sentences: Sequence[str]
    labels: np.ndarray
    words: np.ndarray
    """`WORD_DTYPE`. Each word has at least one label."""


class _SpokenToken(NamedTuple):
    label: int
    letter_count: int
    start: int
    end: int


class TargetEncoder:
    """Tokens that differ only in case, punctuation or a word-start marker share a label.

    Word separators, punctuation and noise symbols are blank, so a transcript need not agree with them.
    """

    def __init__(self, vocabulary: Vocabulary, lang: str) -> None:
        self._vocabulary, self._normalizer = vocabulary, Normalizer(lang)
        keys = [self._normalizer.lower(_NON_SPEECH.sub("", piece)) for piece in vocabulary.pieces]
        keys[vocabulary.unknown_id] = "�"
        labels = {key: label for label, key in enumerate(dict.fromkeys(["", "�", *keys]))}
        self.token_labels = np.array([labels[key] for key in keys], np.int32)
        """The label of each token id."""
        self._key_lengths = list(map(len, keys))
        letters = _NON_SPEECH.sub("", "".join(piece for piece in vocabulary.pieces if "<" not in piece))
        self._has_upper_case = letters != letters.lower()

    def encode(self, sentences: Sequence[str]) -> Targets:
        labels: list[int] = []
        words = [np.empty(0, WORD_DTYPE)]
        wildcard_letter_count = 0
        for index, sentence in enumerate(sentences):
            groups = _group_written_words(sentence, list(self._iter_tokens(sentence)))
            is_annotation = np.zeros(len(sentence), bool)
            for match in _ANNOTATION.finditer(sentence):
                is_annotation[match.start() : match.end()] = True
            starts = [_find_word_start(sentence, group[0].start) for group in groups[1:]]
            rows = []
            for group, start, end in zip(groups, [0, *starts], [*starts, len(sentence)], strict=False):
                letter_count = sum(token.letter_count for token in group if token.label != WILDCARD)
                wildcard_count = sum(token.letter_count for token in group) - letter_count
                wildcard_letter_count += wildcard_count
                flags = wildcard_count > 0, is_annotation[group[0].start]
                rows.append((index, start, end, len(labels), letter_count, *flags))
                labels += (
                    token.label
                    for position, token in enumerate(group)
                    if not (position and token.label == group[position - 1].label == WILDCARD)
                )
            words.append(np.array(rows, WORD_DTYPE))
        targets = Targets(sentences, np.array(labels, np.int32), np.concatenate(words))
        if not labels:
            raise SonantError("the transcript has no words")
        if wildcard_letter_count > targets.words["letter_count"].sum():
            raise SonantError(
                "the model's vocabulary lacks most characters of the transcript; "
                "use a CTC model for the transcript's language"
            )
        return targets

    def _iter_tokens(self, sentence: str) -> Iterator[_SpokenToken]:
        for text, spans in self._split_spoken_words(sentence):
            ids = [i for i in self._encode_word(text) if self._key_lengths[i]]
            lengths = [self._key_lengths[i] for i in ids]
            # Byte pieces and unknown runs differ in length from their text, so the offsets are scaled.
            offsets = [total * len(spans) // max(1, sum(lengths)) for total in accumulate(lengths, initial=0)]
            for i, first, end in zip(ids, offsets, offsets[1:], strict=False):
                start, stop = spans[first][0], spans[max(first, end - 1)][1]
                yield _SpokenToken(int(self.token_labels[i]), max(end - first, 1), start, stop)

    def _split_spoken_words(self, sentence: str) -> list[tuple[str, list[tuple[int, int]]]]:
        """Return each spoken word, or run of an unspaced script, with the written span of each character."""
        words: list[tuple[str, list[tuple[int, int]]]] = []
        for text, start, end, kind in self._normalizer.tokenize(sentence.translate(_BRACKETS_TO_SPACES)):
            if kind == "mark":
                continue
            is_unspaced = not text.isascii() and bool(_UNSPACED.match(text))
            spans = [(start, end)] * len(text)
            if is_unspaced and len(text) == end - start:
                spans = [(offset, offset + 1) for offset in range(start, end)]
            if is_unspaced and words and _UNSPACED.match(words[-1][0][-1]):
                previous_text, previous_spans = words.pop()
                previous_spans += spans
                text, spans = previous_text + text, previous_spans
            words.append((text, spans))
        return words

    def _encode_word(self, word: str) -> list[int]:
        """Encode the first spelling that the vocabulary covers, or else the one that it covers best."""
        lower, unknown_id = self._normalizer.lower(word), self._vocabulary.unknown_id
        spellings = [word, lower, word.upper()] if self._has_upper_case else [lower]
        if not word.isascii():
            spellings += [fold_characters(spelling, strip_accents=True)[0] for spelling in spellings]
        return min(map(self._vocabulary.encode, spellings), key=lambda ids: ids.count(unknown_id))


def _group_written_words(sentence: str, tokens: list[_SpokenToken]) -> list[list[_SpokenToken]]:
    """A written word ends at a space or, in an unspaced script, after each token."""
    groups: list[list[_SpokenToken]] = []
    for token in tokens:
        end = groups[-1][-1].end if groups else 0
        is_separate = token.start >= end and (
            " " in sentence[end : token.start]
            or (
                _UNSPACED.search(sentence[end - 1] + sentence[token.start])
                and not regex.match(r"\p{M}", sentence[token.start])
            )
        )
        if is_separate or not groups:
            groups.append([])
        groups[-1].append(token)
    return groups


def _find_word_start(sentence: str, offset: int) -> int:
    return _OPENING_PUNCTUATION.match(sentence, 0, offset).start()
