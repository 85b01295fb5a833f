"""Splits an untimed transcript into the lines or sentences that are aligned."""

from itertools import pairwise
from pathlib import Path

import regex

from sonant.corpus.readers.audio_directory import MAX_TRANSCRIPT_BYTES
from sonant.text.languages import join_words
from sonant.utils.text_files import make_size_error, read_lines

# A longer line is a paragraph, even in a transcript that has one utterance per line.
MAX_UTTERANCE_CHARACTERS = 200

_WRAP_WIDTHS = range(30, 133)

_SENTENCE_END = regex.compile(
    r"""[\p{Sentence_Terminal}…]++[\p{Pe}\p{Pf}\p{Pi}"']*+(?:\s++|$)|[。！？]++[\p{Pe}\p{Pf}]*+"""
)
# Matches backwards from a period that follows an initial, an ordinal number or an abbreviation.
_ABBREVIATION = regex.compile(
    r"(?r)(?<![\w'’])(?:\p{Lu}|\p{L}\.\p{L}|\d\d?|No|(?i:capt|cf|col|dr|fig|gen|gov|hon|jr|lt|messrs|mlle|mme"
    r"|mrs?|ms|mt|nr|prof|rev|sen|sgt|sra?|st|vol|vs))"
)


def read_transcript(path: Path) -> str:
    lines, character_count = [], 0
    for _, line in read_lines(path, keep_blank=True, strict=True, max_characters=MAX_TRANSCRIPT_BYTES):
        if (character_count := character_count + len(line) + 1) > MAX_TRANSCRIPT_BYTES:
            raise make_size_error(path, MAX_TRANSCRIPT_BYTES)
        lines.append(line)
    return "\n".join(lines)


def split_sentences(transcript: str) -> list[str]:
    """Return each non-blank line, or each sentence of a line that is a paragraph.

    All lines are paragraphs if most of the text is in lines with several sentences.
    """
    lines = [" ".join(line.split()) for line in transcript.splitlines()]
    paragraphs = {line: _split_paragraph(line) for line in lines}
    if unwrapped := _unwrap_lines(lines):
        return [sentence for paragraph in unwrapped for sentence in _split_paragraph(paragraph)]
    is_prose = 2 * sum(len(line) for line in lines if len(paragraphs[line]) > 1) > sum(map(len, lines))
    return [
        sentence
        for line in filter(None, lines)
        for sentence in (paragraphs[line] if is_prose or len(line) > MAX_UTTERANCE_CHARACTERS else [line])
    ]


def _split_paragraph(text: str) -> list[str]:
    is_cased = not text.islower()
    ends = [
        match.end()
        for match in _SENTENCE_END.finditer(text)
        if not (is_cased and text[match.end() : match.end() + 1].islower())
        and not (match[0].rstrip() == "." and _ABBREVIATION.match(text, 0, match.start()))
    ]
    return [part for start, end in pairwise([0, *ends, len(text)]) if (part := text[start:end].strip())]


def _unwrap_lines(lines: list[str]) -> list[str]:
    """Return the paragraphs of punctuated, hard-wrapped text; an empty list for any other text."""
    width = max(map(len, lines), default=0)
    if width not in _WRAP_WIDTHS:
        return []
    # A line is full if the next line's first word would not have fitted on it.
    is_full = [
        bool(line and following) and len(line) + len(following.partition(" ")[0]) >= 0.9 * width
        for line, following in pairwise([*lines, ""])
    ]
    full_lines = [line for line, full in zip(lines, is_full, strict=True) if full]
    open_count = sum(not _SENTENCE_END.search(line[-2:]) for line in full_lines)
    inner_count = sum(bool(line and following) for line, following in pairwise(lines))
    if 2 * open_count <= inner_count or not any(len(_split_paragraph(line)) > 1 for line in lines):
        return []
    ends = [index + 1 for index, full in enumerate(is_full) if not full]
    return [join_words(lines[start:end]) for start, end in pairwise([0, *ends])]
