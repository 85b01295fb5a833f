"""Scoring speed: Sonant against jiwer, on synthetic transcripts with about 10% WER.

    python benchmarks/scoring.py

Both compute WER, substitutions, deletions, insertions and CER. `sonant score` also normalises the text and
bootstraps a confidence interval; jiwer does neither.
"""

import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import typer
from timing import SONANT, compare_timings, make_call_timer, make_process_timer

from sonant.scoring.error_rates import compute_error_counts, compute_pooled_rates, split_scored_words

# (utterance count, mean words per utterance)
CASES = {"one line": (1, 20), "a test set": (2_600, 20), "large": (50_000, 20)}
CASES |= {"talks": (100, 1_500), "one long line": (1, 50_000)}
JIWER_SCRIPT = """
import sys, jiwer
ref, hyp = (dict(line.rstrip("\\n").split(" ", 1) for line in open(path)) for path in sys.argv[1:])
ref, hyp = list(ref.values()), [hyp[id] for id in ref]
print(jiwer.process_words(ref, hyp).wer, jiwer.cer(ref, hyp))
"""
COMMON_WORDS = "the and of to a in i he that was it his had you with for as her is not no she".split()  # noqa: SIM905


def make_texts(utterance_count: int, mean_words: int) -> tuple[list[str], list[str]]:
    rng = np.random.default_rng(0)
    rare = ["".join(rng.choice(list("aeioutnsrhdl"), rng.integers(4, 9))) for _ in range(5_000)]
    vocabulary = np.array(COMMON_WORDS + rare)
    zipf = 1 / np.arange(1, len(vocabulary) + 1)
    low, high = mean_words // 4, mean_words * 7 // 4
    lengths = rng.integers(low, high, utterance_count) if utterance_count > 1 else np.array([mean_words])
    ref, distractors = rng.choice(vocabulary, (2, lengths.sum()), p=zipf / zipf.sum())
    draw = rng.random(len(ref))
    hyp = np.select([draw < 0.07, draw < 0.085, draw < 0.1], [distractors, "", ref + " " + distractors], ref)
    references, hypotheses = (
        [" ".join(filter(None, part.tolist())) for part in np.split(words, lengths.cumsum()[:-1])]
        for words in (ref, hyp)
    )
    return references, hypotheses


def score_with_sonant(references: list[str], hypotheses: list[str]) -> None:
    compute_pooled_rates(compute_error_counts(references, hypotheses, split_scored_words))


def score_with_jiwer(references: list[str], hypotheses: list[str]) -> None:
    jiwer.process_words(references, hypotheses)
    jiwer.cer(references, hypotheses)


def main(rounds: int = 5, only: list[str] = tuple(CASES)) -> None:
    for name in only:
        texts = make_texts(*CASES[name])
        title = f"{name}, {sum(len(text.split()) for text in texts[0]):,} words"
        candidates = {"Sonant": make_call_timer(score_with_sonant, *texts)}
        baselines = {"jiwer": make_call_timer(score_with_jiwer, *texts)}
        compare_timings(f"{title}, in Python", candidates, baselines, rounds)
        with tempfile.TemporaryDirectory() as directory:
            files = [Path(directory, filename) for filename in ("ref", "hyp")]
            for file, lines in zip(files, texts, strict=True):
                file.write_text("".join(f"u{index} {line}\n" for index, line in enumerate(lines)))
            candidates = {"sonant score": make_process_timer(SONANT, "score", *files)}
            baselines = {"jiwer": make_process_timer(sys.executable, "-c", JIWER_SCRIPT, *files)}
            compare_timings(f"{title}, as commands", candidates, baselines, rounds, warm_up=False)


if __name__ == "__main__":
    typer.run(main)
