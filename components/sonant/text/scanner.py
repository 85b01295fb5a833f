"""Splits a line into tokens with character spans, and applies verbalisation rules to them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import regex

from sonant.text.characters import fold_characters
from sonant.text.languages import HAN_RANGES, SYMBOL_PATTERN

# A letter is pronounced by its name; a symbol is non-linguistic, like `[noise]`; a mark is punctuation.
TokenKind = Literal["word", "letter", "symbol", "mark"]
# (text, start, end, kind). A NamedTuple would double the scan time.
Token = tuple[str, int, int, TokenKind]
Verbalizer = Callable[[re.Match[str]], str | None]

# The trigger that matches any run of digits.
DIGITS = "0"

# Armenian writes its emphasis, exclamation and question marks after the stressed vowel, inside the word.
WORD_INTERNAL_PUNCTUATION = "՛՜՞"

_EXTENDERS = rf"\p{{L}}\p{{M}}\u200c\u200d{WORD_INTERNAL_PUNCTUATION}"
# An apostrophe, the middle dot of Catalan, or the gershayim of a Hebrew acronym.
_JOINER = r"""(?:'|(?<=\p{Ll}|L)·|(?<=\p{Hebrew})"(?=\p{Hebrew}))"""
_LETTERS = rf"[\p{{L}}--[{HAN_RANGES}]][[{_EXTENDERS}]--[{HAN_RANGES}]]*"
_ANY_SCRIPT = rf"{_LETTERS}(?:{_JOINER}{_LETTERS})*|[{HAN_RANGES}]"
_ANY_UNSPLIT_SCRIPT = rf"\p{{L}}[{_EXTENDERS}]*(?:{_JOINER}\p{{L}}[{_EXTENDERS}]*)*"
_ASCII = r"[A-Za-z]+(?:'[A-Za-z]+)*"
# Word templates of languages in which an apostrophe at the edge of a word is a letter, or part of one.
_WORD_TEMPLATES = {
    "uz": "(?:{})(?:(?<=[OoGg])')?",
    **dict.fromkeys(("haw", "sm", "to", "ty"), "(?:'(?=(?i:[aeiouāēīōū])))?(?:{})"),
}
_PLAIN = re.compile(r"[A-Za-z ]*+(?:(?<=[A-Za-z])'[A-Za-z][A-Za-z ]*+)*+")
_SYMBOL, _WORD, _DIGITS = 1, 2, 3
_KINDS: dict[int | None, TokenKind] = {_SYMBOL: "symbol", _WORD: "word", _DIGITS: "word", None: "mark"}
_POSSESSIVE = re.compile(r"'[sS](?![A-Za-z])")
_WORD_BEFORE_REVERSED = re.compile(r" +\.?([^\W_]+)")
_WORD_AFTER = re.compile(r" *([^\W\d_]+)")
_DIGIT = re.compile(r"\d")
_ATTACHED_TO_SPACE = regex.compile(r"\X(?<! )")  # the space's grapheme cluster includes the next character
_CONTEXT_CHARACTERS = 30


class Rule(NamedTuple):
    """Where `pattern` matches, `verbalize` returns the replacement words, or None to decline.

    The words are space-separated; a single upper-case letter is a letter name.
    """

    pattern: re.Pattern[str]
    verbalize: Verbalizer
    triggers: frozenset[str]


class Rules(list[Rule]):
    """Rules in priority order."""

    def add(self, pattern: str, triggers: Iterable[str] = DIGITS) -> Callable[[Verbalizer], Verbalizer]:
        """Register a rule, tried at each token in `triggers`: words in any case, marks, or DIGITS."""

        def register(verbalize: Verbalizer) -> Verbalizer:
            self.append(Rule(re.compile(pattern), verbalize, frozenset(map(str.lower, triggers))))
            return verbalize

        return register


def get_left_context(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - _CONTEXT_CHARACTERS) : match.start()]


def get_previous_word(match: re.Match[str]) -> str:
    """Return the word or number before `match`, or "" after punctuation or at the start of the line."""
    word = _WORD_BEFORE_REVERSED.match(get_left_context(match)[::-1])
    return word[1][::-1] if word else ""


def get_next_word(match: re.Match[str]) -> str:
    word = _WORD_AFTER.match(match.string, match.end())
    return word[1] if word else ""


class Scanner:
    def __init__(
        self, rules: Sequence[Rule], symbols: Sequence[str], lang: str, split_han: bool, strip_accents: bool
    ) -> None:
        self._strip_accents = strip_accents
        self._rules_by_trigger: dict[str, list[Rule]] = {}
        for rule in rules:
            for trigger in rule.triggers:
                self._rules_by_trigger.setdefault(trigger, []).append(rule)
        self._triggers, self._has_symbols = frozenset(self._rules_by_trigger), bool(symbols)
        longest_first = sorted(symbols, key=len, reverse=True)
        symbol = "|".join([*map(_make_symbol_pattern, longest_first), SYMBOL_PATTERN])
        template = _WORD_TEMPLATES.get(lang, "{}")
        word = template.format(_ANY_SCRIPT if split_han else _ANY_UNSPLIT_SCRIPT)
        # `re` is faster, but only `regex` supports Unicode letter and mark properties.
        self._ascii = re.compile(rf"({symbol})|({template.format(_ASCII)})|([0-9]+)|[!-~]")
        self._unicode = regex.compile(rf"({symbol})|({word})|([0-9]+)|[^\s\p{{C}}\p{{M}}]", regex.V1)

    def __call__(self, line: str) -> list[Token]:
        line = line.replace("`", "'")  # `fold_characters` leaves ASCII unchanged
        if line.isascii():
            return self._scan(line)
        text, starts, ends = fold_characters(line, self._strip_accents)
        return [(word, starts[start], ends[end - 1], kind) for word, start, end, kind in self._scan(text)]

    def is_plain(self, line: str) -> bool:
        """Whether `line` contains only ASCII words, none of which a rule rewrites."""
        if self._has_symbols or not _PLAIN.fullmatch(line):
            return False
        padded = f" {line.lower()} "
        for word in self._triggers.intersection(padded.split()):
            start = -1
            while (start := padded.find(f" {word} ", start + 1)) >= 0:
                if _apply_rules(self._rules_by_trigger[word], line, start):
                    return False
        return True

    def is_context_free(self, word: str) -> bool:
        """Whether `word`, which has no whitespace, gives the same tokens in any line of such words.

        A rule's pattern must therefore not look beyond the adjacent space, except to require a digit.
        """
        if word.isascii() and word.isalpha() and word.lower() not in self._triggers:
            return True
        text = word.replace("`", "'")
        if not text.isascii():
            if _ATTACHED_TO_SPACE.match(f" {text}"):
                return False
            text = fold_characters(text, self._strip_accents)[0]
        return not _DIGIT.search(text) and not any(
            rule.pattern.match(line, match.start())
            for match in (self._ascii if text.isascii() else self._unicode).finditer(text)
            for rule in self._rules_by_trigger.get(match[0].lower(), ())
            for line in (text, f"{text} ")
        )

    def _scan(self, text: str) -> list[Token]:
        tokens: list[Token] = []
        rules_by_trigger = self._rules_by_trigger
        rewritten_to = 0
        for match in (self._ascii if text.isascii() else self._unicode).finditer(text):
            start, end = match.span()
            if start < rewritten_to:
                if end > rewritten_to:  # A rule consumed only a prefix of this word.
                    rest = self._scan(text[rewritten_to:end])
                    tokens += [(word, rewritten_to + a, rewritten_to + b, kind) for word, a, b, kind in rest]
                continue
            written, group = match[0], match.lastindex
            rules = rules_by_trigger.get(DIGITS if group == _DIGITS else written.lower())
            if rules and group != _SYMBOL and (spoken := _apply_rules(rules, text, start)):
                tokens += spoken
                rewritten_to = spoken[-1][2]
            else:
                tokens.append((written, start, end, _KINDS[group]))
        return tokens


def _make_symbol_pattern(symbol: str) -> str:
    return rf"(?<![A-Za-z])(?i:{re.escape(symbol)})(?![A-Za-z])"


def _apply_rules(rules: Sequence[Rule], text: str, start: int) -> list[Token]:
    for rule in rules:
        if (match := rule.pattern.match(text, start)) and (words := rule.verbalize(match)):
            if possessive := words.isascii() and _POSSESSIVE.match(text, match.end()):
                spoken = f"{words.strip()}'s".split()
                return [_make_spoken_token(word, start, possessive.end()) for word in spoken]
            return [_make_spoken_token(word, start, match.end()) for word in words.split()]
    return []


def _make_spoken_token(word: str, start: int, end: int) -> Token:
    return word, start, end, "letter" if len(word) == 1 and word.isupper() else "word"
