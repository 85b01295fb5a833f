"""Ablation of the speech-text tasks: greedy dev WER and CER of each, with the same steps and seed.

    python benchmarks/task_ablation.py PROJECT [--steps N] [--labeled-minutes M] [--only VARIANT...] [--tune]

PROJECT must have completed `lm` and `pretrain`, and needs a text source. Its `finetune` params and its
frozen-layer cache are used. With `--labeled-minutes`, the other training utterances serve as audio alone.
`--tune` adds the best dev WER of each decoding method. Each result is appended to `--output`, and a variant
that is already there is not run again.
"""

import argparse
import contextlib
import json
import math
import tempfile
import time
from pathlib import Path

import pandas as pd

from sonant.corpus import tables
from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.labels import write_labels
from sonant.evaluation.decoder_tuning import tune_decoder
from sonant.features.store import FeatureStore
from sonant.objectives.finetune_datasets import load_datasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.text.vocabulary import load_vocabulary
from sonant.training.distributed import DistributedContext
from sonant.training.freezing import cache_frozen_layers
from sonant.utils.device import select_device
from sonant.workflows.finetune import fit_model, initialize_model
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import load_params

DECODER, TEXT_LAYERS = {"decoder": {"layers": 2}}, {"text_layers": 2}
PHONEMES = {"speech_to_phonemes": 1}
TRANSCRIPT = PHONEMES | {"transcript_from_phonemes": 1}

# The heads, and the task weights besides `speech_to_text`.
VARIANTS = {
    "ctc": ({}, {}),
    "speech_to_phonemes": ({}, PHONEMES),
    "masked_speech": ({}, PHONEMES | {"masked_speech": 1}),
    "text_from_phonemes": (TEXT_LAYERS, PHONEMES | {"text_from_phonemes": 0.5}),
    "decoder": (DECODER, PHONEMES),
    "speech_to_codes": (DECODER, PHONEMES | {"speech_to_codes": 1}),
    "transcript_from_phonemes": (DECODER | TEXT_LAYERS, TRANSCRIPT),
    "cross_attention": (DECODER | TEXT_LAYERS, TRANSCRIPT | {"cross_attention": 0.02}),
    "distillation": (DECODER | TEXT_LAYERS, TRANSCRIPT | {"distillation": 0.8}),
}


def run_variant(run, params, labels, directory):
    heads, weights = VARIANTS[run["variant"]]
    tasks = {name: {"weight": weight} for name, weight in ({"speech_to_text": 1} | weights).items()}
    overrides = {"steps": run["steps"], "heads": heads, "phases": [{"tasks": tasks}], "validations": 1}
    provided = params.finetune.model_dump(exclude_unset=True, exclude={"phone_weight"})
    settings = FinetuneSettings(**provided | overrides)
    context = DistributedContext(params.compute, select_device(), directory / "checkpoint", lambda *_: None)
    store = FeatureStore(layout.FEATURES)
    train, dev = (LabeledDataset.load(store, labels, split) for split in ("train", "dev"))
    train = train.sample_duration(60 * (run["labeled_minutes"] or math.inf))
    dev = dev.sample_duration(60 * (run["dev_minutes"] or math.inf))

    start_time = time.process_time()
    model, new_head = initialize_model(layout.ENCODER, labels, settings.heads, run["seed"])
    datasets = load_datasets(model, train, labels, settings, context)
    history, summary = fit_model(
        model, datasets, dev, settings, context, run["seed"], new_head, layout.FROZEN_OUTPUTS
    )
    # The mean over the last tenth of the run; dev metrics exist only for its last step.
    result = pd.DataFrame(history[-10:]).mean().filter(regex="^dev_|_loss$").to_dict()
    result["cpu_s"] = time.process_time() - start_time
    if run["tune"]:
        with contextlib.ExitStack() as stack:
            if summary.frozen_layers and context.device.type == "cpu":
                stack.enter_context(
                    cache_frozen_layers(model.network, summary.frozen_layers, layout.FROZEN_OUTPUTS)
                )
            trials = tune_decoder(model, layout.LANGUAGE_MODEL, dev, params.tune, params.label.text).trials
        result |= trials[trials["best"]].set_index("method")["dev_wer"].add_suffix("_wer").to_dict()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--labeled-minutes", type=float)
    parser.add_argument("--dev-minutes", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--output", type=Path, default="task_ablation.jsonl")
    args = parser.parse_args()
    output = args.output.absolute()
    output.touch()
    options = {
        name: getattr(args, name) for name in ("steps", "labeled_minutes", "dev_minutes", "seed", "tune")
    }
    with contextlib.chdir(args.project), tempfile.TemporaryDirectory() as label_directory:
        # The project's labels may have no phonemes for the plain text.
        params, labels, tokens = (
            load_params(),
            Path(label_directory),
            load_vocabulary(layout.LABELS / "tokens"),
        )
        write_labels(layout.CORPUS / tables.TEXT_FILE, labels, params.label, lambda *_: tokens)
        for run in ({"variant": variant} | options for variant in args.only):
            if not any(run.items() <= json.loads(line).items() for line in output.read_text().splitlines()):
                with tempfile.TemporaryDirectory() as directory:
                    result = run_variant(run, params, labels, Path(directory))
                with output.open("a") as file:
                    print(json.dumps(run | result), file=file)
    results = pd.read_json(output, lines=True).filter(
        regex="^variant$|^seed$|^steps$|er$|^dev_decoder|^cpu_s$"
    )
    print(results.round(2).to_string(index=False))


if __name__ == "__main__":
    main()
