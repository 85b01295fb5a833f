"""Ablation of a recipe: test WER, CER and run time of each variant.

    python benchmarks/ablation.py PROJECT [--steps N] [--only VARIANT...]

PROJECT must have completed `finetune`; its encoder, fine-tuned model and params are reused. `--steps`
overrides `finetune.steps`. Checkpoints and decoding settings are selected on dev.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.decoder_tuning import tune_decoder
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.models.serialization import load_model
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.scoring.error_rates import build_error_table, compute_pooled_rates
from sonant.training.distributed import DistributedContext
from sonant.utils.device import select_device
from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import load_params

UNTRAINED_ENCODER = layout.SNAPSHOTS / "step-0"
FROM_SCRATCH = {"learning_rate": 0.005, "head_rate_scale": 3, "freeze_steps": 0}
TEXT_TASKS = {
    "heads": {"text_layers": 2},
    "text": {"batch_s": 60},
    "phases": [
        {"tasks": {"speech_to_text": {}, "speech_to_phonemes": {}, "text_from_phonemes": {"weight": 0.5}}}
    ],
}
TRAINED_VARIANTS = {
    "labels": (UNTRAINED_ENCODER, FROM_SCRATCH | {"phone_weight": 0}),
    "pretraining": (layout.ENCODER, {"phone_weight": 0}),
    "phonemes": (layout.ENCODER, {}),
    "text": (layout.ENCODER, TEXT_TASKS),
    "scratch": (UNTRAINED_ENCODER, FROM_SCRATCH),
}
VARIANTS = [*TRAINED_VARIANTS, "finetuned", "lm"]


def build_recognizer(variant, params, steps, dev, temp_dir):
    if variant in TRAINED_VARIANTS:
        encoder, overrides = TRAINED_VARIANTS[variant]
        settings = FinetuneSettings(
            **params.finetune.model_dump() | overrides | ({"steps": steps} if steps else {})
        )
        context = DistributedContext(
            params.compute, select_device(), temp_dir / "checkpoint", lambda *_: None
        )
        inputs = {"encoder": encoder, "features": layout.FEATURES, "labels": layout.LABELS}
        finetune(context, **inputs, output=temp_dir / "model", settings=settings, seed=params.seed)
        return Recognizer.load(temp_dir / "model")
    model = load_model(layout.FINETUNED)
    strategy = (
        tune_decoder(model, layout.LANGUAGE_MODEL, dev, params.tune, params.label.text).strategy
        if variant == "lm"
        else None
    )
    return Recognizer(model, strategy)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    with contextlib.chdir(args.project):
        params, store = load_params(), FeatureStore(layout.FEATURES)
        dev, test = (LabeledDataset.load(store, layout.LABELS, split) for split in ("dev", "test"))
        for variant in args.only:
            with tempfile.TemporaryDirectory() as temp_dir:
                start = time.perf_counter()
                recognizer = build_recognizer(variant, params, args.steps, dev, Path(temp_dir))
                minutes = (time.perf_counter() - start) / 60
            hypotheses = [
                transcript.text for transcript in recognizer.transcribe_features(test.get_features())
            ]
            rates = compute_pooled_rates(build_error_table(test.table["text"], hypotheses))
            print(
                f"{variant:<12} WER {rates['wer']:.1f}  CER {rates['cer']:.1f}  {minutes:.1f} min", flush=True
            )


if __name__ == "__main__":
    main()
