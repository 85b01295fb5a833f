"""Transcripts with word timestamps and confidences."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sonant.text.languages import join_words


@dataclass(frozen=True)
class Word:
    word: str
    start_s: float
    end_s: float
    confidence: float
    """The fraction of consensus votes with beam search; otherwise the minimum token probability."""


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    channel: int | None = None
    """The zero-based channel that was transcribed; None for a downmix."""
    language: str | None = None
    """The language that Whisper detected, or was given, in the last chunk; None for other models."""

    @classmethod
    def from_words(cls, words: Iterable[Word]) -> Self:
        words = tuple(words)
        return cls(join_words(word.word for word in words), words)
