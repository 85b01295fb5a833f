"""Counts the characters other than ASCII letters, Chinese characters and common punctuation."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

_COMMON_CHARACTER = re.compile(r"""[A-Za-z \t'",.;:!?\-\u4e00-\u9fff，。！？、；：]""")


def count_rare_characters(texts: Iterable[str]) -> Counter[str]:
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.int32))
    characters = map(chr, np.flatnonzero(counts).tolist())
    return Counter({char: int(counts[ord(char)]) for char in characters if not _COMMON_CHARACTER.match(char)})
