"""Pinyin lookup for characters and phrases in the tables of pypinyin and g2pM."""

import re
from collections import Counter
from functools import cache

from g2pM import G2pM
from opencc import OpenCC
from pypinyin.constants import PHRASES_DICT, PINYIN_DICT
from pypinyin.contrib.tone_convert import to_tone3

from sonant.g2p.words import Phones

_SYLLABLE = re.compile("([zcs]h|[bpmfdtnlgkhjqxrzcsyw])([aeiouv][a-z]*[1-5])")
_MAX_PHRASE_LENGTH = 7
_MIN_FREQUENT_COUNT = 50

get_g2pm = cache(G2pM)
_load_opencc = cache(OpenCC)


@cache
def split_syllable(syllable: str) -> Phones:
    """`zhong1` becomes `zh ong1`; `an1` has no initial, and stays whole."""
    parts = _SYLLABLE.fullmatch(syllable)
    return parts.groups() if parts else (syllable,)


@cache
def get_readings(character: str) -> tuple[str, ...]:
    """Pinyin with tone numbers, 5 for neutral and v for ü. The default reading comes first."""
    pypinyin_readings = [
        _to_tone_numbers(syllable) for syllable in PINYIN_DICT.get(ord(character), "").split(",") if syllable
    ]
    g2pm_readings = [
        reading.lower().replace("u:", "v")
        for reading in get_g2pm().cedict.get(_simplify_character(character), ())
    ]
    if _simplify_character(character) != character:
        g2pm_readings = [
            reading for reading in g2pm_readings if reading in pypinyin_readings
        ]  # 隻 is only one of the words written 只.
    return tuple(dict.fromkeys(pypinyin_readings[:1] + g2pm_readings))


def convert_to_simplified(text: str) -> str:
    """Converts traditional characters to simplified ones, preserving offsets."""
    if "".join(map(_simplify_character, text)) == text:
        return text
    simplified = _load_opencc("tw2s").convert(text)
    return simplified if len(simplified) == len(text) else text


def find_phrase_reading(text: str, position: int) -> tuple[str | None, bool]:
    """Returns the reading in the longest phrase at `position`, and whether no other phrase conflicts."""
    spans = [
        (start, start + length)
        for start in range(max(0, position - _MAX_PHRASE_LENGTH + 1), position + 3)
        for length in _index_phrase_lengths().get(text[start : start + 2], ())
        if start + length <= len(text) and text[start : start + length] in PHRASES_DICT
    ]
    covering = [(start, end) for start, end in spans if start <= position < end]
    if not covering:
        return None, False
    start, end = max(covering, key=lambda span: span[1] - span[0])
    has_conflict = any(
        (a < start < b < end or start < a < end < b) and b - a >= end - start for a, b in spans
    )
    return _to_tone_numbers(PHRASES_DICT[text[start:end]][position - start][0]), not has_conflict


def is_frequent(character: str) -> bool:
    return _count_phrase_characters()[character] >= _MIN_FREQUENT_COUNT


@cache
def _count_phrase_characters() -> Counter[str]:
    return Counter("".join(PHRASES_DICT))


@cache
def _index_phrase_lengths() -> dict[str, set[int]]:
    """Maps a two-character prefix to the lengths of its phrases."""
    lengths: dict[str, set[int]] = {}
    for phrase in PHRASES_DICT:
        lengths.setdefault(phrase[:2], set()).add(len(phrase))
    return lengths


@cache
def _simplify_character(character: str) -> str:
    is_kept = character.isascii() or not character.isalpha() or character in get_g2pm().cedict
    return character if is_kept else _load_opencc("t2s").convert(character)


@cache
def _to_tone_numbers(syllable: str) -> str:
    return to_tone3(syllable, neutral_tone_with_five=True)
