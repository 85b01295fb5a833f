"""English G2P: a cached context-free lookup, followed by context rules and heteronym resolution."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from sonant.g2p import initialisms, suffixes
from sonant.g2p.cache import PronunciationCache, WordEntry, make_letter_entry
from sonant.g2p.lexicon import Lexicon, find_nearest_pronunciation, get_cmudict
from sonant.g2p.seq2seq import predict_phones
from sonant.g2p.settings import G2PSettings
from sonant.g2p.words import Phones, Source, Word
from sonant.text.scanner import Token

if TYPE_CHECKING:
    from sonant.g2p.heteronyms.base import Resolver

_ENGLISH_WORD = re.compile("'*[a-z][a-z']*")
_GREEK_LETTER = re.compile("[α-ω]")
_REPEATED_LETTER = re.compile(r"([a-z])\1\1+")
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")
_SHORT_INITIALISM = re.compile("[A-Z]{1,2}(?:'s)?")
# Spellings distinguished only by an accent, apostrophe or hyphen that the normaliser removes.
_SPELLING_VARIANTS = {
    "résumé": "R EH1 Z AH0 M EY2",
    "resumé": "R EH1 Z AH0 M EY2",
    "exposé": "EH2 K S P OW0 Z EY1",
    "rosé": "R OW0 Z EY1",
    "pâté": "P AA0 T EY1",
    "re-": "R IY0",
    "'em": "AH0 M",
    "'n'": "AH0 N",
}
_WORDS_WITH_VARIANTS = frozenset({"resume", "expose", "rose", "pate", "re", "em", "n"})


class EnglishG2P:
    def __init__(self, lexicon: Lexicon, settings: G2PSettings) -> None:
        self._lexicon = lexicon
        self._settings = settings
        self._cache = PronunciationCache(self._pronounce_isolated, lexicon)
        # Spellings whose pronunciation depends on context: in an uppercase line, and in any other line.
        self._contextual_uppercase: set[str] = set()
        self._contextual_words: set[str] = set()

    def __call__(self, lines: Sequence[str], tokens: Sequence[list[Token]]) -> list[list[Word]]:
        words = self._cache.convert(tokens)
        heteronyms = {
            index: positions
            for index, line in enumerate(lines)
            if (positions := list(self._apply_context_rules(line, tokens[index], words[index])))
        }
        if heteronyms and self._resolver:
            self._resolve_heteronyms(self._resolver, lines, words, heteronyms)
        return words

    @cached_property
    def _resolver(self) -> "Resolver | None":
        if self._settings.heteronyms == "off":
            return None
        from sonant.g2p.heteronyms.resolver import load_resolver

        return load_resolver(self._settings.heteronyms, self._settings.heteronym_model)

    def _is_heteronym(self, word: str) -> bool:
        stem = _strip_possessive(word)
        is_known = self._resolver is not None and stem in self._resolver.words
        return is_known and not (self._lexicon.is_unambiguous(word) or self._lexicon.is_unambiguous(stem))

    def _pronounce_isolated(self, spellings: Sequence[str]) -> list[WordEntry]:
        words = [text.lower() for text in spellings]
        found = {word: self._lookup_word(word) for word in set(words)}
        unknown = [word for word, entry in found.items() if entry is None]
        predicted = self._predict_oov(unknown) if unknown else {}
        entries = [
            found[word] or self._pronounce_camel_case(text) or predicted[word]
            for text, word in zip(spellings, words, strict=True)
        ]
        for text, (word, _, source) in zip(spellings, entries, strict=True):
            if source == "letters" or self._lexicon.is_unambiguous(word) or not word.isascii():
                continue
            if word == "a" or word in _WORDS_WITH_VARIANTS or self._is_heteronym(word):
                self._contextual_uppercase.add(text)
                self._contextual_words.add(text)
            elif initialisms.UPPERCASE_WORD.fullmatch(text):
                self._contextual_words.add(text)
        return entries

    def _lookup_word(self, word: str) -> WordEntry | None:
        """Returns None for an out-of-vocabulary (OOV) word."""
        if self._settings.ambiguous == "letters" and self._is_ambiguous(word):
            return make_letter_entry(word)
        if phones := self._lexicon.get(word):
            return word, phones, "lexicon"
        if (phones := get_cmudict().get(word)) and not self._has_overridden_stem(word, phones):
            return word, phones, "dictionary"
        if not _ENGLISH_WORD.fullmatch(word):
            return _pronounce_non_latin(word)
        for source in (self._lexicon, get_cmudict()):
            for stem, suffix in suffixes.split_suffixes(word):
                if phones := source.get(stem):
                    return word, suffixes.add_suffix(phones, suffix), "ending"
        if _REPEATED_LETTER.search(word) and (phones := _lookup_elongated(word)):
            return word, phones, "dictionary"
        return None

    def _pronounce_camel_case(self, text: str) -> WordEntry | None:
        """Splits an OOV word at its inner capitals: `OpenAI`, `PyTorch`."""
        parts = _CAMEL_CASE_BOUNDARY.split(text)
        if len(parts) == 1 or self._settings.unknown == "letters":
            return None
        phones: list[str] = []
        for part, (word, part_phones, source) in zip(parts, self._pronounce_isolated(parts), strict=True):
            if source == "letters":
                return None
            stem = _strip_possessive(word)
            is_initialism = _SHORT_INITIALISM.fullmatch(part) and not self._lexicon.get(stem)
            phones += _add_possessive(word, initialisms.spell_out(stem)) if is_initialism else part_phones
        return text.lower(), tuple(phones), "guess"

    def _has_overridden_stem(self, word: str, phones: Phones) -> bool:
        """A lexicon entry for "tomato" applies to "tomatoes", but one for "doe" does not apply to "does"."""
        if not self._lexicon:
            return False
        stems = [
            (stem, get_cmudict().get(stem))
            for stem, _ in suffixes.split_suffixes(word)
            if self._lexicon.get(stem)
        ]
        return any(
            word == f"{stem}'s" or (default and phones[: len(default)] == default) for stem, default in stems
        )

    def _is_ambiguous(self, word: str) -> bool:
        for form in (word, *(stem for stem, _ in suffixes.split_suffixes(word))):
            for source in (self._lexicon, get_cmudict()):
                if source.get(form):
                    return word.isascii() and (source.is_ambiguous(form) or self._is_heteronym(word))
        return False

    def _predict_oov(self, words: Sequence[str]) -> Mapping[str, WordEntry]:
        if self._settings.unknown == "letters":
            return {word: make_letter_entry(word) for word in words}
        stems = {word: _strip_possessive(word).replace("'", "") for word in words}
        spelled_out = {
            stem: initialisms.spell_out(stem)
            for stem in stems.values()
            if initialisms.is_unpronounceable(stem)
        }
        phones = spelled_out | predict_phones(stem for stem in stems.values() if stem not in spelled_out)
        return {
            word: (word, _add_possessive(word, phones[stem]), "spelt" if stem in spelled_out else "guess")
            for word, stem in stems.items()
        }

    def _apply_context_rules(self, text: str, tokens: list[Token], words: list[Word]) -> Iterator[int]:
        """Updates context-dependent `words` in place, and yields the positions of the heteronyms."""
        is_uppercase = initialisms.is_uppercase_line(text)
        contextual_words = self._contextual_uppercase if is_uppercase else self._contextual_words
        if not (positions := [i for i, token in enumerate(tokens) if token[0] in contextual_words]):
            return
        line = initialisms.TokenizedLine(text, tokens, has_case=not (is_uppercase or text.islower()))
        for position in positions:
            word = words[position]
            if entry := self._pronounce_in_context(line, position):
                words[position] = self._replace_phones(word, *entry)
            elif self._is_heteronym(word.text):
                start, end = _get_stem_span(word)
                if text[start:end].lower() == _strip_possessive(word.text):
                    yield position

    def _pronounce_in_context(
        self, line: initialisms.TokenizedLine, position: int
    ) -> tuple[Phones, Source] | None:
        text, start, end, _ = line.tokens[position]
        if text in ("a", "A"):
            return (initialisms.spell_out("a"), "spelt") if initialisms.is_letter_a(line, position) else None
        if text.lower() in _WORDS_WITH_VARIANTS and (phones := _lookup_variant(line.text, start, end)):
            return phones, "dictionary"
        if line.has_case and (match := initialisms.UPPERCASE_WORD.fullmatch(text)):
            letters = match[1].lower()
            if not self._lexicon.is_unambiguous(letters) and initialisms.is_initialism(
                letters, line, position
            ):
                return initialisms.spell_out(letters, "s" if match[2] else ""), "spelt"
        return None

    def _resolve_heteronyms(
        self,
        resolver: "Resolver",
        lines: Sequence[str],
        words: list[list[Word]],
        positions: Mapping[int, list[int]],
    ) -> None:
        spans = [
            [_get_stem_span(words[index][position]) for position in positions[index]] for index in positions
        ]
        resolved = resolver.resolve([lines[index] for index in positions], spans)
        for index, stems in zip(positions, resolved, strict=True):
            for position, stem in zip(positions[index], stems, strict=True):
                word = words[index][position]
                words[index][position] = self._replace_phones(
                    word, _add_possessive(word.text, stem), "heteronym"
                )

    def _replace_phones(self, word: Word, phones: Phones, source: Source) -> Word:
        """Returns `word` with `phones`, or with its nearest lexicon entry if it has any."""
        if lexicon_entries := self._get_lexicon_entries(word.text):
            phones, source = find_nearest_pronunciation(phones, lexicon_entries), "lexicon"
        return Word(word.text, word.start, word.end, phones, source)

    def _get_lexicon_entries(self, word: str) -> Sequence[Phones]:
        return self._lexicon.get_pronunciations(word) or [
            _add_possessive(word, stem) for stem in self._lexicon.get_pronunciations(_strip_possessive(word))
        ]


def _pronounce_non_latin(word: str) -> WordEntry:
    """A single Greek letter is pronounced by its name; other words fall back to graphemes."""
    name = unicodedata.name(word).split()[-1].lower() if _GREEK_LETTER.fullmatch(word) else ""
    phones = get_cmudict().get(name.replace("lamda", "lambda"))
    return (word, phones, "spelt") if phones else make_letter_entry(word)


def _lookup_elongated(word: str) -> Phones | None:
    """Looks up "hmmmm" or "sooo" with the repeated letter collapsed."""
    doubled, single = _REPEATED_LETTER.sub(r"\1\1", word), _REPEATED_LETTER.sub(r"\1", word)
    return get_cmudict().get(doubled) or get_cmudict().get(single)


def _lookup_variant(line: str, start: int, end: int) -> Phones | None:
    for before, after in ((0, 0), (0, 1), (1, 0), (1, 1)):
        variant = line[start - before : end + after].lower().replace("’", "'")
        if phones := _SPELLING_VARIANTS.get(unicodedata.normalize("NFC", variant)):
            return tuple(phones.split())
    return None


def _strip_possessive(word: str) -> str:
    return word.removesuffix("'s") or word


def _get_stem_span(word: Word) -> tuple[int, int]:
    return word.start, word.start + len(_strip_possessive(word.text))


def _add_possessive(word: str, stem: Phones) -> Phones:
    return suffixes.add_suffix(stem, "s") if word.endswith("'s") else stem
