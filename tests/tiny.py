"""Small models and trainers on the `prepared` fixture's features."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from sonant.augment.settings import AugmentSettings
from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.validation import CtcValidator, ValidationCallback
from sonant.features.settings import FeatureSpec
from sonant.features.store import FeatureStore
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.serialization import build_model
from sonant.models.settings import EncoderSettings, HeadSettings
from sonant.objectives.finetune_batches import MultiTaskSampler
from sonant.objectives.finetune_datasets import load_datasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.multitask import MultiTaskObjective
from sonant.objectives.phases import TASK_DATA_KINDS
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.settings import ComputeSettings
from sonant.training.shards import gather_tensor
from sonant.training.trainer import Trainer
from sonant.workflows.pretrain import build_pretrainer
from sonant_pipelines.project import layout

TEMP_DIRECTORY = tempfile.TemporaryDirectory()
NO_AUGMENTATION = AugmentSettings(
    **{name: 0 if isinstance(value, int | float) else None for name, value in AugmentSettings()}
)
DATA2VEC_2 = {"mask": "block", "mask_probability": 0.5, "masks": 2, "skip_masked": True}
CLUSTERS = {"clusters": {"weight": 1, "classes": 8, "unmasked_weight": 0.3}}
JOINT_HEADS = {"text_layers": 1, "decoder": {"layers": 1, "width": 32}}
ALL_TASKS = {"heads": JOINT_HEADS, "phases": [{"tasks": {name: {} for name in TASK_DATA_KINDS}}]}


def make_encoder(**overrides):
    torch.manual_seed(0)
    settings = EncoderSettings(**{"layers": 2, "width": 32, "heads": 2, "front_channels": (4, 8)} | overrides)
    return ConvAttentionEncoder(settings, FeatureSpec())


def make_context(
    checkpoint_path=None, report=lambda *step: None, rank=0, world_size=1, checkpoint_every_s=3600, **compute
):
    checkpoint_path = checkpoint_path or Path(tempfile.mkdtemp(dir=TEMP_DIRECTORY.name), "checkpoint")
    compute = ComputeSettings(precision="float32", checkpoint_every_s=checkpoint_every_s, **compute)
    return DistributedContext(compute, torch.device("cpu"), checkpoint_path, report, rank, world_size)


def load_dataset(prepared, split):
    return LabeledDataset.load(FeatureStore(prepared / layout.FEATURES), prepared / layout.LABELS, split)


def make_model(prepared, dropout=0.1, heads=HeadSettings()):
    return build_model(make_encoder(dropout=dropout), prepared / layout.LABELS, heads, ("en",))


def make_pretrainer(prepared, context, encoder=None, **settings):
    settings = PretrainSettings(**{"batch_s": 6, "crop_s": 1.5, "snapshots": 0} | settings)
    return build_pretrainer(
        encoder or make_encoder(), FeatureStore(prepared / layout.FEATURES), settings, 0, context
    )


def make_finetuner(prepared, context, dropout=0.1, dev=None, **settings):
    settings = FinetuneSettings(**{"batch_s": 6, "validations": 4} | settings)
    labels, model = prepared / layout.LABELS, make_model(prepared, dropout, settings.heads)
    datasets = load_datasets(model, load_dataset(prepared, "train"), labels, settings, context)
    validator = CtcValidator(model, dev or load_dataset(prepared, "dev"), context)
    validation = ValidationCallback(validator, settings.validations, settings.average_best)
    sampler = MultiTaskSampler(model, datasets, settings)
    return Trainer(MultiTaskObjective(model, settings, context), sampler, settings, 0, context, [validation])


def make_deterministic_finetuner(prepared, context, **settings):
    """Without dropout or augmentation."""
    return make_finetuner(prepared, context, dropout=0, augment=NO_AUGMENTATION, **settings)


def load_first_examples(trainer, count):
    """Step 1, on the first `count` examples of the main dataset."""
    return trainer.loader[1, {next(iter(trainer.loader.sampler.datasets)): np.arange(count)}]


def compute_dev_metrics(trainer):
    return trainer.callbacks[0].validator.compute_metrics()


def flatten_gradients(module):
    """Unused parameters contribute zeros."""
    return torch.cat(
        [
            gather_tensor(torch.zeros_like(p) if p.grad is None else p.grad).flatten()
            for p in module.parameters()
        ]
    )


def flatten_parameters(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def inject_nan_loss(trainer, steps):

    def hook(module, arguments, loss):
        if trainer.state.step in steps:
            loss.total = loss.total * torch.nan

    trainer.objective.register_forward_hook(hook)


def limit_batch_size(trainer, max_batch_size, in_backward=True):
    """Raises `OutOfMemoryError` for larger batches; in the backward pass, the heads then have gradients."""

    def check_batch_size(tensor):
        if len(tensor) > max_batch_size:
            raise torch.OutOfMemoryError

    def hook(module, inputs, output):
        if in_backward and output.requires_grad:
            output.register_hook(check_batch_size)
        elif not in_backward:
            check_batch_size(output)

    trainer.objective.encoder.front_end.register_forward_hook(hook)
