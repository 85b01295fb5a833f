"""Detects English initialisms and single letters, which are pronounced by their letter names."""

import re
from itertools import takewhile
from typing import NamedTuple

from sonant.g2p.lexicon import get_cmudict
from sonant.g2p.suffixes import add_suffix
from sonant.g2p.words import Phones
from sonant.text import english_words
from sonant.text.languages import HAN_CHARACTER
from sonant.text.scanner import Token

UPPERCASE_WORD = re.compile(r"([A-Z]{2,})('?s)?")

_ONSET = "(?:s?[ptkc][lr]?|[bfg][lr]|dr|[cgkpstwz]h|[cpst]hr|s[lmnw]|[dt]w|[gk]n|wr|[^aeiou])"
_CODA = "(?:[lmnrs]?[^aeiouhjq]|[lnr]?[cst]h|[cfpx][kt]|ff|zz)s?"
_PRONOUNCEABLE = re.compile(
    rf"{_ONSET}?[aeiouy]{{1,2}}(?:(?:{_CODA}{_ONSET}?|[hj])[aeiouy]{{1,2}}){{0,2}}(?:{_CODA})?"
)
_VOWEL = re.compile("[aeiouy]")
_TWO_LETTER_WORDS = re.compile("a[hmnst]|b[ey]|[dgnst]o|[hmw]e|hi|i[fns]|my|o[fhknr]|up")
# Initialisms that CMUdict lists as regular words.
_INITIALISMS = re.compile("who|ira|eta|doa|dod|doe|ais|ips|cad|afl|ada|api|ide|iso|los|ups|sos|dui|diy|uae")
_NEVER_AFTER_ARTICLE = frozenset({"is", "was", "are", "has", "or", "of", "to", "through"})
_NUMBER_WORDS = frozenset(
    {"oh", *(english_words.spell_cardinal(value) for value in (*range(20), *range(20, 100, 10)))}
)
_LOOKAHEAD_TOKENS = 4


class TokenizedLine(NamedTuple):
    text: str
    tokens: list[Token]
    has_case: bool
    """False for a line that is all uppercase or all lowercase, as transcripts often are."""

    def get_words(self, first: int, last: int) -> list[str]:
        return [token[0] for token in self.tokens[max(0, first) : max(0, last + 1)]]


def spell_out(letters: str, suffix: str = "") -> Phones:
    return add_suffix(
        tuple(phone for letter in letters for phone in get_cmudict().get(f"{letter}.") or ()), suffix
    )


def is_uppercase_line(line: str) -> bool:
    """Case is uninformative in an uppercase line, unless the line contains Han characters."""
    return line.isupper() and (line.isascii() or not HAN_CHARACTER.search(line))


def is_unpronounceable(word: str) -> bool:
    """Whether an out-of-vocabulary word is spelled out regardless of case: `nhs`, `gpu`."""
    return not _VOWEL.search(word) or (len(word) <= 3 and not _PRONOUNCEABLE.fullmatch(word))


def is_initialism(letters: str, line: TokenizedLine, position: int) -> bool:
    """Whether an uppercase word in a mixed-case line is spelled out: `US` but not `NASA`."""
    if get_cmudict().get(letters) is None:
        return len(letters) <= 3 or (len(letters) <= 6 and not _PRONOUNCEABLE.fullmatch(letters))
    neighbours = line.get_words(position - 1, position - 1) + line.get_words(position + 1, position + 1)
    if any(len(word) > 1 and word.isupper() and _is_regular_word(word.lower()) for word in neighbours):
        return False
    if len(letters) == 2:
        return line.text.startswith("&", line.tokens[position][2]) or not _TWO_LETTER_WORDS.fullmatch(letters)
    return bool(_INITIALISMS.fullmatch(letters))


def _is_regular_word(word: str) -> bool:
    """A dictionary word that is not spelled out. In uppercase, it indicates emphasis or a heading."""
    phones = get_cmudict().get(word)
    return phones is not None and len(phones) <= len(word)


def is_letter_a(line: TokenizedLine, position: int) -> bool:
    """Whether the token "a" is the letter, as in "plan A" and "M A R K", rather than the article."""
    text, start, end, kind = line.tokens[position]
    if kind == "letter" or line.text[start:end] not in ("a", "A"):
        return kind == "letter"
    before, after = line.text[max(0, start - 1) : start], line.text[end : end + 1]
    if before.isdigit() or after.isdigit() or HAN_CHARACTER.match(after) or after in ("", *".)&?!"):
        return True
    following = [word for word in line.get_words(position + 1, position + _LOOKAHEAD_TOKENS) if word != ","]
    if not line.has_case or (text, after) == ("a", ","):
        return _is_letter_context(line.get_words(position - 2, position - 1), following)
    if text == "a":
        return False
    in_sentence = position > 0 and line.tokens[position - 1][3] != "mark"
    in_title = bool(following) and len(following[0]) > 1 and following[0].istitle()
    return after == "-" or (in_sentence and not in_title) or _is_letter_context([], following)


def _is_letter_context(preceding: list[str], following: list[str]) -> bool:
    """An article precedes a noun or a number and a noun, and follows no single letter but "I" or "O"."""
    rest = [word.lower() for word in following if word.lower() not in _NUMBER_WORDS]
    has_no_noun = _is_letter(rest[0]) if rest else len(following) < _LOOKAHEAD_TOKENS
    if has_no_noun or following[0].lower() in _NEVER_AFTER_ARTICLE:
        return True
    letters = [word.lower() for word in takewhile(_is_letter, reversed(preceding))]
    return letters not in ([], ["i"], ["o"])


def _is_letter(word: str) -> bool:
    return len(word) == 1 and word.isalpha()
