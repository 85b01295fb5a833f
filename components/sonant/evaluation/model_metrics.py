"""Evaluates a model on a promotion test set, from audio, since models differ in features."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.audio.constants import FRAMES_PER_S, HOP_LENGTH, SAMPLE_RATE
from sonant.audio.decoding import iter_waveform_blocks
from sonant.audio.recording import Recording
from sonant.decoding.settings import DecodingMethod
from sonant.errors import SonantError
from sonant.evaluation.promotion_gate import ModelMetrics
from sonant.features.extraction import is_feature_payload, read_features
from sonant.features.featurize import load_verified_payload
from sonant.inference.model_loading import Device
from sonant.inference.recognizer import Recognizer
from sonant.scoring.ambiguous_capitals import resolve_capitals
from sonant.scoring.error_rates import build_error_table, compute_pooled_rates
from sonant.text.normalizer import normalize
from sonant.utils.console import create_progress_bar
from sonant.utils.parallel import map_shards

# Maximum number of utterances whose samples are in memory.
UTTERANCE_BATCH_SIZE = 256


def score_hypotheses(
    source: Path | str, test_set: pd.DataFrame, outputs: list[str], seconds: float
) -> ModelMetrics:
    """Scores the results of `transcribe_test_set`. `size_mb` is 0 if `source` is a Hugging Face name.

    All texts pass through the default normaliser, whatever `label.text` the model was trained with.
    """
    references, hypotheses = (
        list(map(normalize, lines, test_set["lang"])) for lines in resolve_capitals(test_set["text"], outputs)
    )
    counts = build_error_table(references, hypotheses)
    rates = compute_pooled_rates(counts)
    return ModelMetrics(
        utterances=counts.assign(reference=references, hypothesis=hypotheses),
        wer=rates["wer"],
        cer=rates["cer"],
        real_time_factor=seconds / test_set["duration_s"].sum(),
        size_mb=sum(file.stat().st_size for file in Path(source).rglob("*") if file.is_file()) / 1e6,
    )


def transcribe_test_set(
    source: Path | str,
    test_set: pd.DataFrame,
    device: Device,
    method: DecodingMethod | None = None,
    language: str | None = None,
) -> tuple[pd.Series, float]:
    """Returns the hypotheses, indexed like `test_set`, and the decoding time in seconds.

    `language` replaces each utterance's own, e.g. to select an MMS adapter.
    """
    test_set = test_set.assign(lang=language or test_set["lang"])
    shards = map_shards(partial(_transcribe_shard, source, test_set, device, method), len(test_set))
    return pd.concat(texts for texts, _ in shards).loc[test_set.index], sum(seconds for _, seconds in shards)


def _transcribe_shard(
    source: Path | str, test_set: pd.DataFrame, device: Device, method: DecodingMethod | None, shard: slice
) -> tuple[pd.Series, float]:
    """Returns the hypotheses and the decoding time in seconds."""
    texts, seconds, utterances = dict[int, str](), 0.0, test_set.iloc[shard]
    load_default = cache(partial(Recognizer.load, source, device, method=method))

    def load_for_language(lang: str) -> Recognizer:
        with suppress(SonantError):  # the model has no tag for `lang`; any other error recurs below
            return Recognizer.load(source, device, method=method, language=lang)
        return load_default()

    with create_progress_bar() as bar:
        task = bar.add_task("Decoding", total=len(utterances))
        for lang, group in utterances.sort_values("digest", kind="stable").groupby("lang"):
            recognizer = load_for_language(str(lang))
            for first in range(0, len(group), UTTERANCE_BATCH_SIZE):
                inputs = dict(iter_segment_inputs(group.iloc[first : first + UTTERANCE_BATCH_SIZE]))
                if not texts:  # exclude imports and JIT compilation from the timing
                    recognizer.transcribe(min(inputs.values(), key=len))
                start_time = time.perf_counter()
                transcripts = recognizer.transcribe(list(inputs.values()))
                seconds += time.perf_counter() - start_time
                texts |= {index: line.text for index, line in zip(inputs, transcripts, strict=True)}
                bar.advance(task, len(inputs))
    return pd.Series(texts), seconds


def iter_segment_inputs(batch: pd.DataFrame) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each segment's 16 kHz samples or precomputed features, starting on a 10 ms frame boundary."""
    for _, segments in batch.groupby(["digest", "channel"]):
        [record] = segments.head(1).to_dict("records")
        recording = Recording(*(record[field] for field in Recording._fields))
        payload = load_verified_payload(recording, record["digest"])
        if is_feature_payload(payload):
            values, rate, frame_length = read_features(payload), FRAMES_PER_S, 1
        else:
            values = np.concatenate(list(iter_waveform_blocks(payload, recording.channel)))
            rate, frame_length = SAMPLE_RATE, HOP_LENGTH
        for index, start_s, duration_s in segments[["start_s", "duration_s"]].itertuples():
            first = round(start_s * FRAMES_PER_S) * frame_length
            yield index, values[first : first + round(duration_s * rate)].copy()
