"""Seconds of filterbank audio that the loader supplies per second, with the model stubbed out.

    python benchmarks/loader.py LIBRISPEECH

The rate per CPU second includes the worker processes. Unlike the wall rate, it ignores other load.
"""

import os
import time
from pathlib import Path

import jobs
import steps
import torch
import typer

from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.loader import StepLoader
from sonant.features.store import FeatureStore
from sonant.models.pretrained.loading import initialize_encoder
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.workflows.pretrain import build_pretrainer
from sonant_pipelines.project import layout


def format_rates(loader: StepLoader, step_count: int, prefetch: bool) -> str:
    """Includes starting the worker processes, and converting each batch to float32."""
    started_at, started_cpu_s, audio_s = time.perf_counter(), sum(os.times()[:4]), 0.0
    for step_data in loader.iter_steps(0, step_count, prefetch):
        for batch in step_data.micro_batches:
            batch.to(torch.device("cpu"))
        audio_s += loader.sampler.get_audio_seconds(step_data.indices)
    wall_s, cpu_s = time.perf_counter() - started_at, sum(os.times()[:4]) - started_cpu_s
    return f"{audio_s / wall_s:9,.0f} s/s {audio_s / cpu_s:9,.0f} s per CPU second"


def main(librispeech: Path, batch_s: float = 64, step_count: int = 1000) -> None:
    with steps.prepare_corpus([{"path": librispeech.absolute(), "split": "train"}]) as params:
        store, context = FeatureStore(layout.FEATURES), jobs.make_context(torch.device("cpu"))
        encoder, _ = initialize_encoder(params.encoder, store)
        train = LabeledDataset.load(store, layout.LABELS, "train")
        trainers = {
            "pretraining": build_pretrainer(encoder, store, PretrainSettings(batch_s=batch_s), 0, context),
            "fine-tuning": jobs.build_finetuner(
                encoder, train, layout.LABELS, FinetuneSettings(batch_s=batch_s), context
            ),
        }
        for name, trainer in trainers.items():
            for mode, prefetch in {"in process": False, "prefetched": True}.items():
                print(f"{name}, {mode}: {format_rates(trainer.loader, step_count, prefetch)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
