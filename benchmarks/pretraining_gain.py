"""Greedy WER and CER after fine-tuning, with and without pretraining on untranscribed audio.

    python benchmarks/pretraining_gain.py DIRECTORY [--corpus CORPUS --lang LANG] [--only VARIANT...]

scratch     Sonant's tiny encoder from random weights, with the `small` recipe's fine-tuning
teacher     the same, after pretraining with `--model` as the frozen teacher
frozen      a new CTC head on the frozen encoder of `--model`, a Whisper checkpoint
continued   the same, after continued data2vec on that encoder, with the `adapt` recipe's settings

Each variant is fine-tuned for each of `--steps` in turn, until dev CER stops improving. Compare the test
scores of the runs with the best dev CER. A repeated command resumes, and skips the finished runs.

DIRECTORY needs waveforms in `artifacts/features`, and `artifacts/labels`. `--corpus` writes them from
`{train-1h,train-rest,dev,test}.jsonl`, with `train-rest` as audio alone. Without that option, the script
needs only the packages of the GPU check. The teacher's targets go to `DIRECTORY/teacher`. A copy of the
`.sonant/cache/frozen` of an `adapt` project with the same Whisper model and `head: ctc` can serve as that.
"""

import argparse
import contextlib
import json
import re
import time
from pathlib import Path

import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.validation import CtcValidator
from sonant.features.store import FeatureStore
from sonant.models.serialization import load_model
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.distributed import DistributedContext
from sonant.training.freezing import cache_frozen_layers
from sonant.training.settings import ComputeSettings
from sonant.utils.device import select_device
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import pretrain

FEATURES, LABELS = Path("artifacts/features"), Path("artifacts/labels")
VARIANTS = "scratch", "teacher", "frozen", "continued"
MIN_RELATIVE_IMPROVEMENT = 0.02

TEACHER_PRETRAINING = {
    "batch_s": 82,
    "crop_s": 5.12,
    "learning_rate": 0.004,
    "mask_probability": 0.5,
    "mask_frames": 4,
    "augment": {"noise_snr_db": [10, 35], "frequency_masks": 1, "time_masks_per_s": 0.3},
}
CONTINUED_PRETRAINING = {
    "batch_s": 40,
    "optimizer": "adamw",
    "learning_rate": 5e-5,
    "weight_decay": 0.01,
    "mask_frames": 10,
    "teacher_decay": [0.999, 0.999],
    "frozen_layers": "auto",
}
SMALL_FINETUNING = {"batch_s": 20, "consistency_weight": 0.2}
HEAD_FINETUNING = {"family_defaults": True, "frozen_layers": "auto", "phone_weight": 0}


def prepare_artifacts(corpus, lang):
    from sonant_pipelines.project.params import Params  # not installed on a bare GPU machine
    from sonant_pipelines.stages import featurize, ingest, label

    roles = {"train-1h": {"split": "train"}, "train-rest": {"split": "train", "use": "audio"}}
    roles |= {split: {"split": split} for split in ("dev", "test")}
    params = Params(
        ingest={
            "sources": [{"path": corpus / f"{name}.jsonl", "lang": lang} | roles[name] for name in roles]
        },
        label={"tokens": {"kind": "bpe", "size": 64}},
        featurize={"kind": "waveform"},
    )
    for stage in ingest, label, featurize:
        stage.run(params)


def run_once(directory, job):
    """Return the result of `job(context)` with its duration, from `directory` if it has finished before."""
    if not (result_path := directory / "result.json").exists():

        def print_progress(step, steps, metrics):
            if "dev_cer" in metrics or (metrics and step % max(1, steps // 10) == 0):
                shown = {name: round(metrics[name], 2) for name in ("loss", "dev_cer") if name in metrics}
                print(f"{directory}: step {step} of {steps}, {shown}", flush=True)

        directory.mkdir(parents=True, exist_ok=True)
        context = DistributedContext(
            ComputeSettings(), select_device(), directory / "checkpoint", print_progress
        )
        start_time = time.process_time()
        result = job(context)
        result_path.write_text(json.dumps(result | {"cpu_min": (time.process_time() - start_time) / 60}))
    return json.loads(result_path.read_text())


def run_pretraining(variant, directory, model, steps):
    encoder = {"start": model, "head": "ctc"} if variant in ("frozen", "continued") else {"size": "tiny"}
    settings = {"teacher": TEACHER_PRETRAINING | {"teacher": model}, "continued": CONTINUED_PRETRAINING}
    options = {
        "encoder_settings": EncoderSettings(**encoder),
        "settings": PretrainSettings(**settings.get(variant, {}), steps=steps, snapshots=0),
        "output": directory / "encoder",
        "snapshots": directory / "snapshots",
        "cache": Path("teacher"),
    }

    def train_encoder(context):
        history = pretrain(context, features=FEATURES, seed=0, **options)
        return {"history": history}

    return run_once(directory, train_encoder)


def run_finetuning(variant, directory, steps):
    has_pretrained_layers = variant in ("frozen", "continued")
    settings = HEAD_FINETUNING if has_pretrained_layers else SMALL_FINETUNING
    settings = FinetuneSettings(**settings, steps=steps, validations=min(5, 1 + steps // 500), average_best=3)
    output, cache = directory / f"finetune-{steps}", directory / "frozen"

    def train_and_score(context):
        paths = {"encoder": directory / "encoder", "output": output / "model", "cache": cache}
        finetune(context, features=FEATURES, labels=LABELS, settings=settings, seed=0, **paths)
        model, store, scores = load_model(output / "model"), FeatureStore(FEATURES), {}
        network = model.network.to(context.device)
        with contextlib.ExitStack() as stack:
            if has_pretrained_layers and context.device.type == "cpu":
                frozen_count = len(network.encoder.blocks.layers) - network.encoder.head_layer_count
                stack.enter_context(cache_frozen_layers(network, frozen_count, cache))
            for split in "dev", "test":
                metrics = CtcValidator(
                    model, LabeledDataset.load(store, LABELS, split), context
                ).compute_metrics()
                scores |= {f"{split}_{name}": metrics[f"dev_{name}"] for name in ("wer", "cer")}
        return scores

    return run_once(output, train_and_score)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--corpus", type=lambda path: Path(path).absolute())
    parser.add_argument("--lang", default="iba")
    parser.add_argument("--model", default="openai/whisper-base", help="a hub name or an absolute path")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--pretrain-steps", type=int, default=1500)
    parser.add_argument("--steps", nargs="+", type=int, default=[1500, 3000, 6000, 12000])
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    rows = []
    with contextlib.chdir(args.directory):
        if args.corpus:
            prepare_artifacts(args.corpus, args.lang)
        for variant in args.only:
            pretrain_steps = args.pretrain_steps if variant in ("teacher", "continued") else 0
            name = variant if variant == "scratch" else f"{variant}-{args.model}-{pretrain_steps}"
            directory, best_cer = Path("runs", re.sub(r"[^\w.]+", "-", name)), float("inf")
            pretraining = run_pretraining(variant, directory, args.model, pretrain_steps)
            for steps in args.steps:
                result = run_finetuning(variant, directory, steps)
                rows.append(
                    {
                        "run": directory.name,
                        "steps": steps,
                        **result,
                        "pretrain_cpu_min": pretraining["cpu_min"],
                    }
                )
                if result["dev_cer"] > (1 - MIN_RELATIVE_IMPROVEMENT) * best_cer:
                    break
                best_cer = result["dev_cer"]
    print(pd.DataFrame(rows).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
