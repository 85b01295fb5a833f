"""The promotion test set: transcribed utterances that no compared model was trained or tuned on."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash

from sonant.corpus import tables
from sonant.corpus.segments import check_rejection_rate
from sonant.corpus.settings import IngestSettings, Source
from sonant.corpus.validation import validate_source
from sonant.errors import SonantError
from sonant.text.languages import is_translation
from sonant.utils.console import log_message

_SEGMENT_KEY = ["digest", "channel", "start_s"]


def load_corpus_test_set(corpus: Path) -> pd.DataFrame:
    """The test split's rows of the audio table, with their `lang`, `source_lang`, `text` and `metadata`."""
    if not (corpus / tables.TEXT_FILE).exists():
        raise SonantError(f"there is no test set in {corpus}. Run `dvc repro`, or name one with --test.")
    return _read_transcribed_segments(corpus, filters=[("split", "==", "test")])


def load_source_test_set(source: Source, settings: IngestSettings) -> pd.DataFrame:
    """Loads the source's test split, or the whole source if it declares none."""
    validated = validate_source(str(source.path), source, settings, cache=None)
    check_rejection_rate([validated], settings.max_rejected_share, "`sonant inspect` lists them all")
    if validated.rejects:
        log_message(f"Rejected {len(validated.rejects):,} rows of {source.path}; see `sonant inspect`.")
    with tempfile.TemporaryDirectory() as directory:
        tables.write_audio_table(Path(directory, tables.AUDIO_FILE), validated.segments)
        tables.write_text_table(Path(directory, tables.TEXT_FILE), [validated])
        tables.write_metadata_table(Path(directory, tables.METADATA_FILE), validated.segments)
        test_set = _read_transcribed_segments(Path(directory))
    if test_set.empty:
        raise SonantError(f"{source.path} has no transcribed audio to test on")
    origins = {
        segment.id: (origin.digest, origin.channel, origin.start_s + segment.start_s)
        for segment in validated.segments
        if (origin := segment.entry.origin)
    }
    test_set["origin"] = [origins.get(id) for id in test_set["id"]]
    is_test = test_set["split"] == "test"
    return test_set[is_test] if is_test.any() else test_set


def hash_seen_segments(corpus: Path) -> np.ndarray:
    """Hashes the segments that a model of this corpus was trained or tuned on."""
    return _hash_segments(
        pd.read_parquet(corpus / tables.AUDIO_FILE, columns=_SEGMENT_KEY, filters=[("split", "!=", "test")])
    )


def require_held_out(test_set: pd.DataFrame, corpus: Path) -> None:
    if (is_seen := _match_seen_segments(test_set, hash_seen_segments(corpus))).mean() > 0.5:
        raise SonantError(
            f"{is_seen.sum():,} of the {len(test_set):,} test utterances are training or dev audio. "
            "Set promote.test or --test to held-out audio."
        )


def exclude_seen_segments(test_set: pd.DataFrame, seen_hashes: list[np.ndarray]) -> pd.DataFrame:
    is_seen = _match_seen_segments(test_set, np.concatenate([np.empty(0, np.uint64), *seen_hashes]))
    if is_seen.all():
        raise SonantError(
            "one of the models was trained or tuned on all of the test set. Name another with --test."
        )
    if is_seen.any():
        log_message(
            f"Excluded {is_seen.sum():,} test utterances that a compared model was trained or tuned on."
        )
    return test_set[~is_seen]


def is_translation_set(test_set: pd.DataFrame) -> bool:
    """Whether most references are translations of the speech."""
    pairs = test_set[["source_lang", "lang"]].dropna().itertuples(index=False)
    return sum(is_translation(*pair) for pair in pairs) > len(test_set) / 2


def fingerprint_test_set(test_set: pd.DataFrame) -> str:
    return xxhash.xxh3_128_hexdigest(
        test_set[[*_SEGMENT_KEY, "duration_s", "lang", "text"]].to_csv(index=False).encode()
    )


def _read_transcribed_segments(corpus: Path, filters: list[tuple] | None = None) -> pd.DataFrame:
    columns = ["id", "lang", "source_lang", "text"]
    texts = pd.read_parquet(corpus / tables.TEXT_FILE, columns=columns, filters=filters)
    segments = pd.read_parquet(corpus / tables.AUDIO_FILE, filters=filters).merge(texts, on="id")
    metadata: dict[str, dict[str, str]] = defaultdict(dict)
    if (path := corpus / tables.METADATA_FILE).exists():  # absent before release 0.4
        for id, column, value in pd.read_parquet(path, filters=filters)[["id", "column", "value"]].to_numpy():
            metadata[id][column] = value
    return segments.assign(metadata=[metadata[id] for id in segments["id"]])


def _match_seen_segments(test_set: pd.DataFrame, seen_hashes: np.ndarray) -> np.ndarray:
    """Ingest records a clip of `sonant select` as a span of its original recording, its `origin`."""
    is_seen = np.isin(_hash_segments(test_set), seen_hashes)
    if "origin" in test_set:
        has_origin = test_set["origin"].notna().to_numpy()
        origins = pd.DataFrame(test_set["origin"][has_origin].tolist(), columns=_SEGMENT_KEY)
        is_seen[has_origin] |= np.isin(_hash_segments(origins), seen_hashes)
    return is_seen


def _hash_segments(segments: pd.DataFrame) -> np.ndarray:
    keys = (
        f"{digest} {channel} {start_s:.2f}" for digest, channel, start_s in segments[_SEGMENT_KEY].to_numpy()
    )
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode()) for key in keys), np.uint64)
