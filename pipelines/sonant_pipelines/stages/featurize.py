"""Extracts and stores the features of all ingested audio."""

from sonant.corpus import tables
from sonant.features.featurize import featurize
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_project_features


def run(params: Params) -> None:
    settings = resolve_project_features(params)
    if settings != params.featurize:
        names = " with the teacher ".join(
            filter(None, (params.encoder.start, params.pretrain.active_teacher))
        )
        log_message(f"Storing {settings.kind} features, as {names} requires.")
    summary = featurize(layout.CORPUS / tables.AUDIO_FILE, settings, layout.FEATURES, layout.CACHE)
    cache_note = f"; {summary.decoded:,} recordings were not in the cache" if summary.decoded else ""
    log_message(f"Stored {summary.frames:,} frames of {summary.utterances:,} utterances{cache_note}.")
