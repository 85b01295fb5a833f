"""Scales the fine-tuning of a large encoder to its family, the corpus size and the device."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.random_crop import RandomCropDataset
from sonant.dataset.sampler import StepSampler
from sonant.errors import SonantError
from sonant.evaluation.validation import ValidationCallback, Validator
from sonant.models.asr_model import AsrNetwork
from sonant.models.encoder import Encoder
from sonant.objectives.finetune_datasets import FinetuneDatasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.warm_start_settings import WarmFinetuneSettings
from sonant.training.distributed import DistributedContext
from sonant.training.freezing import CachedEncoder, cache_frozen_layers, prune_caches
from sonant.training.lora import train_low_rank
from sonant.training.objective import Objective
from sonant.training.settings import LoopSettings
from sonant.training.sizing import get_batch_scale, get_training_size
from sonant.training.summary import TrainingSummary
from sonant.training.trainer import MetricHistory, Trainer
from sonant.utils.settings import Settings
from sonant.workflows.adaptation_presets import COMMON_AUGMENT, COMMON_SETTINGS, get_preset
from sonant.workflows.duration_estimate import log_expected_duration

# Multipliers of a preset's budgets, for a newly initialised token head directly on pretrained layers.
NEW_HEAD_PARAMETER_SCALE = 2

NEW_HEAD_AUDIO_SCALE = 3

# A pretrained encoder's learning rate is too low for a newly initialised head, and for LoRA's adapters.
NEW_HEAD_LR_SCALE = 10

LORA_LR_SCALE = 5

# Validation decodes at most this many seconds of dev per second of training audio, at a third of the cost.
VALIDATION_AUDIO_RATIO = 0.75

MIN_VALIDATION_S = 300

# Cached frozen layers allow only SpecAugment masks.
_NO_PERTURBATION = {
    **dict.fromkeys(("speed", "time_warp_s", "frequency_warp", "equalizer", "contrast", "volume_db"), 0),
    "noise_snr_db": None,
}

AnySettings = TypeVar("AnySettings", bound=Settings)


def freeze_lower_layers(
    encoder: Encoder, settings: LoopSettings, context: DistributedContext, new_head: bool = False
) -> int:
    """Apply `settings.frozen_layers`. Returns the number of frozen layers."""
    layer_count, frozen = len(encoder.blocks.layers), settings.frozen_layers
    if frozen == "auto":
        frozen = layer_count - _count_trainable_layers(encoder, context, new_head)
    if frozen > layer_count:
        raise SonantError(f"frozen_layers is {frozen}, but the encoder has only {layer_count} layers")
    if frozen:
        encoder.freeze_layers(frozen)
        context.log_message(f"training the top {layer_count - frozen} of {layer_count} layers")
    return frozen


def _count_trainable_layers(encoder: Encoder, context: DistributedContext, new_head: bool) -> int:
    layers = encoder.blocks.layers
    if encoder.head_layer_count:  # their learning rate would destroy the pretrained layers
        return encoder.head_layer_count
    if context.device.type != "cpu":
        return len(layers)
    budget = get_preset(encoder).cpu_parameter_budget * (NEW_HEAD_PARAMETER_SCALE if new_head else 1)
    return min(len(layers), max(1, budget // sum(p.numel() for p in layers[-1].parameters())))


@contextmanager
def prepare_finetuning(
    network: AsrNetwork,
    datasets: FinetuneDatasets,
    dev: LabeledDataset,
    settings: FinetuneSettings,
    context: DistributedContext,
    new_head: bool,
    cache_root: Path | None = None,
) -> Iterator[tuple[FinetuneDatasets, LabeledDataset, FinetuneSettings]]:
    """Freeze layers, and yield the datasets, validation set and resolved settings to train with.

    Within the context, `network` has its LoRA adapters, and on a CPU it caches the frozen layers' output
    under `cache_root` (default: with the checkpoint).
    """
    encoder, cache_root = network.encoder, cache_root or context.scratch_directory / "frozen"
    new_head = new_head and not encoder.head_layer_count
    frozen = freeze_lower_layers(encoder, settings, context, new_head)
    audio_s = datasets.paired.table["frames"].sum() / FRAMES_PER_S
    settings = _resolve_settings(settings, encoder, frozen, audio_s, new_head)
    if (frozen or settings.lora_rank) and settings.steps != "auto":
        pass_count = settings.validations + min(settings.validations, settings.average_best) - 1
        budget_s = VALIDATION_AUDIO_RATIO * settings.steps * settings.batch_s / pass_count
        budget_s *= settings.steps_scale if isinstance(settings, WarmFinetuneSettings) else 1
        dev = _sample_validation_set(dev, max(MIN_VALIDATION_S, budget_s), context)
    with ExitStack() as stack:
        cache, pretrained_count = None, len(encoder.blocks.layers) - encoder.head_layer_count - frozen
        if settings.lora_rank:
            encoder.freeze_layers(frozen)
        if frozen and context.device.type == "cpu" and not _needs_lower_layers(network, settings):
            cache = stack.enter_context(cache_frozen_layers(network, frozen, cache_root))
            context.log_message(
                f"caching the output of {frozen} frozen layers; only SpecAugment masks apply to it"
            )
            augment = settings.augment.model_copy(update=_NO_PERTURBATION)
            settings = settings.model_copy(update={"augment": augment})
            if datasets.audio:  # the cache holds whole utterances
                datasets = datasets._replace(audio=datasets.audio.disable_cropping())
        if context.is_main_process:
            prune_caches(cache_root, cache)
        context.barrier()
        if settings.lora_rank:
            layers = network.encoder.blocks.layers[0 if cache else frozen :][: max(0, pretrained_count)]
            stack.enter_context(
                train_low_rank(nn.ModuleList(layers), settings.lora_rank, settings.lora_merge_scale)
            )
        yield datasets, dev, settings


def fit_and_average(
    network: AsrNetwork,
    objective: Objective,
    sampler: StepSampler,
    validator: Validator,
    train: LabeledDataset,
    dev: LabeledDataset,
    settings: FinetuneSettings,
    seed: int,
) -> tuple[MetricHistory, TrainingSummary]:
    """Within `prepare_finetuning`, train `network` and load the checkpoint average that is best on dev."""
    context = validator.context
    if isinstance(settings, WarmFinetuneSettings):
        batch_scale = get_batch_scale(sampler, settings, context)
        full_size = get_training_size(sampler, settings, objective.auto_steps_scale, batch_scale)
        settings = settings.shorten_schedule(full_size.steps)
    validation = ValidationCallback(validator, settings.validations, settings.average_best)
    trainer = Trainer(objective, sampler, settings, seed, context, [validation])
    if settings.family_defaults or settings.frozen_layers:
        log_expected_duration(trainer, train, dev, settings)
    fill_frozen_cache(network, [train, dev], context, _iter_sampled_audio(trainer))
    history = trainer.fit()
    count = validation.load_best_average()
    context.log_message(f"averaged the {count} best checkpoint(s) on dev")
    network.eval()
    resolved = settings.model_dump(mode="json") | trainer.size._asdict()
    return history, TrainingSummary(frozen_layers=settings.frozen_layers, settings=resolved)


def fill_frozen_cache(
    network: AsrNetwork,
    datasets: list[LabeledDataset],
    context: DistributedContext,
    audio: Iterable[np.ndarray] = (),
) -> None:
    if isinstance(encoder := network.encoder, CachedEncoder):
        utterances = [features for dataset in datasets for features in dataset.get_features()]
        encoder.cache.fill([*utterances, *audio][context.rank :: context.world_size])


def _iter_sampled_audio(trainer: Trainer) -> Iterator[np.ndarray]:
    """Yield the utterances that the audio tasks will draw, which in a short run are few of the corpus's."""
    sampler = trainer.loader.sampler
    if isinstance(audio := sampler.datasets.get("audio"), RandomCropDataset):
        steps = sampler.iter_steps(trainer.total_steps, trainer.seed)
        indices = {index for step in steps for index in step.get("audio", ())}
        yield from audio.get_features(np.array(sorted(indices), int))


def _resolve_settings(
    settings: FinetuneSettings, encoder: Encoder, frozen: int, audio_s: float, new_head: bool
) -> FinetuneSettings:
    preset, is_auto = get_preset(encoder), settings.frozen_layers == "auto"
    defaults: dict[str, Any] = {"head_rate_scale": NEW_HEAD_LR_SCALE} if new_head and is_auto else {}
    resolved: dict[str, Any] = {"frozen_layers": frozen}
    if settings.family_defaults:
        defaults |= COMMON_SETTINGS | preset.settings
        if settings.lora_rank and not encoder.head_layer_count:
            defaults["learning_rate"] *= LORA_LR_SCALE
        elif not frozen:
            defaults["learning_rate"] *= preset.unfrozen_rate_scale
        resolved["augment"] = apply_defaults(settings.augment, COMMON_AUGMENT | preset.augment)
    settings = apply_defaults(settings, defaults)
    if (frozen or settings.lora_rank) and settings.steps == "auto" and (is_auto or settings.family_defaults):
        budget_s = preset.cpu_audio_budget_s * math.sqrt(audio_s / 3600)
        resolved["steps"] = math.ceil(budget_s * (NEW_HEAD_AUDIO_SCALE if new_head else 1) / settings.batch_s)
    return settings.model_copy(update=resolved)


def apply_defaults(settings: AnySettings, defaults: dict[str, Any]) -> AnySettings:
    return settings.model_copy(
        update={name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    )


def _sample_validation_set(dev: LabeledDataset, max_s: float, context: DistributedContext) -> LabeledDataset:
    if len(sample := dev.sample_duration(max_s)) == len(dev):
        return dev
    context.log_message(f"validating on {len(sample):,} of the {len(dev):,} dev utterances")
    return sample


def _needs_lower_layers(network: AsrNetwork, settings: FinetuneSettings) -> bool:
    mixes_audio = settings.augment.rooms or settings.augment.noises
    upper_count = len(network.encoder.blocks.layers) - int(settings.frozen_layers)
    return bool(mixes_audio or network.settings.text_layers > upper_count)
