"""Scores a model and its exports on the same dev utterances, through `Recognizer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.inference.recognizer import Recognizer
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings
from sonant.utils.console import create_progress_bar


class DevScore(NamedTuple):
    wer: float
    changed_count: int
    """Utterances whose normalised text differs from that of the first model."""


def sample_dev_utterances(dev: LabeledDataset, max_duration_s: float) -> LabeledDataset:
    """Return evenly spaced transcribed utterances that last about `max_duration_s`, or all of them."""
    indices = np.flatnonzero(dev.table["transcribed"])
    duration_s = dev.table["frames"].iloc[indices].sum() / FRAMES_PER_S
    if duration_s > max_duration_s:
        count = int(np.ceil(len(indices) * max_duration_s / duration_s))
        indices = indices[np.arange(count) * len(indices) // count]
    return dev.select_subset(indices)


def score_on_dev(
    sources: Sequence[str | Path], dev: LabeledDataset, settings: TextSettings, language: str | None = None
) -> list[DevScore]:
    """Return one score per source. The first is the trained model; `language` selects its MMS adapter."""
    # In float32, so that the reference has no quantisation error. A graph file has its own precision.
    texts = [
        _transcribe_dataset(
            Recognizer.load(source, precision="float32", language=None if index else language), dev, settings
        )
        for index, source in enumerate(sources)
    ]
    counts = [build_error_table(dev.table["text"], hypotheses, settings.symbols) for hypotheses in texts]
    return [
        DevScore(
            to_percent(x["errors"].sum(), x["words"].sum()), int(np.not_equal(texts[0], hypotheses).sum())
        )
        for x, hypotheses in zip(counts, texts, strict=True)
    ]


def _transcribe_dataset(recognizer: Recognizer, dev: LabeledDataset, settings: TextSettings) -> list[str]:
    if (spec := recognizer.engine.spec) != dev.store.spec:
        raise SonantError(
            f"the model takes {spec.kind} features of {spec.bins} bins, but dev is stored as "
            f"{dev.store.spec.kind} features of {dev.store.spec.bins} bins"
        )
    features, texts = dev.get_features(), [""] * len(dev)
    with create_progress_bar() as bar:
        for lang, indices in dev.table.groupby("lang").indices.items():
            engine = recognizer.engine.with_language(str(lang))
            transcripts = engine.transcribe_streams([features[index]] for index in indices)
            pairs = zip(indices, transcripts, strict=True)
            for index, transcript in bar.track(pairs, len(indices), description="Scoring on dev"):
                texts[index] = normalize(transcript.text, str(lang), settings)
    return texts
