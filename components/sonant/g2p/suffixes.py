"""Regular English suffixes, whose pronunciation depends on the last phone of the stem."""

import re
from collections.abc import Iterator

from sonant.g2p.words import Phones

_SIBILANTS = frozenset({"S", "Z", "SH", "ZH", "CH", "JH"})
_VOICELESS = frozenset({"P", "T", "K", "F", "TH", "S", "SH", "CH"})
# (pattern, letters appended to the matched stem, suffix), in order of priority.
_SUFFIX_RULES = [
    (re.compile(pattern), stem_end, suffix)
    for pattern, stem_end, suffix in [
        (r"(.+)'s", "", "s"),
        (r"(.+)'d", "", "d"),
        (r"(.+)'ll", "", "ll"),
        (r"(.+)'ve", "", "ve"),
        (r"(..+[^s'])s", "", "s"),
        (r"(..+(?:[sxzo]|[cs]h))es", "", "s"),
        (r"(...+)ies", "y", "s"),
        (r"(...+e)d", "", "d"),
        (r"(....+)ed", "", "d"),
        (r"(...+)ied", "y", "d"),
        (r"(..+([^aeiou]))\2ed", "", "d"),
        (r"(...+)in", "ing", "n"),
    ]
]


def split_suffixes(word: str) -> Iterator[tuple[str, str]]:
    """Yields each candidate (stem, suffix) analysis of `word`."""
    if word.endswith(("s", "d", "'ll", "'ve", "in")):
        for pattern, stem_end, suffix in _SUFFIX_RULES:
            if match := pattern.fullmatch(word):
                yield match[1] + stem_end, suffix


def add_suffix(stem: Phones, suffix: str) -> Phones:
    """Appends the phones of `suffix`, which comes from `split_suffixes` or is empty."""
    last_phone = stem[-1]
    if suffix == "s":
        return stem + (
            ("IH0", "Z") if last_phone in _SIBILANTS else ("S",) if last_phone in _VOICELESS else ("Z",)
        )
    if suffix == "d":
        return stem + (
            ("IH0", "D") if last_phone in ("T", "D") else ("T",) if last_phone in _VOICELESS else ("D",)
        )
    if suffix == "n":  # G-dropping: "walkin'".
        return (*stem[:-1], "N")
    if not suffix:
        return stem
    consonant = suffix[0].upper()
    return (*stem, consonant) if last_phone[0] in "AEIOU" else (*stem, "AH0", consonant)
