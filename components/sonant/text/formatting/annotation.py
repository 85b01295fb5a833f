"""Splits written text into spoken words, each labelled with its case and the punctuation after it."""

from dataclasses import dataclass
from enum import IntEnum

import regex

from sonant.text.normalizer import Normalizer


class Punctuation(IntEnum):
    NONE = 0
    COMMA = 1
    PERIOD = 2
    QUESTION = 3


DEFAULT_MARKS = ("", ",", ".", "?")
"""The written mark of each `Punctuation` class."""

# Marks that can represent their class in the output, by script.
OUTPUT_MARKS = {
    **dict.fromkeys(",，、،፣", Punctuation.COMMA),
    **dict.fromkeys(".。।۔։።", Punctuation.PERIOD),
    **dict.fromkeys("?？؟", Punctuation.QUESTION),
}
_MARK_CLASSES = {
    **OUTPUT_MARKS,
    **dict.fromkeys(";:；：؛", Punctuation.COMMA),
    **dict.fromkeys("!！", Punctuation.PERIOD),
}
_OPENING_MARKS = frozenset("\"'«„([")
_CAPITAL, _CASELESS_LETTER = regex.compile(r"\p{Lu}"), regex.compile(r"\p{Lo}")
_MARK = regex.compile(r"\p{Terminal_Punctuation}(?!\d)")


@dataclass(slots=True)
class AnnotatedWord:
    word: str
    """The spoken form, in lower case."""
    form: str
    """The word in its written case."""
    is_initial: bool
    """Whether it starts a line, sentence or quotation, where a capital says nothing about the word."""
    punctuation: Punctuation = Punctuation.NONE
    mark: str = ""

    @property
    def is_capitalized(self) -> bool:
        return self.form != self.word

    @property
    def ends_sentence(self) -> bool:
        return self.punctuation >= Punctuation.PERIOD


def is_written_text(text: str) -> bool:
    """Whether `text` has capitals or punctuation, and is not all capitals."""
    if text.isupper():  # also true of Chinese text with an acronym
        return bool(_CASELESS_LETTER.search(text) and _MARK.search(text))
    return bool(_CAPITAL.search(text) or _MARK.search(text))


def annotate_text(text: str, normalizer: Normalizer) -> list[AnnotatedWord]:
    """`;` and `:` are labelled as commas and `!` as a period. The period of an abbreviation has no label."""
    words: list[AnnotatedWord] = []
    is_initial, previous_start = True, -1
    for token, start, end, kind in normalizer.tokenize(text):
        if kind == "mark":
            label = _MARK_CLASSES.get(token, Punctuation.NONE)
            if words and label > words[-1].punctuation:
                # The normaliser folds full-width marks, so the original is read from `text`.
                words[-1].punctuation, words[-1].mark = label, text[start:end]
            is_initial |= label >= Punctuation.PERIOD or token in _OPENING_MARKS
        elif kind != "symbol":
            if start != previous_start and text[start].isupper() and token.islower():
                token = token.capitalize()  # `Mr.` is expanded to `mister`
            words.append(AnnotatedWord(normalizer.lower(token), token, is_initial))
            is_initial, previous_start = False, start
    return words
