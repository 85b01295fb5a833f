"""Training throughput at Base size, relative to the same hardware's large-matmul FLOP/s.

    python benchmarks/throughput.py LIBRISPEECH

A step covers batch loading, the forward and backward passes, the optimizer and the EMA update. Only matmuls,
convolutions and attention count towards its FLOPs.
"""

import math
from collections.abc import Callable
from pathlib import Path

import steps
import typer
from jobs import count_flops, make_context, measure_matmul_flops
from timing import compare_timings

from sonant.audio.constants import FRAMES_PER_S
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant.utils.device import select_device
from sonant_pipelines.project.recipes import Recipe

JOBS = ["data2vec-1", "data2vec-2", "finetune", "adapt"]


def report_throughput(
    title: str, step: Callable[[], object], audio_s: float, context: DistributedContext, rounds: int
) -> None:
    flops = count_flops(step)  # doubles as the warm-up
    compare_timings(
        f"{title}: {audio_s:.0f} s and {flops / 1e9:,.0f} GFLOP per step, {steps.describe_device(context)}",
        {"Sonant": steps.make_device_timer(step, context.device)},
        {"Matmul only": lambda: flops / measure_matmul_flops(context)},
        rounds,
        (flops / 1e9, "GFLOP/s"),
        warm_up=False,
    )


def main(
    librispeech: Path, device: str = "cpu", clips: int = 8, rounds: int = 5, only: list[str] = JOBS
) -> None:
    for job in only:
        with steps.prepare_project(
            librispeech, Recipe.adapt if job == "adapt" else Recipe.librispeech_base
        ) as params:
            context = make_context(select_device(device))
            if job.startswith("data2vec"):
                settings = params.pretrain if job == "data2vec-2" else PretrainSettings(optimizer="adamw")
                crops = math.ceil(clips / math.sqrt(settings.masks))
                step = steps.make_pretrain_step(params.encoder, settings, crops, context)
                report_throughput(
                    f"{job}, {settings.masks} mask(s)", step, crops * steps.CROP_S, context, rounds
                )
            else:
                batch = steps.load_train_subset(clips)
                overrides = {"frozen_layers": 0, "accumulate": 1}
                with steps.prepare_finetune_step(params, batch, context, **overrides) as (step, _):
                    report_throughput(job, step, batch.table["frames"].sum() / FRAMES_PER_S, context, rounds)


if __name__ == "__main__":
    typer.run(main)
