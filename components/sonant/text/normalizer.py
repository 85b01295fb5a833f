"""The text normaliser shared by vocabularies, training labels, scoring and G2P."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

from sonant.text import english_abbreviations, english_numbers, mandarin_numbers
from sonant.text.characters import fold_characters
from sonant.text.languages import get_base_language, join_words
from sonant.text.scanner import DIGITS, WORD_INTERNAL_PUNCTUATION, Rules, Scanner, Token
from sonant.text.settings import TextSettings

NORMALIZER_NAME = "sonant-spoken-1"

NORMALIZER_VERSION = 2
"""Stored with every score as `normalizer_version`; a score without one has version 1.

Increment it in each release that changes the normalised text or its segmentation into scored words.
"""

_DEFAULT_SETTINGS = TextSettings()
_RULES = {
    "en": {"numbers": english_numbers.RULES, "abbreviations": english_abbreviations.RULES},
    "zh": {"numbers": mandarin_numbers.RULES},
}
# Numbers and spoken signs that no rule expands are kept verbatim.
_SPOKEN_SIGNS = "%‰&+=@°§²³$¢£¥" + "".join(map(chr, range(ord("₠"), ord("₿") + 1)))
_VERBATIM_RULES = Rules()
_VERBATIM_RULES.add(r"\d+(?:[.,:]\d+)*|.", DIGITS + _SPOKEN_SIGNS)(lambda match: match[0])
_WITHOUT_INTERNAL_PUNCTUATION = str.maketrans("", "", WORD_INTERNAL_PUNCTUATION)
_DOTTED_I = re.compile("i\u0307+")
# `str.lower` chooses between the medial and the final form of a capital sigma.
_TO_CAPITAL_SIGMA = str.maketrans("σς", "ΣΣ")


class Normalizer:
    def __init__(self, lang: str = "en", settings: TextSettings = _DEFAULT_SETTINGS) -> None:
        self._lang = get_base_language(lang)
        self._cleaners = frozenset(settings.cleaners)
        groups = _RULES.get(self._lang, {})
        rules = [rule for cleaner, group in groups.items() if cleaner in self._cleaners for rule in group]
        rules += _VERBATIM_RULES
        # In other languages, accents distinguish letters.
        self._strips_accents = "accents" in self._cleaners and self._lang in _RULES
        self._scanner = Scanner(
            rules, settings.symbols, self._lang, self._lang in _RULES, self._strips_accents
        )

    def __call__(self, text: str) -> str:
        if self._scanner.is_plain(text):  # fast path for most transcripts, four times as fast
            spoken = " ".join(text.split())
        elif "punctuation" in self._cleaners:
            spoken = join_words([word for word, _, _, kind in self.tokenize(text) if kind != "mark"])
            spoken = spoken.translate(_WITHOUT_INTERNAL_PUNCTUATION)
        else:
            spoken = join_words(_attach_punctuation(self.tokenize(text)))
        return self.lower(spoken) if "case" in self._cleaners else spoken

    def tokenize(self, text: str) -> list[Token]:
        """Return the spoken words with their spans in `text`. Case and punctuation are kept for G2P."""
        return self._scanner(text)

    def is_context_free(self, word: str) -> bool:
        """A line of such whitespace-separated words can be normalised word by word."""
        return self._scanner.is_context_free(word)

    def get_lookup_key(self, word: str) -> str:
        """Return `word` folded and in lower case, with no expansion, for lexicon lookup."""
        return self.lower(word if word.isascii() else fold_characters(word, self._strips_accents)[0])

    def lower(self, text: str) -> str:
        """Lower-case `text` to its standard spelling; `str.casefold` would misspell `ß` and `ς` in labels."""
        if self._lang in ("tr", "az"):
            text = text.replace("I", "ı")
        if text.isascii():
            return text.lower()
        # Unicode lower-cases `İ` to `i` with a redundant combining dot.
        lowered = text.translate(_TO_CAPITAL_SIGMA).lower()
        return unicodedata.normalize("NFC", _DOTTED_I.sub("i", lowered))


def _attach_punctuation(tokens: list[Token]) -> list[str]:
    words = [token[0] for token in tokens[:1]]
    for (_, _, end, before), (word, start, _, kind) in pairwise(tokens):
        if end >= start and "mark" in (before, kind) and "symbol" not in (before, kind):
            words[-1] += word
        else:
            words.append(word)
    return words


def get_normalizer_name(langs: Iterable[str], settings: TextSettings = _DEFAULT_SETTINGS) -> str:
    """Identify the normaliser configuration. Scores are comparable only under the same name and version.

    >>> get_normalizer_name(["en-GB"], TextSettings(cleaners=("numbers", "abbreviations", "punctuation")))
    'sonant-spoken-1 (en; keeps accents, case)'
    """
    kept = ", ".join(cleaner for cleaner in _DEFAULT_SETTINGS.cleaners if cleaner not in settings.cleaners)
    symbols = " ".join(sorted(settings.symbols))
    languages = ", ".join(sorted({get_base_language(lang) for lang in langs}))
    options = f"{kept and f'; keeps {kept}'}{symbols and f'; symbols {symbols}'}"
    return f"{NORMALIZER_NAME} ({languages}{options})"


def normalize(text: str, lang: str = "en", settings: TextSettings = _DEFAULT_SETTINGS) -> str:
    """Convert written `text` to its spoken form. Idempotent with the default `settings`.

    >>> normalize("Dr. Fox paid $25 on the 21st.")
    'doctor fox paid twenty five dollars on the twenty first'
    """
    return _get_normalizer(lang, settings)(text)


_get_normalizer = cache(Normalizer)
