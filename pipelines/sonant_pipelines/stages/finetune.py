"""Fine-tunes the model on the transcribed audio, and selects checkpoints on dev."""

from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_pretrained_path
from sonant_pipelines.project.warm_start_plan import WarmStartPlan
from sonant_pipelines.stages.training_runner import run_training


def run(params: Params) -> None:
    inputs = {"encoder": layout.ENCODER, "features": layout.FEATURES, "labels": layout.LABELS}
    start = resolve_pretrained_path(params.encoder.start)
    outputs = {"output": layout.FINETUNED, "cache": layout.FROZEN_OUTPUTS}
    plan = WarmStartPlan.load()
    settings = plan.scale_settings(params.finetune)
    history = run_training(finetune, params, inputs, outputs, settings, start=start, new_ids=plan.new_ids)
    history.filter(regex="^step$|^dev_").dropna().to_csv(layout.VALIDATION, index=False)
