"""The G2P output type and the ARPAbet phone set."""

from typing import Literal, NamedTuple

Phones = tuple[str, ...]
Source = Literal[
    "lexicon",
    "heteronym",
    "dictionary",
    "ending",
    "spelt",
    "guess",
    "polyphone",
    "espeak",
    "characters",
    "letters",
    "symbol",
    "punctuation",
]

CONSONANTS = (
    *("B", "CH", "D", "DH", "F", "G", "HH", "JH", "K", "L", "M", "N"),
    *("NG", "P", "R", "S", "SH", "T", "TH", "V", "W", "Y", "Z", "ZH"),
)
VOWELS = ("AA", "AE", "AH", "AO", "AW", "AY", "EH", "ER", "EY", "IH", "IY", "OW", "OY", "UH", "UW")
STRESSED_VOWELS = tuple(vowel + stress for vowel in VOWELS for stress in "012")
ARPABET = frozenset([*CONSONANTS, *VOWELS, *STRESSED_VOWELS])


class Word(NamedTuple):
    text: str
    """The normalised (spoken) form."""
    start: int
    end: int
    """Character offsets into the line, end exclusive. The words of an expanded number share its span."""
    phones: Phones
    source: Source
    """The source of the pronunciation."""
