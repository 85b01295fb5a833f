"""Hashes of the data that a model was trained on, for comparison with a later corpus."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xxhash

from sonant.corpus import tables
from sonant.utils.splits import get_split_path

_AUDIO_KEY = ["digest", "channel", "start_s", "duration_s"]

_TEXT_KEY = ["lang", "text", "source_lang", "source_text"]


class DataRecord(NamedTuple):
    """64-bit hashes of contents, which do not depend on ids, paths or order."""

    audio: np.ndarray
    """One per training segment."""
    transcribed_audio: np.ndarray
    """The subset of `audio` that has a transcript."""
    transcripts: np.ndarray
    """One per transcribed training segment, of its audio and text."""
    plain_text: np.ndarray
    """One per line that a text task trains on."""

    @classmethod
    def from_corpus(cls, corpus: Path, with_untranscribed: bool, with_text: bool) -> Self:
        transcribed = read_transcribed_rows(corpus)
        audio = _read_training_audio(corpus) if with_untranscribed else transcribed
        lines = _read_training_text(corpus, paired=False) if with_text else transcribed[:0]
        return cls(
            _hash_rows(audio[_AUDIO_KEY]),
            _hash_rows(transcribed[_AUDIO_KEY]),
            transcribed["hash"].to_numpy(),
            _hash_rows(lines[_TEXT_KEY]),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(*(arrays[name] for name in cls._fields))

    def save(self, path: Path) -> None:
        np.savez(path, **self._asdict())


def read_transcribed_rows(corpus: Path) -> pd.DataFrame:
    """Return the training split's transcribed segments, with their `DataRecord.transcripts` as `hash`."""
    rows = _read_training_audio(corpus).merge(_read_training_text(corpus, paired=True), on="id")
    return rows.assign(hash=_hash_rows(rows[_AUDIO_KEY + _TEXT_KEY]))


def _read_training_audio(corpus: Path) -> pd.DataFrame:
    return pd.read_parquet(get_split_path(corpus / tables.AUDIO_FILE, "train"), columns=["id", *_AUDIO_KEY])


def _read_training_text(corpus: Path, paired: bool) -> pd.DataFrame:
    path = get_split_path(corpus / tables.TEXT_FILE, "train")
    return pd.read_parquet(path, columns=["id", *_TEXT_KEY], filters=[("paired", "==", paired)])


def _hash_rows(table: pd.DataFrame) -> np.ndarray:
    """Times are rounded to 1 ms. Nulls become empty strings, as pandas versions differ in their type."""
    rows = table.round(3).fillna("").itertuples(index=False)
    keys = ("\t".join(map(str, row)).encode() for row in rows)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64)
