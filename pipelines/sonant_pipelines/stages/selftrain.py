"""Self-trains on the pseudo-labels of the untranscribed audio."""

import shutil

from sonant.corpus import tables
from sonant.labeling.table import read_pseudo_labels
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.warm_start_plan import WarmStartPlan


def run(params: Params) -> None:
    plan = WarmStartPlan.load()
    if plan.keeps_weights or not params.selftrain.steps or read_pseudo_labels(layout.PSEUDO_LABELS).empty:
        # Disabled: copy the model without importing torch.
        shutil.copytree(layout.FINETUNED, layout.SELFTRAINED, dirs_exist_ok=True)
        layout.METRIC_HISTORIES["selftrain"].write_text("step,loss\n")
        return
    from sonant.workflows.selftrain import selftrain
    from sonant_pipelines.stages.training_runner import run_training

    inputs = {
        "model": layout.FINETUNED,
        "encoder": layout.ENCODER,
        "audio": layout.CORPUS / tables.AUDIO_FILE,
        "features": layout.FEATURES,
        "labels": layout.LABELS,
        "lm": layout.get_decoding_lm(),
        "pseudo_labels": layout.PSEUDO_LABELS,
    }
    options = {name: getattr(params, name) for name in ("label", "pseudo_label", "tune")}
    options["finetune"] = plan.scale_settings(params.finetune)
    outputs = {
        "output": layout.SELFTRAINED,
        "cache": layout.FROZEN_OUTPUTS,
        "label_cache": layout.PSEUDO_LABEL_CACHE,
    }
    run_training(selftrain, params, inputs, outputs, params.selftrain, **options)
