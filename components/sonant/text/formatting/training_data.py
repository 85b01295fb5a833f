"""Selects the text that can teach case and punctuation, and derives the tagger's lookup tables from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from sonant.text.formatting.annotation import (
    DEFAULT_MARKS,
    OUTPUT_MARKS,
    AnnotatedWord,
    Punctuation,
    annotate_text,
    is_written_text,
)
from sonant.text.formatting.tagger import get_script
from sonant.text.languages import get_base_language
from sonant.text.normalizer import Normalizer

MAX_TRAINING_CHARACTERS = 6_000_000
# A source is punctuated if it has at least this many marks per word, and cased if its capitals per word
# are in this range. Prose has about 0.13 marks and 0.11 capitals.
_MIN_MARK_FRACTION, _MIN_CAPITAL_FRACTION, _MAX_CAPITAL_FRACTION = 0.02, 0.02, 0.7
_SAMPLE_BLOCK_LINES = 50


class TextLine(NamedTuple):
    source: str
    lang: str
    text: str


class Passage(NamedTuple):
    """Consecutive lines of one source, up to a line that ends a sentence."""

    words: list[AnnotatedWord]
    lang: str
    is_punctuated: bool
    is_cased: bool


def build_passages(lines: Iterable[TextLine]) -> list[Passage]:
    """Annotate the written lines. Above `MAX_TRAINING_CHARACTERS`, evenly spaced blocks are sampled."""
    written = [line for line in lines if is_written_text(line.text)]
    step = ceil(sum(len(line.text) for line in written) / MAX_TRAINING_CHARACTERS)
    get_normalizer = cache(Normalizer)
    by_source: dict[tuple[str, str], list[list[AnnotatedWord]]] = defaultdict(list)
    character_count = 0
    for index, (source, lang, text) in enumerate(written):
        if index // _SAMPLE_BLOCK_LINES % step == 0:
            text = text[: max(MAX_TRAINING_CHARACTERS - character_count, 0)]
            character_count += len(text)
            if words := annotate_text(text, get_normalizer(lang)):
                by_source[source, get_base_language(lang)].append(words)
    return [passage for (_, lang), group in by_source.items() for passage in _join_lines(group, lang)]


def _join_lines(lines: list[list[AnnotatedWord]], lang: str) -> list[Passage]:
    words = [word for line in lines for word in line]
    is_punctuated = sum(bool(word.punctuation) for word in words) >= _MIN_MARK_FRACTION * len(words)
    capital_fraction = sum(word.is_capitalized for word in words) / len(words)
    is_cased = _MIN_CAPITAL_FRACTION <= capital_fraction <= _MAX_CAPITAL_FRACTION
    passages: list[Passage] = []
    for line in lines if is_punctuated or is_cased else ():
        if not passages or not is_punctuated or passages[-1].words[-1].ends_sentence:
            passages.append(Passage([], lang, is_punctuated, is_cased))
        passages[-1].words.extend(line)
    return passages


def count_punctuated_words(passages: Sequence[Passage]) -> Counter[str]:
    """Count by language."""
    counts: Counter[str] = Counter()
    for passage in passages:
        counts[passage.lang] += len(passage.words) * passage.is_punctuated
    return counts


def count_forms(passages: Sequence[Passage]) -> dict[str, Counter[str]]:
    """Count each word's written forms, except a capital that only marks the start of a sentence."""
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for passage in passages:
        for word in passage.words if passage.is_cased else ():
            if not (word.is_initial and word.form[1:] == word.word[1:]):
                forms[word.word][word.form] += 1
    return forms


def select_irregular_forms(forms: dict[str, Counter[str]]) -> dict[str, str]:
    """Return the words whose most frequent capitalised form has a capital after its first letter."""
    capitalized = {
        word: next((form for form, _ in counts.most_common() if form != word), word)
        for word, counts in forms.items()
    }
    # A word that is mostly in lower case was written in capitals for emphasis.
    return {
        word: form
        for word, form in capitalized.items()
        if form[1:] != word[1:] and (forms[word][form] > forms[word][word] or forms[word][form] > 2)
    }


def select_marks(passages: Sequence[Passage]) -> dict[str, tuple[str, ...]]:
    """Return the most frequent mark of each class, by script."""
    counts = Counter(
        (get_script(word.word), word.mark)
        for passage in passages
        for word in passage.words
        if word.mark in OUTPUT_MARKS
    )
    marks: dict[str, list[str]] = defaultdict(lambda: list(DEFAULT_MARKS))
    for (script, mark), _ in reversed(counts.most_common()):
        marks[script][Punctuation(OUTPUT_MARKS[mark])] = mark
    return {script: tuple(script_marks) for script, script_marks in marks.items()}
