"""Pretrains the encoder on all training audio, by masked prediction of data2vec or k-means targets."""

import shutil

from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.splits import reset_directory
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_encoder_settings, resolve_pretrained_path
from sonant_pipelines.project.warm_start_plan import WarmStartPlan


def run(params: Params) -> None:
    if WarmStartPlan.load().version:
        _copy_warm_start_model()
    else:
        _pretrain_encoder(params)
    # DVC would warn about an empty directory in every later stage.
    (layout.SNAPSHOTS / "README").write_text("The encoders that pretraining saved for the probe, if any.\n")


def _copy_warm_start_model() -> None:
    """A model directory is also a valid encoder directory with heads."""
    for directory in layout.ENCODER, layout.SNAPSHOTS:
        reset_directory(directory)
    # DVC outputs may be read-only links into its cache.
    shutil.copytree(
        layout.WARM_START_MODEL, layout.ENCODER, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    write_text_atomic(layout.METRIC_HISTORIES["pretrain"], "step,loss\n")


def _pretrain_encoder(params: Params) -> None:
    """Imports are local, so that a warm start does not load torch."""
    from sonant.workflows.pretrain import pretrain
    from sonant_pipelines.stages.training_runner import run_training

    outputs = {"output": layout.ENCODER, "snapshots": layout.SNAPSHOTS, "cache": layout.TEACHER_OUTPUTS}
    settings = params.pretrain.model_copy(
        update={"teacher": resolve_pretrained_path(params.pretrain.teacher)}
    )
    config = resolve_encoder_settings(params)
    run_training(pretrain, params, {"features": layout.FEATURES}, outputs, settings, encoder_settings=config)
