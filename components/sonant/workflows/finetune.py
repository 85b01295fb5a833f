"""Fine-tuning: from an encoder, features and labels to a model directory."""

from collections.abc import Collection
from pathlib import Path

import torch

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.validation import CtcValidator
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.checkpoints.weights import assign_weights
from sonant.models.pretrained.loading import transfer_head_weights
from sonant.models.serialization import (
    CONFIG_FILE,
    AsrModel,
    build_model,
    load_encoder,
    load_heads,
    save_model,
)
from sonant.models.settings import HeadSettings
from sonant.objectives.finetune_batches import MultiTaskSampler
from sonant.objectives.finetune_datasets import FinetuneDatasets, load_datasets, read_target_languages
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.multitask import MultiTaskObjective
from sonant.objectives.warm_start_settings import WarmFinetuneSettings
from sonant.training.distributed import DistributedContext
from sonant.training.summary import TrainingSummary
from sonant.training.trainer import MetricHistory
from sonant.workflows.adaptation import fit_and_average, prepare_finetuning


def finetune(
    context: DistributedContext,
    *,
    encoder: Path,
    features: Path,
    labels: Path,
    output: Path,
    settings: FinetuneSettings,
    seed: int,
    start: str | None = None,
    cache: Path | None = None,
    new_ids: Collection[str] = (),
) -> MetricHistory:
    """`start` names the pretrained checkpoint. `cache` is the directory for the frozen layers' output.

    With `WarmFinetuneSettings`, `encoder` is a trained model, and `new_ids` are the utterances that it lacks.
    """
    if start and "heads" not in settings.model_fields_set and (files := CheckpointFiles(start)).is_sonant:
        heads = HeadSettings(**files.read_json(CONFIG_FILE).get("heads", {}))
        settings = settings.model_copy(update={"heads": heads})
    store = FeatureStore(features)
    train, dev = (LabeledDataset.load(store, labels, split) for split in ("train", "dev"))
    if isinstance(settings, WarmFinetuneSettings):
        # New utterances are seen about as often as in a full run; the others are replayed.
        train = train.repeat_utterances(new_ids, round(1 / settings.steps_scale))
    model, new_head = initialize_model(encoder, labels, settings.heads, seed)
    if isinstance(settings, WarmFinetuneSettings) and not new_ids:
        history, summary = MetricHistory(), TrainingSummary.load(encoder)
    elif not len(train):
        context.log_message("train has no transcripts, so only self-training trains the model")
        history, summary = MetricHistory(), TrainingSummary()
    else:
        history, summary = train_model(model, train, dev, labels, settings, context, seed, new_head, cache)
    if context.is_main_process:
        save_model(model, output)
        summary.save(output)
    return history


def initialize_model(encoder: Path, labels: Path, heads: HeadSettings, seed: int) -> tuple[AsrModel, bool]:
    """Return the model on the saved `encoder`, and whether most of its token head is newly initialised."""
    pretrained, weights = load_encoder(encoder), load_heads(encoder)
    torch.manual_seed(seed)
    model = build_model(pretrained, labels, heads, read_target_languages(labels))
    if model.network.token_head:
        return model, not weights or len(transfer_head_weights(model, weights)) <= len(model.tokens) / 2
    assert weights
    assign_weights(model.network, pretrained.state_dict(prefix="encoder.") | weights.weights)
    return model, False


def train_model(
    model: AsrModel,
    train: LabeledDataset,
    dev: LabeledDataset,
    labels: Path,
    settings: FinetuneSettings,
    context: DistributedContext,
    seed: int,
    new_head: bool,
    cache: Path | None,
) -> tuple[MetricHistory, TrainingSummary]:
    """Train `model` with CTC and the enabled tasks or, without a CTC head, as an encoder-decoder."""
    if model.network.token_head:
        datasets = load_datasets(model, train, labels, settings, context)
        return fit_model(model, datasets, dev, settings, context, seed, new_head, cache)
    from sonant.workflows.finetune_whisper import fit_whisper  # imports transformers

    return fit_whisper(model, train, dev, settings, context, seed, cache)


def fit_model(
    model: AsrModel,
    datasets: FinetuneDatasets,
    dev: LabeledDataset,
    settings: FinetuneSettings,
    context: DistributedContext,
    seed: int,
    new_head: bool = False,
    cache: Path | None = None,
) -> tuple[MetricHistory, TrainingSummary]:
    """Train `model`, and load the checkpoint average that is best on dev."""
    with prepare_finetuning(model.network, datasets, dev, settings, context, new_head, cache) as prepared:
        datasets, dev, settings = prepared
        objective = MultiTaskObjective(model, settings, context)
        sampler = MultiTaskSampler(model, datasets, settings)
        validator = CtcValidator(model, dev, context)
        result = fit_and_average(
            model.network, objective, sampler, validator, datasets.paired, dev, settings, seed
        )
        _warn_if_blank_only(model, dev, context)
    return result


def _warn_if_blank_only(model: AsrModel, dev: LabeledDataset, context: DistributedContext) -> None:
    samples = dev.get_features()[:20] if context.is_main_process and not model.targets else []
    if samples and not any(Recognizer(model).transcribe_features([sample])[0].text for sample in samples):
        context.log_message("the model's output on dev is blank-only. Raise finetune.steps.")
