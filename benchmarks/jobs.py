"""Trainers and FLOP counts for the training benchmarks. Imports nothing of the pipeline."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import benchmark, flop_counter

from sonant.dataset.labeled import LabeledDataset
from sonant.models.encoder import Encoder
from sonant.models.serialization import build_model
from sonant.objectives.finetune_batches import MultiTaskSampler
from sonant.objectives.finetune_datasets import load_datasets, read_target_languages
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.multitask import MultiTaskObjective
from sonant.training.distributed import DistributedContext
from sonant.training.settings import ComputeSettings
from sonant.training.trainer import Trainer

MATRIX_SIZES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}


def make_context(device: torch.device, precision: str = "auto", **compute: Any) -> DistributedContext:
    """Its checkpoint directory is in the working directory."""
    checkpoint = Path(tempfile.mkdtemp(dir="."), "checkpoint")
    return DistributedContext(
        ComputeSettings(precision=precision, **compute),
        device,
        checkpoint,
        lambda *_: None,
        log_fn=lambda message: None,
    )


def build_finetuner(
    encoder: Encoder,
    train: LabeledDataset,
    labels: Path,
    settings: FinetuneSettings,
    context: DistributedContext,
) -> Trainer:
    """Trains all layers under new heads, without validation."""
    model = build_model(encoder, labels, settings.heads, read_target_languages(labels))
    sampler = MultiTaskSampler(model, load_datasets(model, train, labels, settings, context), settings)
    return Trainer(MultiTaskObjective(model, settings, context), sampler, settings, 0, context)


def count_conv_backward_flops(
    grad_output: torch.Size, _: Any, weight: torch.Size, *rest: Any, **__: Any
) -> int:
    """Replaces torch's formula, which ignores `groups` and so overcounts depthwise convolutions."""
    output_mask = rest[-1]
    return 2 * math.prod(grad_output) * math.prod(weight[1:]) * sum(output_mask[:2])


def count_flops(step: Callable[[], object]) -> int:
    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: count_conv_backward_flops,
        torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0],
        # torch has no formula for CPU attention. Recomputation in the backward pass is excluded.
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: (
            flop_counter.sdpa_flop_count(q, k, v)
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, v, *__, **___: (
            2 * flop_counter.sdpa_flop_count(q, k, v)
        ),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return counter.get_total_flops()


def measure_matmul_flops(context: DistributedContext) -> float:
    """Return the peak FLOP/s over `MATRIX_SIZES`."""
    rates = []
    for size in MATRIX_SIZES[context.device.type]:
        a, b, c = torch.randn(3, size, size, dtype=context.dtype, device=context.device)
        variables = {"torch": torch, "a": a, "b": b, "c": c}
        timer = benchmark.Timer(
            "torch.mm(a, b.T, out=c)", globals=variables, num_threads=torch.get_num_threads()
        )
        rates.append(2 * size**3 / timer.blocked_autorange(min_run_time=0.1).median)
    return max(rates)
