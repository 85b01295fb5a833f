"""Resolves the capitals that have two lower cases: `SS` is `ss` or `ß`, and `I` is `i` or `ı`.

Folding those pairs would hide errors, since `Maße` is not `Masse`.
"""

import re
import unicodedata
from collections.abc import Collection

_LETTER_RUN = re.compile(r"[^\W\d_]+")


def resolve_capitals(references: Collection[str], hypotheses: Collection[str]) -> tuple[list[str], list[str]]:
    """Respells such words as the other text of their pair spells them. Call it before normalising."""
    respelled = list(map(_respell_words, references, hypotheses))
    return respelled, list(map(_respell_words, hypotheses, respelled))


def _respell_words(text: str, other: str) -> str:
    if "ß" not in other and "ı" not in other:
        return text
    text, other = (unicodedata.normalize("NFC", line) for line in (text, other))
    spellings = {_to_upper(word): word for word in _LETTER_RUN.findall(other) if {*word} & {"ß", "ı"}}

    def respell_word(match: re.Match[str]) -> str:
        word = match[0]
        return spellings.get(_to_upper(word), word) if "I" in word or "SS" in word else word

    return _LETTER_RUN.sub(respell_word, text)


def _to_upper(word: str) -> str:
    return word.upper().replace("İ", "I")
