"""Word errors per minute in the clips that `sonant select` ranks first, against random clips.

    python benchmarks/selection.py POOL.jsonl --model MODEL [--dev DEV.jsonl] [--train PROJECT]

POOL is a NeMo manifest with speakers, whose transcripts are used only to count errors. Its utterances are
ranked whole, without voice activity detection, so that trimmed silence does not count as a gain. `--dev`
calibrates the confidences, as the pseudo_label stage does. `--cache` keeps one model's hypotheses.

`--train` adds the selected clips to one copy of PROJECT and as many random minutes to another, trains both,
and compares them on the project's test set. That costs two runs of the project.
"""

import argparse
import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from ruamel.yaml import YAML

from sonant.inference.recognizer import Recognizer
from sonant.labeling.confidence import ConfidenceCalibrator, ScoredWords
from sonant.labeling.selection import select_segments
from sonant.scoring.error_rates import build_error_table
from sonant.text.normalizer import normalize
from sonant_pipelines.project import layout

BUDGET_FRACTIONS = 0.1, 0.2, 0.3
DEV_UTTERANCES, DECODING_BATCH_SIZE, RANDOM_DRAWS = 60, 20, 1000


def decode_sample(manifest: Path, count: int, model: str, cache: Path) -> pd.DataFrame:
    """Returns a random sample of `manifest`, with each utterance's `hypothesis` as `ScoredWords`."""
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    random.Random(0).shuffle(rows)
    table = pd.DataFrame(rows[:count])
    table["audio_filepath"] = paths = [str(manifest.parent.absolute() / p) for p in table["audio_filepath"]]
    cache.touch()
    words = {row["audio"]: row["words"] for row in map(json.loads, cache.read_text().splitlines())}
    if missing := [path for path in paths if path not in words]:
        recognizer = Recognizer.load(model)
    for first in range(0, len(missing), DECODING_BATCH_SIZE):
        with cache.open("a") as file:
            batch = missing[first : first + DECODING_BATCH_SIZE]
            for path, transcript in zip(batch, recognizer.transcribe(batch), strict=True):
                words[path] = [(word.word, word.confidence) for word in transcript.words]
                print(json.dumps({"audio": path, "words": words[path]}), file=file)
    lines = ([(part, p) for word, p in words[path] for part in normalize(word).split()] for path in paths)
    hypotheses = [ScoredWords([word for word, _ in line], np.array([p for _, p in line])) for line in lines]
    return table.assign(hypothesis=hypotheses, reference=table["text"].map(normalize))


def draw_randomly(pool: pd.DataFrame, budget_s: float, seed: int) -> pd.DataFrame:
    shuffled = pool.sample(frac=1, random_state=seed)
    return shuffled[shuffled["duration_s"].cumsum() <= budget_s]


def compute_errors_per_minute(clips: pd.DataFrame) -> float:
    return 60 * clips["errors"].sum() / clips["duration_s"].sum()


def train_with_clips(project: Path, clips: pd.DataFrame, directory: Path) -> Path:
    """Returns the model directory."""
    outputs = shutil.ignore_patterns(
        "artifacts", "results", ".sonant", "cache", "mlruns", "mlflow.db", "dvc.lock"
    )
    shutil.copytree(project, directory, ignore=outputs)
    if (frozen_outputs := project / layout.FROZEN_OUTPUTS).exists():
        shutil.copytree(frozen_outputs, directory / layout.FROZEN_OUTPUTS)
    clips[["audio_filepath", "text", "speaker"]].to_json(
        directory / "added.jsonl", orient="records", lines=True
    )
    params = YAML().load(directory / layout.PARAMS)
    params["ingest"]["sources"].append({"path": "added.jsonl", "split": "train"})
    YAML().dump(params, directory / layout.PARAMS)
    for command in ["sonant", "upgrade"], ["dvc", "repro", "tune"]:
        subprocess.run(command, cwd=directory, check=True)
    return directory.absolute() / layout.MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b")
    parser.add_argument("--utterances", type=int, default=600, help="size of the random sample of POOL")
    parser.add_argument("--cache", type=Path, default=Path("selection-hypotheses.jsonl"))
    parser.add_argument("--dev", type=Path)
    parser.add_argument("--train", type=Path, metavar="PROJECT")
    parser.add_argument("--train-minutes", type=float, default=10)
    options = parser.parse_args()

    calibrate = np.asarray
    if options.dev:
        dev = decode_sample(options.dev, DEV_UTTERANCES, options.model, options.cache)
        calibrate = ConfidenceCalibrator.fit(list(dev["hypothesis"]), list(dev["reference"].str.split()))
    pool = decode_sample(options.pool, options.utterances, options.model, options.cache)
    counts = build_error_table(pool["reference"], (" ".join(line.words) for line in pool["hypothesis"]))
    pool = pool.assign(errors=counts["errors"], duration_s=pool["duration"], group=pool["speaker"])
    pool["words"] = [
        [{"word": word, "confidence": p} for word, p in zip(words, calibrate(confidences), strict=True)]
        for words, confidences in pool["hypothesis"]
    ]
    total_s, baseline = pool["duration_s"].sum(), compute_errors_per_minute(pool)
    print(
        f"{len(pool)} utterances, {pool['group'].nunique()} speakers, {total_s / 60:.1f} min: "
        f"WER {100 * counts['errors'].sum() / counts['words'].sum():.1f}%, {baseline:.1f} errors a minute"
    )
    for fraction in BUDGET_FRACTIONS:
        selected = select_segments(pool, fraction * total_s)
        rate = compute_errors_per_minute(selected)
        draws = (draw_randomly(pool, fraction * total_s, seed) for seed in range(RANDOM_DRAWS))
        low, high = np.percentile(list(map(compute_errors_per_minute, draws)), [2.5, 97.5])
        print(
            f"{fraction:.0%} of the pool: {len(selected)} clips of {selected['group'].nunique()} speakers, "
            f"{rate:.1f} errors a minute, {rate / baseline:.2f}x random (95%: {low:.1f} to {high:.1f})"
        )
    if options.train:
        budget_s = 60 * options.train_minutes
        arms = {"random": draw_randomly(pool, budget_s, 0), "selected": select_segments(pool, budget_s)}
        models = [
            train_with_clips(options.train, clips, Path(f"selection-{arm}")) for arm, clips in arms.items()
        ]
        subprocess.run(["sonant", "compare", *models], cwd="selection-selected", check=True)


if __name__ == "__main__":
    main()
