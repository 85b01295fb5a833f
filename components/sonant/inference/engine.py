"""The interface between `Recognizer` and a model that decodes with CTC or generates text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from typing import Self

import numpy as np

from sonant.decoding.results import Transcript
from sonant.decoding.settings import DecodingSettings
from sonant.features.settings import FeatureSpec

FeatureStreams = Iterable[Iterable[np.ndarray]]
"""For each recording, its features in consecutive [frames, bins] blocks. A list is read concurrently."""


def preserve_laziness(source: object, streams: FeatureStreams) -> FeatureStreams:
    """Return `streams`, which derive from `source`, as a list unless `source` is a lazy iterable."""
    return streams if isinstance(source, Iterable) and not isinstance(source, Sized) else list(streams)


class TranscriptionEngine(ABC):
    spec: FeatureSpec
    settings: DecodingSettings
    has_word_times = True
    """False if word times are not aligned with the audio, as in a translation."""

    @abstractmethod
    def transcribe_streams(self, recordings: FeatureStreams) -> Iterator[Transcript]:
        """Yield one transcript per recording, in order, in bounded memory."""

    @abstractmethod
    def with_language(self, language: str) -> Self:
        """Return an engine that shares the model and writes `language`, if the model has language tags."""

    @abstractmethod
    def with_phrases(self, phrases: Iterable[str]) -> Self:
        """Return an engine that shares the model and is biased towards `phrases`."""

    @abstractmethod
    def list_languages(self) -> list[str]:
        """Return the languages that the model writes; an empty list if it does not record them."""

    @abstractmethod
    def transcribe_incrementally(self, blocks: Iterable[np.ndarray]) -> Iterator[Transcript]:
        """Yield consecutive parts of one recording's transcript. Their texts concatenate to its text."""
