"""The heteronym resolver interface, and the `builtin` resolver."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import Occurrence
from sonant.g2p.heteronyms.model import (
    HeteronymModel,
)
from sonant.g2p.heteronyms.pronunciations import Pronunciation, PronunciationTable

BATCH_SIZE = 256


class Resolver(ABC):
    def __init__(self, pronunciations: PronunciationTable) -> None:
        self.pronunciations = pronunciations
        self.words = frozenset(pronunciations.by_word)

    def resolve(
        self, sentences: Sequence[str], spans: Sequence[Sequence[tuple[int, int]]]
    ) -> list[list[tuple[str, ...]]]:
        """Returns the phones of each span: the character offsets of one of `self.words` in its sentence."""
        pairs = zip(sentences, spans, strict=True)
        predicted = iter(
            self.predict(
                [
                    Occurrence.from_span(sentence, *span)
                    for sentence, line_spans in pairs
                    for span in line_spans
                ]
            )
        )
        return [[next(predicted).phones for _ in line_spans] for line_spans in spans]

    def predict(self, occurrences: Sequence[Occurrence]) -> list[Pronunciation]:
        words = [occurrence.word for occurrence in occurrences]
        if unknown := set(words) - self.words:
            raise SonantError(f"{min(unknown)!r} is not a heteronym in this model's pronunciation table")
        ids = []
        for start in range(0, len(words), BATCH_SIZE):
            candidates = self.pronunciations.get_candidates(words[start : start + BATCH_SIZE])
            best = self.compute_scores(candidates, occurrences[start : start + BATCH_SIZE]).argmax(axis=1)
            ids += candidates[np.arange(len(best)), best].tolist()
        return [self.pronunciations.all[index] for index in ids]

    @abstractmethod
    def compute_scores(self, candidates: np.ndarray, occurrences: Sequence[Occurrence]) -> np.ndarray:
        """Returns [occurrences, candidates]. The argmax is selected; ties go to the first candidate."""


class BuiltinResolver(Resolver):
    def __init__(self, model: HeteronymModel) -> None:
        super().__init__(model.pronunciations)
        self.model = model

    def compute_scores(self, candidates: np.ndarray, occurrences: Sequence[Occurrence]) -> np.ndarray:
        return self.model.compute_scores(candidates, self.model.network.extract_features(occurrences))
