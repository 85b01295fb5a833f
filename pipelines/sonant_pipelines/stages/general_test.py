"""Scores the result and its start on `evaluate.general_test`, to show what adaptation made it forget."""

from pathlib import Path
from typing import Any

import pandas as pd

from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.evaluation.model_metrics import transcribe_test_set
from sonant.evaluation.promotion_test_set import (
    exclude_seen_segments,
    hash_seen_segments,
    load_source_test_set,
)
from sonant.scoring.error_rates import build_error_table
from sonant.scoring.metrics import compute_set_metrics
from sonant.text.normalizer import NORMALIZER_VERSION, get_normalizer_name, normalize
from sonant.utils.console import log_message
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_pretrained_path
from sonant_pipelines.stages.scoring_models import load_start_weights


def score_general_test_set(source: Source, params: Params) -> dict[str, Any]:
    """Return an entry of `metrics.json`."""
    test_set, text = load_source_test_set(source, params.ingest), params.label.text
    try:
        test_set = exclude_seen_segments(test_set, [hash_seen_segments(layout.CORPUS)])
    except SonantError as error:
        raise SonantError(f"evaluate.general_test ({source.path}) has only training or dev audio") from error
    log_message(f"Decoding {len(test_set):,} utterances of evaluate.general_test.")

    def normalize_texts(texts: pd.Series) -> list[str]:
        return [normalize(line, lang, text) for line, lang in zip(texts, test_set["lang"], strict=True)]

    def transcribe(model: Path | str, **options: Any) -> list[str]:
        return normalize_texts(
            transcribe_test_set(model, test_set, get_local_device(params.compute), **options)[0]
        )

    references, start = normalize_texts(test_set["text"]), resolve_pretrained_path(params.encoder.start)
    table = build_error_table(references, transcribe(layout.MODEL), text.symbols).assign(
        reference=references,
        start=transcribe(start, method="greedy", language=params.encoder.language)
        if start and load_start_weights(params)
        else None,
        clip=range(len(references)),
        transcribed=True,
        **dict.fromkeys(("greedy", "phones", "translation")),
    )
    normalizer = get_normalizer_name(test_set["lang"], text)
    return compute_set_metrics(table, text.symbols) | {
        "normalizer": normalizer,
        "normalizer_version": NORMALIZER_VERSION,
    }
