"""Runs a training workflow as a resumable stage, in process or on Ray, with progress reporting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sonant.objectives.finetune_settings import SelftrainSettings
from sonant.training.callbacks import is_interval_step
from sonant.training.distributed import DistributedContext, ProgressCallback
from sonant.training.settings import LoopSettings
from sonant.training.trainer import MetricHistory
from sonant.utils.console import create_progress_bar, log_message
from sonant.utils.device import select_device
from sonant.utils.splits import get_split_path
from sonant_pipelines.integrations.mlflow.tracking import open_metric_logger
from sonant_pipelines.integrations.ray.cluster import connect_cluster, get_cluster_address, get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.checkpoints import mark_finished, prepare_checkpoint_path
from sonant_pipelines.project.fingerprints import hash_module_code, hash_paths
from sonant_pipelines.project.params import Params

PROGRESS_MESSAGE_COUNT = 10

METRIC_FORMATS = {"loss": "loss {:.3f}", "dev_wer": "dev WER {:.1f}%"}


def run_training(
    workflow: Callable[..., MetricHistory],
    params: Params,
    inputs: dict[str, Path],
    outputs: dict[str, Path],
    settings: LoopSettings | SelftrainSettings,
    **options: Any,
) -> pd.DataFrame:
    """Run `workflow`, whose name is the stage name, on every worker. Save and return its metric history."""
    stage = workflow.__name__
    options |= {"settings": settings, "seed": params.seed}
    # The scan fingerprint covers the other inputs, such as noise files and the pretrained checkpoint.
    fingerprints = list(layout.SCAN.glob(f"{stage}.json"))
    # Some defaults depend on whether a key is set explicitly, so those keys are part of the hash.
    explicit_keys = sorted(settings.model_fields_set)
    salt = f"{hash_module_code(workflow.__module__)} {options} {explicit_keys}"
    paths = [path for name, directory in inputs.items() for path in _list_training_paths(name, directory)]
    # Feature shards are too large to reread. The metadata beside them has their digests.
    key = hash_paths([*paths, *fingerprints], salt=salt, excluded_suffix=".f16")
    checkpoint = prepare_checkpoint_path(stage, key)
    directories = {name: path.absolute() for name, path in (inputs | outputs).items()}
    job = partial(workflow, **directories, **options)
    compute = params.compute
    # With zero steps only the initial weights are written, so start neither Ray nor MLflow.
    reporter = _open_progress_reporter(stage, params) if settings.steps else nullcontext(lambda *step: None)
    with reporter as on_progress:
        if settings.steps and (compute.workers > 1 or get_cluster_address()):
            with connect_cluster(compute.workers):
                from sonant_pipelines.integrations.ray.train import run_on_workers

                history = run_on_workers(job, compute, checkpoint, on_progress)
        else:
            device = select_device(get_local_device(compute))
            history = job(DistributedContext(compute, device, checkpoint, on_progress))
    table = pd.DataFrame(history or {"step": [], "loss": []})
    layout.METRIC_HISTORIES[stage].parent.mkdir(exist_ok=True)
    table.to_csv(layout.METRIC_HISTORIES[stage], index=False)
    mark_finished(checkpoint)
    return table


def _list_training_paths(name: str, path: Path) -> list[Path]:
    """Exclude the test split of the input `name`, so that training resumes after test data changes."""
    if name in ("labels", "audio"):
        table = path / "labels.parquet" if name == "labels" else path
        return [get_split_path(table, split) for split in ("train", "dev")]
    return [path / "train", path / "dev"] if name == "features" else [path]


@contextmanager
def _open_progress_reporter(stage: str, params: Params) -> Iterator[ProgressCallback]:
    """Yield a callback that updates the progress bar and logs metrics to MLflow."""
    unreported: dict[str, tuple[float, int]] = {}
    with open_metric_logger(params, stage) as log_point, create_progress_bar() as bar:
        task = bar.add_task(stage, total=None)

        def on_progress(step: int, steps: int, point: dict[str, float]) -> None:
            bar.update(task, completed=step, total=steps)
            if point:
                log_point({"step": step} | point)
                unreported.update({name: (point[name], step) for name in METRIC_FORMATS if name in point})
            if is_interval_step(step, steps, PROGRESS_MESSAGE_COUNT):
                log_message(_format_progress(step, steps, unreported))
                unreported.clear()

        yield on_progress


def _format_progress(step: int, steps: int, metrics: dict[str, tuple[float, int]]) -> str:
    """`metrics` maps a name to (value, step). A dev metric from an earlier step is labelled with it."""
    parts = [f"step {step} of {steps}"]
    for name, template in METRIC_FORMATS.items():
        if name in metrics:
            value, metric_step = metrics[name]
            is_earlier = name.startswith("dev_") and metric_step != step
            parts.append(template.format(value) + (f" at step {metric_step}" if is_earlier else ""))
    return ", ".join(parts)
