"""Normalises large text quickly, by caching the result for each word that needs no context."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from sonant.text.languages import join_words
from sonant.text.normalizer import Normalizer
from sonant.text.settings import TextSettings

Value = TypeVar("Value")

_MAX_ENTRIES = 400_000

_MAX_WORD_CHARACTERS = 40  # a longer word is unlikely to recur


class WordCache(dict[str, Value | None]):
    """Maps a whitespace-separated word to `convert(word)`, or to None if `normalizer` needs its context."""

    def __init__(self, normalizer: Normalizer, convert: Callable[[str], Value]) -> None:
        self._normalizer, self._convert = normalizer, convert

    def __missing__(self, word: str) -> Value | None:
        if len(word) > _MAX_WORD_CHARACTERS:
            return None
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[word] = value = self._convert(word) if self._normalizer.is_context_free(word) else None
        return value

    def convert_line(self, line: str) -> list[Value]:
        """Return a value per word, or one for the whole line if any word needs its context."""
        values: list = list(map(self.__getitem__, line.split()))
        return [self._convert(line)] if None in values else values


@cache
def get_cached_normalizer(lang: str, settings: TextSettings) -> Callable[[str], str]:
    """Return a function that is equivalent to `Normalizer(lang, settings)`."""
    normalizer = Normalizer(lang, settings)
    words = WordCache(normalizer, normalizer)
    return lambda line: join_words(filter(None, words.convert_line(line)))
