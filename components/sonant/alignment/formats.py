"""Writes an alignment as JSON Lines, subtitles or a Praat TextGrid."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from sonant.alignment.results import AlignedSentence
from sonant.decoding.results import Word
from sonant.decoding.subtitles import build_cues, format_srt, format_vtt

_Interval = tuple[float, float, str]


def format_alignment(sentences: Iterable[AlignedSentence], format: str, duration_s: float) -> Iterator[str]:
    """Yield consecutive parts of the document. Only `jsonl` includes the text that was not spoken."""
    if format == "jsonl":
        return (json.dumps(asdict(sentence), ensure_ascii=False) + "\n" for sentence in sentences)
    spoken = [(sentence.text, words) for sentence in sentences if (words := _list_spoken_words(sentence))]
    if format == "textgrid":
        tiers = {
            "sentences": [(words[0].start_s, words[-1].end_s, text) for text, words in spoken],
            "words": [(word.start_s, word.end_s, word.word) for _, words in spoken for word in words],
        }
        return _format_textgrid(tiers, max([duration_s, *(words[-1].end_s for _, words in spoken)]))
    format_cues = {"srt": format_srt, "vtt": format_vtt}[format]
    return iter([format_cues(build_cues(*(words for _, words in spoken)))])


def _list_spoken_words(sentence: AlignedSentence) -> list[Word]:
    return [
        Word(word.word, word.start_s, word.end_s, word.confidence)
        for word in sentence.words
        if word.start_s is not None and word.end_s is not None
    ]


def _format_textgrid(tiers: dict[str, list[_Interval]], duration_s: float) -> Iterator[str]:
    """Praat's long text format, in which a tier's intervals cover the whole recording."""
    yield (
        'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
        f"xmin = 0\nxmax = {duration_s}\ntiers? <exists>\nsize = {len(tiers)}\nitem []:\n"
    )
    for tier_number, (name, labeled) in enumerate(tiers.items(), 1):
        intervals = list(_fill_gaps(labeled, duration_s))
        yield (
            f'    item [{tier_number}]:\n        class = "IntervalTier"\n        name = "{name}"\n'
            f"        xmin = 0\n        xmax = {duration_s}\n        intervals: size = {len(intervals)}\n"
        )
        for number, (start_s, end_s, text) in enumerate(intervals, 1):
            escaped = text.replace('"', '""')
            yield (
                f"        intervals [{number}]:\n            xmin = {start_s}\n"
                f'            xmax = {end_s}\n            text = "{escaped}"\n'
            )


def _fill_gaps(intervals: list[_Interval], duration_s: float) -> Iterator[_Interval]:
    previous_end_s = 0.0
    for start_s, end_s, text in intervals:
        if start_s > previous_end_s:
            yield previous_end_s, start_s, ""
        yield start_s, end_s, text
        previous_end_s = end_s
    if duration_s > previous_end_s:
        yield previous_end_s, duration_s, ""
