"""Step time and error rates of each front end, fine-tuning from scratch on the demo corpus.

    python benchmarks/front_ends.py [--steps 100] [--rooms PATH --noises PATH] [--only NAME...]

Times are CPU time per step of 20 s of audio, including augmentation. Error rates need about 800 steps.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch

from sonant.training.distributed import DistributedContext
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import pretrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import featurize, ingest, label

SOURCES = [{"path": DEMO_DIRECTORY / f"{split}.jsonl", "split": split} for split in ("train", "dev", "test")]
INPUTS = {"fbank": ("fbank", "log_mel"), "log_mel": ("waveform", "log_mel"), "sinc": ("waveform", "sinc")}


def benchmark_training(params: Params) -> str:
    times = []
    options = {"compute": params.compute, "device": torch.device("cpu"), "log_fn": lambda message: None}
    with tempfile.TemporaryDirectory() as directory:
        context = DistributedContext(
            checkpoint_path=Path(directory, "step"),
            report_progress=lambda *_: times.append(time.process_time()),
            **options,
        )
        shared = {"features": layout.FEATURES, "seed": params.seed}
        outputs = {"output": layout.ENCODER, "snapshots": Path(directory, "snapshots")}
        pretrain(context, encoder_settings=params.encoder, settings=params.pretrain, **outputs, **shared)
        inputs = {"encoder": layout.ENCODER, "labels": layout.LABELS}
        history = finetune(context, output=layout.FINETUNED, settings=params.finetune, **inputs, **shared)
    step_ms = 1000 * statistics.median(after - before for before, after in itertools.pairwise(times))
    metrics = history[-1]
    return f"{step_ms:5.1f} ms/step   dev WER {metrics['dev_wer']:5.1f}   CER {metrics['dev_cer']:5.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--normalize", default="spectrum")
    parser.add_argument("--only", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--rooms", type=Path)
    parser.add_argument("--noises", type=Path)
    options = parser.parse_args()
    augment = {
        name: {"path": path.absolute()} for name in ("rooms", "noises") if (path := vars(options)[name])
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in options.only:
            kind, front_end = INPUTS[name]
            params = Params.model_validate(
                {
                    "ingest": {"sources": SOURCES},
                    "label": {"tokens": {"size": 300}},
                    "featurize": {"kind": kind},
                    "encoder": {"front_end": front_end, "normalize": options.normalize},
                    "pretrain": {"steps": 0},
                    "finetune": {"steps": options.steps, "batch_s": 20, "validations": 1, "augment": augment},
                }
            )
            for stage in ingest, label, featurize:
                stage.run(params)
            print(f"{name:8} {benchmark_training(params)}", flush=True)


if __name__ == "__main__":
    main()
