"""Mandarin G2P: an initial and a toned final for each character."""

from collections.abc import Sequence

from sonant.g2p.cache import WordEntry, make_letter_entry
from sonant.g2p.english import EnglishG2P
from sonant.g2p.pinyin import get_readings, split_syllable
from sonant.g2p.polyphones import resolve_polyphones
from sonant.g2p.words import Phones, Word
from sonant.text.languages import HAN_CHARACTER
from sonant.text.scanner import Token


class MandarinG2P(EnglishG2P):
    """Words in Latin script (code-switching) are pronounced as English."""

    def __call__(self, lines: Sequence[str], tokens: Sequence[list[Token]]) -> list[list[Word]]:
        words = super().__call__(lines, tokens)
        for line, line_words, polyphones in zip(lines, words, resolve_polyphones(lines), strict=True):
            for position, word in enumerate(line_words):
                if word.start in polyphones and line[word.start] == word.text:
                    syllable = split_syllable(polyphones[word.start])
                    line_words[position] = self._replace_phones(word, syllable, "polyphone")
        return words

    def _lookup_word(self, word: str) -> WordEntry | None:
        if not HAN_CHARACTER.search(word):
            return super()._lookup_word(word)
        if entries := self._get_lexicon_entries(word):
            return word, entries[0], "lexicon"
        readings = get_readings(word)
        return (word, split_syllable(readings[0]), "dictionary") if readings else make_letter_entry(word)

    def _get_lexicon_entries(self, word: str) -> Sequence[Phones]:
        return [
            tuple(phone for syllable in entry for phone in split_syllable(syllable))
            for entry in super()._get_lexicon_entries(word)
        ]
