"""Loads the trained model and its start for the tune and evaluate stages, in inference precision."""

from pathlib import Path

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.start_comparison import can_transcribe, prepare_inference
from sonant.features.store import FeatureStore
from sonant.models.asr_model import AsrModel
from sonant.models.pretrained.loading import load_pretrained_model, match_feature_spec
from sonant.models.serialization import load_model
from sonant.training.summary import TrainingSummary
from sonant.utils.device import select_device
from sonant_pipelines.integrations.ray.cluster import get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_encoder_settings


def load_trained_model(directory: Path, params: Params) -> AsrModel:
    return _prepare_model(load_model(directory), TrainingSummary.load(directory), params)


def load_start_weights(params: Params) -> AsrModel | None:
    """Load `encoder.start` as published, for the stored features. None if it is unset or only an encoder."""
    settings = resolve_encoder_settings(params)
    if model := load_pretrained_model(settings.start, settings):
        # With `pretrain.teacher`, the store can have waveforms although the start was trained on filterbanks.
        network, spec = model.network, FeatureStore(layout.FEATURES).spec
        network.encoder = match_feature_spec(network.encoder, spec, str(settings.start)).eval()
    return model


def load_start_model(params: Params, dev: LabeledDataset, summary: TrainingSummary) -> AsrModel | None:
    """Return the start if it can transcribe `dev`. It shares the cache of the layers that training froze."""
    model = load_start_weights(params)
    return _prepare_model(model, summary, params) if model and can_transcribe(model, dev) else None


def _prepare_model(model: AsrModel, summary: TrainingSummary, params: Params) -> AsrModel:
    network = model.network.to(select_device(get_local_device(params.compute)))
    prepare_inference(network, summary.frozen_layers, layout.FROZEN_OUTPUTS)
    return model
