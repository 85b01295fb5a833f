"""Scores models from audio, for the promotion gate, the report and `sonant compare`."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.evaluation.model_metrics import score_hypotheses, transcribe_test_set
from sonant.evaluation.promotion_gate import ModelMetrics
from sonant.evaluation.promotion_test_set import (
    exclude_seen_segments,
    fingerprint_test_set,
    hash_seen_segments,
)
from sonant.inference.model_loading import Device
from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code, hash_paths
from sonant_pipelines.stages.lineage import SEEN_HASHES_FILE

MAX_CACHE_ENTRIES = 16


def exclude_seen_utterances(test_set: pd.DataFrame, models: Sequence[Path | str]) -> pd.DataFrame:
    """Only downloaded versions and this project's models record what they were trained or tuned on."""
    seen_hashes = []
    for directory in (model.resolve() for model in models if isinstance(model, Path)):
        if (hashes_path := directory.parent / SEEN_HASHES_FILE).is_file():
            seen_hashes.append(np.fromfile(hashes_path, "<u8"))
        elif directory.parent == layout.MODEL.parent.resolve() and layout.CORPUS.exists():
            seen_hashes.append(hash_seen_segments(layout.CORPUS))
    return exclude_seen_segments(test_set, seen_hashes)


def score_model(
    name: str,
    source: Path | str,
    test_set: pd.DataFrame,
    device: Device,
    language: str | None = None,
    refresh: bool = False,
) -> ModelMetrics:
    """In a project, a model directory's hypotheses are cached by content. `refresh` decodes them again."""
    cache_path = None
    if isinstance(source, Path) and source.is_dir() and layout.PARAMS.exists():
        code = hash_module_code(transcribe_test_set.__module__)
        key = hash_paths([source], salt=f"{code} {fingerprint_test_set(test_set)} {device} {language}")
        cache_path = layout.TEST_HYPOTHESES / f"{key}.json"
    if cache_path and cache_path.exists() and not refresh:
        hypotheses, seconds = json.loads(cache_path.read_bytes())
        cache_path.touch()
    else:
        log_message(f"Decoding {len(test_set):,} utterances with {name}.")
        texts, seconds = transcribe_test_set(source, test_set, device, language=language)
        hypotheses = texts.tolist()
        if cache_path:
            write_text_atomic(cache_path, json.dumps([hypotheses, seconds]))
            _evict_oldest_entries()
    return score_hypotheses(source, test_set, hypotheses, seconds)


def _evict_oldest_entries() -> None:
    paths = sorted(layout.TEST_HYPOTHESES.glob("*.json"), key=lambda path: path.stat().st_mtime)
    for path in paths[:-MAX_CACHE_ENTRIES]:
        path.unlink(missing_ok=True)
