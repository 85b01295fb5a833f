"""The effect of context biasing on the WER of listed and other words, on a project's dev set.

    python benchmarks/phrases.py PROJECT [--model MODEL] [--every 3] [--bonuses 0.5 1 2]

The list has each dev word that occurs at most once in the training text, and 500 distractors: training
singletons absent from dev. MODEL is any model that `sonant transcribe` accepts, such as a Hub name.
"""

import argparse
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd
from rapidfuzz.distance import Levenshtein

from sonant import Recognizer
from sonant_pipelines.project import layout

DISTRACTOR_COUNT = 500


def format_error_rates(references: list[str], hypotheses: list[str], listed: set[str]) -> str:
    """An insertion is attributed to the class (listed or other) of the inserted word."""
    words = Counter(word in listed for text in references for word in text.split())
    errors, false_alarms = Counter[bool](), 0
    for reference, hypothesis in zip(map(str.split, references), map(str.split, hypotheses), strict=True):
        for edit, i, j in Levenshtein.editops(reference, hypothesis):
            errors[(hypothesis[j] if edit == "insert" else reference[i]) in listed] += 1
            false_alarms += edit != "delete" and hypothesis[j] in listed
    return (
        f"{words[True]} listed words {errors[True] / words[True]:.1%} WER, "
        f"{words[False]} others {errors[False] / words[False]:.1%}, {false_alarms} false alarms"
    )


def main(project: Path, model: str | None, every: int, bonuses: list[float]) -> None:
    labels = pd.read_parquet(project / layout.LABELS / "labels.parquet", columns=["id", "split", "text"])
    dev = labels[labels["split"] == "dev"][::every].merge(
        pd.read_parquet(project / layout.CORPUS / "audio.parquet"), on="id"
    )
    train_counts = Counter(
        word for text in labels["text"][labels["split"] == "train"] for word in text.split()
    )
    dev_words = {word for text in dev["text"] for word in text.split()}
    distractors = [
        word
        for word, count in train_counts.items()
        if count == 1 and word not in dev_words and word.isascii() and word.isalpha()
    ]
    listed = {word for word in dev_words if train_counts[word] <= 1} | set(
        random.Random(0).sample(distractors, DISTRACTOR_COUNT)
    )

    recognizer = Recognizer.load(model or project / layout.MODEL, phrases=sorted(listed))
    features = (recognizer.extract_features(project / path) for path in dev["path"])
    emissions = list(recognizer.ctc.compute_chunk_emissions(features))
    biased = recognizer.ctc.strategy
    strategies = {
        "no phrases": replace(biased, phrases=()).with_settings(method="beam" if biased.lm else "greedy")
    }
    strategies |= {f"phrase_bonus {bonus}": biased.with_settings(phrase_bonus=bonus) for bonus in bonuses}
    for name, strategy in strategies.items():
        texts = [recognizer.ctc.decode_chunks(chunks, strategy).text for chunks in emissions]
        print(f"{name:<18} {format_error_rates(dev['text'].tolist(), texts, listed)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--every", type=int, default=3, help="take every nth utterance")
    parser.add_argument("--bonuses", type=float, nargs="+", default=[0.5, 1, 2])
    main(**vars(parser.parse_args()))
