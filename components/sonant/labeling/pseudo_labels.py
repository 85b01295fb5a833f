"""Labels speech segments with the teacher that is best on dev, and filters the labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from rapidfuzz.distance import Levenshtein

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.decoder_tuning import MIN_MARGIN
from sonant.labeling.clips import ClipReader, list_spans
from sonant.labeling.confidence import ConfidenceCalibrator, ScoredWords
from sonant.labeling.settings import PseudoLabelSettings
from sonant.labeling.table import SEGMENT_COLUMNS
from sonant.labeling.teacher import Teacher
from sonant.scoring.error_rates import split_scored_words, to_percent
from sonant.text.languages import join_words
from sonant.utils.parallel import map_shards

NO_SPEECH = "no speech"

# Teachers are compared and calibrated on this much of dev.
DEV_SAMPLE_S = 900

# Fewer trigrams may repeat by chance, as in a string of digits.
_MIN_TRIGRAM_COUNT = 6

ShardRunner = Callable[[Callable[[slice], None], int], object]
"""Calls a function on slices that together cover a number of items, like `map_shards`."""


@dataclass(frozen=True)
class PseudoLabeler:
    reader: ClipReader
    dev: LabeledDataset
    settings: PseudoLabelSettings
    run_shards: ShardRunner = map_shards

    def rank_teachers(self, teachers: Sequence[Teacher]) -> list[tuple[Teacher, float]]:
        """Return each teacher with its dev WER, the best first. An earlier one wins unless beaten clearly."""
        errors, word_count = [], 0
        for teacher in teachers:
            hypotheses, references = self._transcribe_dev(teacher)
            errors.append(
                np.array(list(map(Levenshtein.distance, (x.words for x in hypotheses), references)))
            )
            word_count = sum(map(len, references))
        best = 0
        for index in range(1, len(teachers)):
            gains = errors[best] - errors[index]
            best = index if gains.sum() > MIN_MARGIN * np.linalg.norm(gains) else best
        order = sorted(range(len(teachers)), key=lambda index: (index != best, errors[index].sum()))
        return [(teachers[index], to_percent(errors[index].sum(), word_count)) for index in order]

    def label_segments(
        self, segments: pd.DataFrame, teacher: Teacher, second_teacher: Teacher | None = None
    ) -> pd.DataFrame:
        """Return the rows of the pseudo-label table for `segments`, the output of `segment_speech`."""
        dev_hypotheses, references = self._transcribe_dev(teacher)
        calibrate = ConfidenceCalibrator.fit(dev_hypotheses, references)
        lines = self._transcribe_speech(teacher, segments)
        confidences = [calibrate(line.confidences).round(4) for line in lines]
        table = segments[SEGMENT_COLUMNS].assign(
            text=[join_words(line.words) for line in lines],
            confidence=[values.mean().round(4) if len(values) else 0.0 for values in confidences],
            teacher=teacher.name,
            words=[
                [{"word": word, "confidence": value} for word, value in zip(line.words, values, strict=True)]
                for line, values in zip(lines, confidences, strict=True)
            ],
        )
        dev_confidences = [calibrate(line.confidences).mean() for line in dev_hypotheses if line.words]
        repeated = np.array([compute_repeated_fraction(line.words) for line in lines])
        rejections = {
            NO_SPEECH: ~segments["has_speech"],
            "no words": table["text"] == "",
            "repetition": repeated > self.settings.max_repeated_share,
            "speaking rate": ~_compute_speaking_rates(table).between(*self._get_speaking_rate_range()),
            "low confidence": table["confidence"] < self._get_min_confidence(dev_confidences),
        }
        if second_teacher and self.settings.max_disagreement is not None:
            is_accepted = ~np.any(list(rejections.values()), 0)
            others = self._transcribe_speech(second_teacher, segments.assign(has_speech=is_accepted))
            distances = [
                Levenshtein.normalized_distance(line.words, other.words)
                for line, other in zip(lines, others, strict=True)
            ]
            rejections["disagreement"] = np.array(distances) > self.settings.max_disagreement
        return table.assign(rejected=np.select(list(rejections.values()), list(rejections), ""))

    def _transcribe_speech(self, teacher: Teacher, segments: pd.DataFrame) -> list[ScoredWords]:
        spans = list_spans(segments[segments["has_speech"]])
        if spans:
            self.run_shards(partial(teacher.fill_cache, self.reader, spans), len(spans))
        lines = iter(teacher.transcribe(self.reader, spans))
        return [next(lines) if flag else ScoredWords([], np.empty(0)) for flag in segments["has_speech"]]

    def _transcribe_dev(self, teacher: Teacher) -> tuple[list[ScoredWords], list[list[str]]]:
        """Return the hypotheses and references of a sample of dev."""
        clips = self.reader.clips[["id", "start_s", "duration_s"]]
        sample = clips.merge(self.dev.sample_duration(DEV_SAMPLE_S).table[["id", "text"]], on="id")
        references = [split_scored_words(text, teacher.text.symbols) for text in sample["text"]]
        return self._transcribe_speech(teacher, sample.assign(has_speech=True)), references

    def _get_speaking_rate_range(self) -> tuple[float, float]:
        rates = _compute_speaking_rates(
            self.dev.table.merge(self.reader.clips[["id", "duration_s"]], on="id")
        )
        margin = self.settings.speaking_rate_margin
        return rates.quantile(0.01) / margin, rates.quantile(0.99) * margin

    def _get_min_confidence(self, dev_confidences: list[float]) -> float:
        quantile = self.settings.confidence_quantile
        threshold = float(np.quantile(dev_confidences, quantile)) if quantile and dev_confidences else 0
        return max(self.settings.min_confidence, threshold - 1e-4)  # the table's confidences are rounded


def compute_repeated_fraction(words: list[str]) -> float:
    """The fraction of word trigrams that repeat an earlier one; near 1 if a decoder loops."""
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if len(trigrams) >= _MIN_TRIGRAM_COUNT else 0


def _compute_speaking_rates(table: pd.DataFrame) -> pd.Series:
    return table["text"].str.len() / table["duration_s"]
