"""SRT and WebVTT subtitles from words with timestamps."""

import html
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple
from unicodedata import east_asian_width

from sonant.decoding.results import Word
from sonant.text.languages import join_words

MAX_LINE_COLUMNS = 42
MAX_CUE_DURATION_S = 7.0
MIN_CUE_DURATION_S = 1.0
CUE_BREAK_PAUSE_S = 1.0  # a pause of this length always ends a cue
END_PADDING_S = 0.3  # the CTC peak of a word's last token precedes the end of the word
# Penalty on the pause length of a split point, quadratic from 0 at the middle to this value at the ends.
IMBALANCE_PENALTY_S = 0.5


class Cue(NamedTuple):
    start_s: float
    end_s: float
    text: str


def build_cues(*sentences: Sequence[Word]) -> list[Cue]:
    """Return non-overlapping cues of at most two lines, split between sentences and at pauses."""
    groups = [group for words in sentences if words for group in group_cue_words(words)]
    limits = [group[0].start_s for group in groups[1:]] + [float("inf")]
    return [
        Cue(
            start_s := group[0].start_s,
            min(max(group[-1].end_s + END_PADDING_S, start_s + MIN_CUE_DURATION_S), limit),
            _wrap_lines(group),
        )
        for group, limit in zip(groups, limits, strict=False)
    ]


def srt(words: Sequence[Word]) -> str:
    return format_srt(build_cues(words))


def vtt(words: Sequence[Word]) -> str:
    return format_vtt(build_cues(words))


def format_srt(cues: Sequence[Cue]) -> str:
    """SRT has no escape syntax, so markup characters are replaced with Unicode lookalikes."""
    lookalikes = str.maketrans("<>{}", "‹›｛｝")
    return "".join(
        f"{number}\n{_format_time_range(cue, ',')}\n{cue.text.translate(lookalikes)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def format_vtt(cues: Sequence[Cue]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_format_time_range(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in cues
    )


def group_cue_words(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    breaks = [i for i in range(1, len(words)) if words[i].start_s - words[i - 1].end_s >= CUE_BREAK_PAUSE_S]
    stack = list(pairwise([0, *breaks, len(words)]))[::-1]
    while stack:
        first, end = stack.pop()
        if end - first == 1 or _fits_in_cue(words[first:end]):
            yield words[first:end]
        else:
            split = first + _find_split_index(words[first:end])
            stack += (split, end), (first, split)


def _fits_in_cue(words: Sequence[Word]) -> bool:
    is_short = words[-1].end_s - words[0].start_s <= MAX_CUE_DURATION_S and len(words) <= 2 * MAX_LINE_COLUMNS
    return is_short and max(map(_count_columns, _wrap_lines(words).split("\n"))) <= MAX_LINE_COLUMNS


def _find_split_index(words: Sequence[Word]) -> int:
    def score_split(i: int) -> float:
        return words[i].start_s - words[i - 1].end_s - IMBALANCE_PENALTY_S * (2 * i / len(words) - 1) ** 2

    return max(range(1, len(words)), key=score_split)


def _wrap_lines(words: Sequence[Word]) -> str:
    """Return one line if it fits, otherwise two lines of balanced width."""
    texts = [" ".join(word.word.split()) for word in words]
    if len(texts) == 1 or _count_columns(join_words(texts)) <= MAX_LINE_COLUMNS:
        return join_words(texts)
    splits = ((join_words(texts[:i]), join_words(texts[i:])) for i in range(1, len(texts)))
    return "\n".join(min(splits, key=lambda lines: max(map(_count_columns, lines))))


def _count_columns(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (east_asian_width(char) in "WF") for char in text)


def _format_time_range(cue: Cue, separator: str) -> str:
    return " --> ".join(
        _format_timestamp(round(seconds * 1000), separator) for seconds in (cue.start_s, cue.end_s)
    )


def _format_timestamp(ms: int, separator: str) -> str:
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{separator}{ms % 1000:03}"
