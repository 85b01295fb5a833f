"""Effect of the text tasks: error counts on words seen only in text, without a language model.

    python benchmarks/text_tasks.py PROJECT [--split dev] [--steps 1500] [--words WORD...]

PROJECT must have completed `pretrain`. Training utterances that contain a held-out word become text-only.
`--words` defaults to every tenth word of at least four letters. The model is fine-tuned with and without the
text tasks, and decoded greedily.
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
from rapidfuzz.distance import Levenshtein

from sonant.dataset.labeled import LabeledDataset
from sonant.dataset.labels import write_label_table
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.scoring.error_rates import build_error_table, compute_pooled_rates
from sonant.training.distributed import DistributedContext
from sonant.utils.device import select_device
from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import load_params

SPEECH_TASKS = {"speech_to_text": {}, "speech_to_phonemes": {}}
TEXT_TASKS = {"text_from_phonemes": {"weight": 0.5}}


def hold_out_words(labels, words):
    """Make the training utterances that contain any of `words` text-only. Returns the held-out words."""
    table = pd.read_parquet(labels / "labels.parquet")
    is_train, lines = table["split"] == "train", table["text"].str.split()
    words = set(words or sorted({w for line in lines[is_train] for w in line if len(w) >= 4})[::10])
    text_only = is_train & table["paired"] & lines.map(lambda line: not words.isdisjoint(line))
    print(
        f"{text_only.sum()} of {(is_train & table['paired']).sum()} utterances are text-only. Held-out words:"
    )
    print(*sorted(words))
    write_label_table(pa.table(table.assign(paired=table["paired"] & ~text_only)), labels)
    return words


def count_word_errors(words, references, hypotheses):
    """Return the occurrences of `words` in `references`, and how many were substituted or deleted."""
    total = errors = 0
    for reference, hypothesis in zip(map(str.split, references), map(str.split, hypotheses), strict=True):
        edits = Levenshtein.editops(reference, hypothesis)
        total += sum(word in words for word in reference)
        errors += sum(edit.tag != "insert" and reference[edit.src_pos] in words for edit in edits)
    return total, errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--split", nargs="+", choices=["dev", "test"], default=["dev"])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--words", nargs="+")
    args = parser.parse_args()
    with contextlib.chdir(args.project), tempfile.TemporaryDirectory() as temp_dir:
        params, labels, model = load_params(), Path(temp_dir, "labels"), Path(temp_dir, "model")
        words = hold_out_words(shutil.copytree(layout.LABELS, labels), args.words)
        for name, tasks in {"with": SPEECH_TASKS | TEXT_TASKS, "without": SPEECH_TASKS}.items():
            overrides = {
                "steps": args.steps,
                "phases": [{"tasks": tasks}],
                "heads": {"text_layers": 2, "bypass": False},
            }
            settings = FinetuneSettings(**params.finetune.model_dump() | overrides)
            context = DistributedContext(
                params.compute, select_device(), Path(temp_dir, name), lambda *_: None
            )
            inputs = {"encoder": layout.ENCODER, "features": layout.FEATURES, "labels": labels}
            finetune(context, **inputs, output=model, settings=settings, seed=params.seed)
            for split in args.split:
                dataset = LabeledDataset.load(FeatureStore(layout.FEATURES), labels, split)
                transcripts = Recognizer.load(model).transcribe_features(dataset.get_features())
                texts = [transcript.text for transcript in transcripts]
                total, errors = count_word_errors(words, dataset.table["text"], texts)
                wer = compute_pooled_rates(build_error_table(dataset.table["text"], texts))["wer"]
                print(f"{name} text tasks, {split}: {errors} errors in {total} held-out words; WER {wer}%")


if __name__ == "__main__":
    main()
