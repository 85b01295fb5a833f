"""Caches the context-free pronunciation of each spelling."""

from collections.abc import Callable, Sequence

from sonant.g2p.lexicon import Lexicon
from sonant.g2p.words import Phones, Source, Word
from sonant.text.scanner import Token

# The normalised word, its phones and their source.
WordEntry = tuple[str, Phones, Source]

_MAX_CACHE_SIZE = 500_000


def make_letter_entry(word: str) -> WordEntry:
    return word, tuple(word), "letters"


class PronunciationCache:
    def __init__(self, pronounce: Callable[[Sequence[str]], list[WordEntry]], lexicon: Lexicon) -> None:
        """`pronounce` receives the uncached words in one batch, without punctuation and symbols."""
        self._pronounce = pronounce
        self._lexicon = lexicon
        self._cache: dict[str, WordEntry] = {}

    def convert(self, lines: Sequence[Sequence[Token]]) -> list[list[Word]]:
        """Returns one `Word` per token."""
        # A full cache is replaced, not cleared, so that a concurrent call keeps its entries.
        cache = self._cache = self._cache if len(self._cache) < _MAX_CACHE_SIZE else {}
        if uncached := {text: kind for line in lines for text, _, _, kind in line if text not in cache}:
            spoken = [text for text, kind in uncached.items() if kind in ("word", "letter")]
            cache.update(zip(spoken, self._pronounce(spoken), strict=True))
            cache.update(
                (text, self._make_symbol_entry(text, uncached[text]))
                for text in uncached
                if text not in cache
            )
        new_tuple = tuple.__new__  # Twice as fast as calling Word.
        return [
            [
                new_tuple(Word, (word, start, end, phones, source))
                for text, start, end, _ in line
                for word, phones, source in [cache[text]]
            ]
            for line in lines
        ]

    def _make_symbol_entry(self, text: str, kind: str) -> WordEntry:
        if kind == "mark":
            return text, (text,), "punctuation"
        symbol = text.lower()
        return symbol, self._lexicon.get(symbol) or (symbol,), "symbol"
