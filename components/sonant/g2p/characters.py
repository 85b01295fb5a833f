"""Characters as phones, for a language that has no G2P."""

from collections.abc import Callable, Sequence

from sonant.g2p.cache import PronunciationCache, WordEntry
from sonant.g2p.lexicon import Lexicon
from sonant.g2p.words import Word
from sonant.text.scanner import Token


class CharacterG2P:
    def __init__(self, lexicon: Lexicon, lower: Callable[[str], str]) -> None:
        self._lexicon, self._lower = lexicon, lower
        self._cache = PronunciationCache(self._spell_words, lexicon)

    def __call__(self, lines: Sequence[str], tokens: Sequence[list[Token]]) -> list[list[Word]]:
        return self._cache.convert(tokens)

    def _spell_words(self, spellings: Sequence[str]) -> list[WordEntry]:
        return [
            (word, phones, "lexicon")
            if (phones := self._lexicon.get(word))
            else (word, tuple(word.replace("-", "")), "characters")
            for word in map(self._lower, spellings)
        ]
