"""Unicode folding: maps equivalent characters to one canonical form."""

import unicodedata
from fractions import Fraction
from functools import lru_cache

import regex

# Scripts that are written without spaces between words, as the contents of a character class.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

_REPLACEMENTS = {
    **dict.fromkeys("‘’‛ʻʼʽʹ´`′՚׳ꞌꞋ", "'"),
    **dict.fromkeys("“”„‟«»″״", '"'),
    **dict.fromkeys("‐‑‒–−", "-"),
    **dict.fromkeys("▁\u200b™®©℠", " "),
    **dict.fromkeys("\u00ad\u2060\ufeff\ufe0e\ufe0f\u20e3\u200e\u200f", ""),
    # Bidirectional controls, the hyphenation point, the Arabic tatweel and the Mongolian vowel separator.
    **dict.fromkeys("\u061c\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2027\u0640\u180e", ""),
    "⁄": "/",
    "º": "°",
    "№": "#",
    **dict(zip("₀₁₂₃₄₅₆₇₈₉", "0123456789", strict=True)),
    # Preserved: NFKC would turn "10²" into "102", and the list "100，200" into one number.
    **{character: character for character in "⁰¹²³⁴⁵⁶⁷⁸⁹⁻〇，！？；（）"},
}
_TRANSLATION = str.maketrans(_REPLACEMENTS)
_ASCII_EQUIVALENTS = str.maketrans(
    dict(zip("øØłŁđĐðÐıħĦ", "oOlLdDdDihH", strict=True))
    | {"æ": "ae", "Æ": "Ae", "œ": "oe", "Œ": "Oe", "ß": "ss", "ẞ": "SS", "þ": "th", "Þ": "Th"}
)
_CANONICAL = "[ -~一-鿿，。、]"
# A run that needs no folding, or one grapheme cluster.
_CLUSTER = regex.compile(rf"({_CANONICAL}+)(?={_CANONICAL}|$)|\X")
_LATIN_LETTER = regex.compile(r"\p{Latin}\p{M}*")
_UNSPACED_MARK = regex.compile(rf"(?=\p{{M}})[{UNSPACED_SCRIPTS}]")
_COMBINING_MARK = regex.compile(r"\p{M}")


def fold_characters(text: str, strip_accents: bool = False) -> tuple[str, list[int], list[int]]:
    """Return the folded text, and the start and end offsets in `text` of each of its characters."""
    parts: list[str] = []
    starts: list[int] = []
    ends: list[int] = []
    for match in _CLUSTER.finditer(text):
        part, (start, end) = match[0], match.span()
        if match[1] or part.isascii():
            starts += range(start, end)
            ends += range(start + 1, end + 1)
        else:
            part = _strip_accents(_fold_cluster(part)) if strip_accents else _fold_cluster(part)
            starts += [start] * len(part)
            ends += [end] * len(part)
        parts.append(part)
    return "".join(parts), starts, ends


@lru_cache(maxsize=1 << 14)
def _fold_cluster(cluster: str) -> str:
    first = cluster[0]
    if first == " " and _UNSPACED_MARK.match(cluster, 1):
        return _fold_cluster(cluster[1:])  # a segmenter separated the mark from its base letter
    if first in _REPLACEMENTS:
        return cluster.translate(_TRANSLATION)
    category = unicodedata.category(first)
    if category == "Nd":
        return str(unicodedata.decimal(first))
    if category in ("No", "Nl") and (value := unicodedata.numeric(first, None)) is not None:
        # The spaces keep "1½" from becoming "11/2", and "①②" from becoming "12".
        return f" {Fraction(value).limit_denominator(1000)} "
    folded = unicodedata.normalize("NFKC", cluster.translate(_TRANSLATION)).translate(_TRANSLATION)
    # NFKC decomposes the Thai and Lao vowel AM.
    return folded.replace("\u0e4d\u0e32", "\u0e33").replace("\u0ecd\u0eb2", "\u0eb3")


@lru_cache(maxsize=1 << 14)
def _strip_accents(word: str) -> str:
    """Only Latin letters are affected."""
    return _LATIN_LETTER.sub(_strip_combining_marks, word).translate(_ASCII_EQUIVALENTS)


def _strip_combining_marks(letter: regex.Match[str]) -> str:
    return _COMBINING_MARK.sub("", unicodedata.normalize("NFD", letter[0]))
