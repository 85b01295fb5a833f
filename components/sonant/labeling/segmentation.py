"""Cuts untranscribed audio into speech segments, by voice activity detection (VAD)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.audio.constants import FRAMES_PER_S
from sonant.features.settings import FeatureSettings
from sonant.inference.chunking import MAX_CHUNK_FRAMES
from sonant.inference.speech_detection import SpeechActivity
from sonant.labeling.clips import ClipReader, list_spans
from sonant.labeling.table import SEGMENT_COLUMNS
from sonant.utils.array_cache import ArrayCache
from sonant.utils.console import create_progress_bar

MAX_PAUSE_S = 1.5

PADDING_S = 0.35

# Inference splits a longer input, so its frozen-layer cache entries would differ from those of training.
MAX_SPEECH_S = MAX_CHUNK_FRAMES / FRAMES_PER_S - 2 * PADDING_S - 0.1

MIN_SPEECH_STEPS = 6  # of 32 ms; fewer are a click or a false alarm


def segment_speech(reader: ClipReader, clips: pd.DataFrame, cache_directory: Path) -> pd.DataFrame:
    """Return `SEGMENT_COLUMNS` and `has_speech`, which is false for a clip that no segment overlaps."""
    speech_times, rows = _detect_speech(reader, clips, ArrayCache(cache_directory)), list[tuple]()
    spans, sources = list_spans(clips), clips["source"].tolist()
    for indices in clips.groupby("run").indices.values():
        starts = np.array([spans[index][1] for index in indices])
        times_s = np.concatenate([speech_times[index] + spans[index][1] for index in indices])
        has_speech = np.zeros(len(indices), bool)
        for start_s, end_s in find_speech_segments(times_s, starts[0], starts[-1] + spans[indices[-1]][2]):
            first, last = starts.searchsorted([start_s + 1e-3, end_s - 1e-3]) - 1
            has_speech[first : last + 1] = True
            index = indices[first]
            rows.append((spans[index][0], sources[index], start_s, round(end_s - start_s, 3), True))
        rows += [
            (spans[index][0], sources[index], *spans[index][1:], False) for index in indices[~has_speech]
        ]
    return pd.DataFrame(rows, columns=[*SEGMENT_COLUMNS, "has_speech"])


def find_speech_segments(times_s: np.ndarray, start_s: float, end_s: float) -> list[tuple[float, float]]:
    """Group the sorted times of speech steps into padded, disjoint segments between `start_s` and `end_s`."""
    utterances = np.split(times_s, np.flatnonzero(np.diff(times_s) > MAX_PAUSE_S) + 1)
    groups = [
        group for times in utterances if len(times) >= MIN_SPEECH_STEPS for group in _split_at_pauses(times)
    ]
    firsts, lasts = (np.array([group[index] for group in groups]) for index in (0, -1))
    midpoints = (lasts[:-1] + firsts[1:]) / 2
    bounds = (
        np.maximum(firsts - PADDING_S, [start_s, *midpoints]),
        np.minimum(lasts + PADDING_S, [*midpoints, end_s]),
    )
    starts, ends = (np.round(start_s + np.round(times - start_s, 2), 6).tolist() for times in bounds)
    return list(zip(starts, ends, strict=True))


def _split_at_pauses(times_s: np.ndarray) -> Iterator[np.ndarray]:
    """Cut at the longest pause that leaves between a third of `MAX_SPEECH_S` and all of it before the cut."""
    while times_s[-1] - times_s[0] > MAX_SPEECH_S:
        earliest_s = times_s[0] + MAX_SPEECH_S / 3
        latest_s = min(times_s[0] + MAX_SPEECH_S, times_s[-1] - MAX_SPEECH_S / 6)
        first, end = times_s.searchsorted([earliest_s, latest_s])
        cut = first + 1 + int(np.diff(times_s[first : end + 1]).argmax())
        yield times_s[:cut]
        times_s = times_s[cut:]
    yield times_s


def _detect_speech(reader: ClipReader, clips: pd.DataFrame, cache: ArrayCache) -> list[np.ndarray]:
    """Return the times of each clip's speech steps. Precomputed features have no waveform: all is speech."""
    spans = list_spans(clips)
    if reader.store.spec.kind == "external":
        return [np.arange(0, duration_s, 1 / FRAMES_PER_S) for _, _, duration_s in spans]
    times = {span: found for span in spans if (found := cache.load(reader.make_key(span))) is not None}
    missing = [span for span in spans if span not in times]
    waveforms = reader.iter_features(missing, FeatureSettings(kind="waveform").spec)
    with create_progress_bar() as bar:
        for span in bar.track(missing, description="Detecting speech"):
            times[span] = SpeechActivity(next(waveforms)).speech_times_s
            cache.save(reader.make_key(span), times[span])
    return [times[span] for span in spans]
