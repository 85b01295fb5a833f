"""Compares two models, for `sonant compare` and for the report's section on the champion."""

import tempfile
from pathlib import Path

import pandas as pd

from sonant.errors import SonantError
from sonant.evaluation.comparison import compare_models
from sonant.evaluation.promotion_test_set import load_corpus_test_set
from sonant.inference.model_loading import Device, resolve_model_source
from sonant.scoring.comparison_format import Comparison
from sonant.utils.console import log_message
from sonant_pipelines.integrations.mlflow.aliases import find_champion
from sonant_pipelines.integrations.mlflow.registry import download_model
from sonant_pipelines.integrations.mlflow.versions import resolve_version
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages.cached_scoring import exclude_seen_utterances, score_model


def compare_model_specs(specs: tuple[str, str], test_set: pd.DataFrame, device: Device) -> Comparison:
    """Each spec is a model directory, an export, a registry URI or a Hugging Face name."""
    # Inside the project, if there is one, so that cluster nodes can read the models.
    with tempfile.TemporaryDirectory(dir=layout.CACHE if layout.CACHE.is_dir() else None) as temp_directory:
        (name_a, source_a), (name_b, source_b) = (
            _fetch_model(spec, Path(temp_directory, str(index))) for index, spec in enumerate(specs)
        )
        test_set = exclude_seen_utterances(test_set, [source_a, source_b])
        a = score_model(name_a, source_a, test_set, device)
        b = score_model(name_b, source_b, test_set, device)
    return compare_models(test_set, (name_a, name_b), a, b)


def compare_with_champion(params: Params) -> Comparison | None:
    """Compares on the test split. Returns None without a champion; an unreachable one fails no stage."""
    try:
        if version := params.evaluate.compare_champion and find_champion(params.registry.name):
            specs = f"models:/{params.registry.name}/{version}", str(layout.MODEL)
            test_set = load_corpus_test_set(layout.CORPUS)
            return compare_model_specs(specs, test_set, get_local_device(params.compute))
    except SonantError as error:
        log_message(f"The report has no comparison with the champion: {error}")
    return None


def _fetch_model(spec: str, destination: Path) -> tuple[str, Path | str]:
    """Returns the model's name, with an alias replaced by its version, and its path or Hugging Face name."""
    if spec.startswith("models:/"):
        version = resolve_version(spec)
        uri = f"models:/{spec.split('/')[1].partition('@')[0]}/{version}"
        return uri, download_model(uri, destination)
    with resolve_model_source(spec) as source:
        return spec, source
