"""Single training steps on any device, configured as a recipe's stages configure them."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from librispeech import MODEL, read_transcripts
from timing import Timer, make_call_timer

from sonant.dataset.labeled import LabeledDataset
from sonant.features.store import FeatureStore
from sonant.models.pretrained.loading import initialize_encoder, transfer_head_weights
from sonant.models.serialization import build_model
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_batches import MultiTaskSampler
from sonant.objectives.finetune_datasets import load_datasets, read_target_languages
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.multitask import MultiTaskObjective
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.trainer import Trainer
from sonant.utils.console import console
from sonant.workflows.adaptation import prepare_finetuning
from sonant.workflows.pretrain import build_pretrainer
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params, load_params
from sonant_pipelines.project.recipes import Recipe
from sonant_pipelines.project.scaffold import render_params
from sonant_pipelines.stages import featurize, ingest, label

CROP_S = 8
UTTERANCE_COUNT = 48
# Far more than a benchmark runs, so that schedules stay at their initial phase.
TOTAL_STEPS = 10_000


@contextlib.contextmanager
def enter_temporary_directory() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def write_manifest(texts: dict[Path, str]) -> Path:
    entries = ({"audio_filepath": str(file), "text": text} for file, text in texts.items())
    (manifest := Path("train.jsonl")).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return manifest.absolute()


def run_data_stages(params: Params) -> Params:
    with console.capture():
        for stage in ingest, label, featurize:
            stage.run(params)
    return params


@contextlib.contextmanager
def prepare_corpus(sources: list[dict[str, Any]], **sections: Any) -> Iterator[Params]:
    """Enter a temporary project with the features and labels of `sources`."""
    with enter_temporary_directory():
        yield run_data_stages(Params(ingest={"sources": sources}, **sections))


@contextlib.contextmanager
def prepare_recipe(recipe: Recipe, corpus: Path) -> Iterator[Params]:
    """`adapt` starts from `MODEL`, which the baselines also load."""
    start = MODEL if recipe == Recipe.adapt else None
    with enter_temporary_directory():
        layout.PARAMS.write_text(render_params(recipe, {"data": [corpus]}, "en", Path(), start))
        yield run_data_stages(load_params())


@contextlib.contextmanager
def prepare_project(librispeech: Path, recipe: Recipe) -> Iterator[Params]:
    """Enter a temporary project with the features and labels of utterances just longer than `CROP_S`."""
    texts = read_transcripts(librispeech.absolute())
    durations_s = {file: soundfile.info(file).duration for file in texts}
    files = sorted((file for file in texts if durations_s[file] > CROP_S + 0.1), key=durations_s.get)
    with enter_temporary_directory():
        manifest = write_manifest({file: texts[file] for file in files[:UTTERANCE_COUNT]})
        with prepare_recipe(recipe, manifest) as params:
            yield params


def describe_device(context: DistributedContext) -> str:
    cuda = context.device.type == "cuda"
    device_name = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} CPU thread(s)"
    return f"{str(context.dtype).removeprefix('torch.')} on {device_name}"


def make_device_timer(step: Callable[[], object], device: torch.device) -> Timer:
    """Synchronises after each step, because CUDA kernels run asynchronously."""
    return make_call_timer(lambda: (step(), torch.get_device_module(device).synchronize()))


def load_train_subset(count: int) -> LabeledDataset:
    """The `count` shortest utterances, repeated if there are too few."""
    train = LabeledDataset.load(FeatureStore(layout.FEATURES), layout.LABELS, "train")
    return train.select_subset(np.resize(np.argsort(train.table["frames"].to_numpy()), count))


def make_pretrain_step(
    config: EncoderSettings, settings: PretrainSettings, batch_size: int, context: DistributedContext
) -> Callable[[], object]:
    """Return a function that runs one training step on `batch_size` crops."""
    store, settings = (
        FeatureStore(layout.FEATURES),
        settings.model_copy(update={"steps": TOTAL_STEPS, "crop_s": CROP_S}),
    )
    encoder, _ = initialize_encoder(config, store)
    trainer = build_pretrainer(encoder, store, settings, 0, context)
    indices = {"train": np.arange(batch_size) % len(trainer.loader.sampler.dataset.frame_counts)}
    return lambda: trainer.train_step(trainer.loader[trainer.state.step + 1, indices])


@contextlib.contextmanager
def prepare_finetune_step(
    params: Params, dataset: LabeledDataset, context: DistributedContext, **overrides: Any
) -> Iterator[tuple[Callable[[], object], Trainer]]:
    """Yield a training step function. Speed perturbation and LayerDrop are off, so its cost is constant."""
    constant_cost = {"augment": params.finetune.augment.model_copy(update={"speed": 0}), "layer_drop": 0}
    settings: FinetuneSettings = params.finetune.model_copy(
        update={"steps": TOTAL_STEPS, "freeze_steps": 0, "batch_s": 1e6} | constant_cost | overrides
    )
    encoder, heads = initialize_encoder(params.encoder, dataset.store)
    model = build_model(encoder, layout.LABELS, settings.heads, read_target_languages(layout.LABELS))
    if heads:
        transfer_head_weights(model, heads)
    datasets = load_datasets(model, dataset, layout.LABELS, settings, context)
    with prepare_finetuning(model.network, datasets, dataset, settings, context, False) as prepared:
        datasets, _, settings = prepared
        sampler = MultiTaskSampler(model, datasets, settings)
        trainer = Trainer(MultiTaskObjective(model, settings, context), sampler, settings, 0, context)
        indices = next(sampler.iter_steps(TOTAL_STEPS, 0))
        yield lambda: trainer.train_step(trainer.loader[trainer.state.step + 1, indices]), trainer
