"""Pretraining: from stored features to an encoder directory."""

import shutil
from functools import partial
from pathlib import Path

import torch

from sonant.augment.recordings import collate_with_recordings
from sonant.dataset.random_crop import RandomCropDataset
from sonant.dataset.sampler import StepSampler
from sonant.features.store import FeatureStore
from sonant.models.encoder import Encoder
from sonant.models.pretrained.loading import initialize_encoder
from sonant.models.serialization import save_encoder
from sonant.models.settings import EncoderSettings
from sonant.objectives.data2vec import Data2VecObjective
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.objectives.pretrained_teacher import PretrainedTeacher, TeacherTargetDataset
from sonant.training.callbacks import Callback, EncoderSnapshotCallback
from sonant.training.collapse import CollapseCheck
from sonant.training.distributed import DistributedContext
from sonant.training.trainer import MetricHistory, Trainer
from sonant.workflows.adaptation import freeze_lower_layers


def pretrain(
    context: DistributedContext,
    *,
    features: Path,
    output: Path,
    snapshots: Path,
    encoder_settings: EncoderSettings,
    settings: PretrainSettings,
    seed: int,
    cache: Path | None = None,
) -> MetricHistory:
    """Pretrain on the training split's audio. With `settings.steps` 0, save the initial encoder.

    `cache` is the directory for the targets of `settings.teacher`.
    """
    store = FeatureStore(features)
    torch.manual_seed(seed)
    encoder, heads = initialize_encoder(encoder_settings, store)
    history = []
    if settings.steps != 0:
        trainer = build_pretrainer(encoder, store, settings, seed, context, cache, encoder_settings.language)
        history = trainer.fit()
    elif settings.teacher:
        context.log_message("pretrain.teacher is unused, since pretrain.steps is 0")
    if context.is_main_process:
        save_encoder(encoder, output, heads)
        shutil.rmtree(snapshots, ignore_errors=True)
        context.scratch_directory.mkdir(parents=True, exist_ok=True)
        shutil.copytree(context.scratch_directory, snapshots)
    return history


def build_pretrainer(
    encoder: Encoder,
    store: FeatureStore,
    settings: PretrainSettings,
    seed: int,
    context: DistributedContext,
    cache: Path | None = None,
    language: str | None = None,
) -> Trainer:
    """The trainer updates `encoder` in place. `cache` and `language` apply to `settings.teacher`."""
    backbone = encoder.get_backbone()
    freeze_lower_layers(backbone, settings, context)
    collate_fn = partial(collate_with_recordings, settings=settings.augment)
    if settings.teacher:
        root = cache or context.checkpoint_path.with_suffix(".teacher")
        teacher = PretrainedTeacher(settings, store.spec, root, context.device, language)
        audio = RandomCropDataset(
            store,
            lambda lengths: backbone.get_output_lengths(lengths) * (teacher.get_output_lengths(lengths) > 0),
            settings.crop_s,
            collate_fn,
        )
        teacher.fill_cache(audio.get_features(), context)
        targets = TeacherTargetDataset(audio, teacher)
    else:
        audio, targets = (
            RandomCropDataset(store, backbone.get_output_lengths, settings.crop_s, collate_fn),
            None,
        )
    objective = Data2VecObjective(backbone, settings, context, targets.width if targets else None)
    callbacks: list[Callback] = [
        CollapseCheck(objective.compute_representations, audio, settings.warmup_share, context)
    ]
    if settings.snapshots and context.is_main_process:
        callbacks.append(EncoderSnapshotCallback(encoder, context.scratch_directory, settings.snapshots))
    sampler = StepSampler(targets or audio, settings.batch_s, settings.sampling_alpha)
    return Trainer(objective, sampler, settings, seed, context, callbacks)
