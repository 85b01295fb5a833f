"""Reads time spans of a corpus's audio, as the stored features or as those of another model."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.audio.constants import FRAMES_PER_S
from sonant.audio.recording import Recording
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks
from sonant.features.featurize import load_verified_payload, slice_segment_frames
from sonant.features.settings import FeatureSpec
from sonant.features.store import FeatureStore

Span = tuple[str, float, float]
"""The id of the clip in which a span starts, its start in the recording, and its duration, in seconds."""


def list_spans(segments: pd.DataFrame) -> list[Span]:
    return list(zip(segments["id"], segments["start_s"], segments["duration_s"], strict=True))


class ClipReader:
    """A span may continue through the consecutive clips into which ingest split a long recording."""

    def __init__(self, store: FeatureStore, audio_table: Path) -> None:
        self.store = store
        rows = store.index[["id"]].assign(row=np.arange(len(store)))
        clips = pd.read_parquet(audio_table).merge(rows, on="id")
        previous = clips.shift()
        is_continuation = (
            clips["id"].str.contains(r"-piece\d{4}")
            & (clips["digest"] == previous["digest"])
            & (clips["channel"] == previous["channel"])
            & np.isclose(clips["start_s"], previous["start_s"] + previous["duration_s"], rtol=0, atol=1e-3)
        )
        self.clips = clips.assign(run=(~is_continuation).cumsum())
        """The audio table, with each clip's store index (`row`). Consecutive clips have the same `run`."""
        self._records = self.clips.to_dict("records")
        self._indices = {id: index for index, id in enumerate(self.clips["id"])}

    def select_untranscribed(self, train: LabeledDataset) -> pd.DataFrame:
        return self.clips[(self.clips["split"] == "train") & ~self.clips["id"].isin(train.table["id"])]

    def make_key(self, span: Span) -> str:
        """Identifies the samples of `span`, whatever the names of its file, source and clip."""
        clip = self._records[self._indices[span[0]]]
        return f"{clip['digest']}-{clip['channel']}-{round(span[1] * 1000)}-{round(span[2] * 1000)}"

    def read_stored_features(self, span: Span) -> np.ndarray:
        id, start_s, duration_s = span
        first_index, parts = self._indices[id], list[np.ndarray]()
        for index in range(first_index, len(self._records)):
            clip = self._records[index]
            first = round((start_s - clip["start_s"]) * FRAMES_PER_S)
            end = first + round(duration_s * FRAMES_PER_S)
            if clip["run"] != self._records[first_index]["run"] or (parts and end <= 0):
                break
            parts.append(self.store[clip["row"]][max(0, first) : end])
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def iter_features(self, spans: list[Span], spec: FeatureSpec) -> Iterator[np.ndarray]:
        """Decodes the recordings again if the store has another feature type than `spec`."""
        if spec == self.store.spec:
            return map(self.read_stored_features, spans)
        if "external" in (spec.kind, self.store.spec.kind):
            raise SonantError(
                f"the teacher needs {spec.kind} features of {spec.bins} bins, but the corpus has "
                f"{self.store.spec.kind} features of {self.store.spec.bins} bins"
            )

        @lru_cache(1)
        def decode_recording(recording: Recording, digest: str) -> np.ndarray:
            payload = load_verified_payload(recording, digest)
            return np.concatenate(list(iter_feature_blocks(payload, spec, channel=recording.channel)))

        def read_span(span: Span) -> np.ndarray:
            clip = self._records[self._indices[span[0]]]
            recording = Recording._make(clip[name] for name in Recording._fields)
            return slice_segment_frames(decode_recording(recording, clip["digest"]), *span[1:], spec)

        return map(read_span, spans)


class SegmentStore(FeatureStore):
    """The reader's store, followed by one row per span. `index` lists only the original rows."""

    def __init__(self, reader: ClipReader, spans: list[Span]) -> None:
        vars(self).update(vars(reader.store))
        self._reader, self._spans = reader, spans

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self):
            return super().__getitem__(index)
        return self._reader.read_stored_features(self._spans[index - len(self)])

    def __reduce__(self) -> tuple:
        return SegmentStore, (self._reader, self._spans)
