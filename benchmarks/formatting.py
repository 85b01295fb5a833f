"""F1 of restored sentence ends, commas and capitals, on held-out lines that are joined and normalised.

    python benchmarks/formatting.py TEXT... [--split test]

The first 90% of each file's lines train the tagger, the next 5% are dev and the last 5% are test. The
held-out lines are scored as one stream, and in passages of 5 lines, whose first capital and last mark are
trivial.
"""

import time
from pathlib import Path
from typing import Literal

import typer

from sonant.lm.settings import LanguageModelSettings
from sonant.scoring.formatting import compute_formatting_scores
from sonant.text.formatting.formatter import Formatter
from sonant.text.formatting.tagger import Tagger
from sonant.text.formatting.training_data import TextLine
from sonant.text.normalizer import Normalizer

SPLIT_PERCENTS = {"train": (0, 90), "dev": (90, 95), "test": (95, 100)}
PASSAGE_LINES = 5


def read_split(file: Path, split: str) -> list[str]:
    lines = file.read_text("utf-8").splitlines()
    start, end = (len(lines) * percent // 100 for percent in SPLIT_PERCENTS[split])
    return lines[start:end]


def score_passages(
    formatter: Formatter, passages: list[list[str]], normalizer: Normalizer
) -> dict[str, float]:
    texts = [(text := " ".join(lines), normalizer(text)) for lines in passages]
    outputs = [formatter.format_text(spoken) for _, spoken in texts]
    assert list(map(normalizer, outputs)) == [normalizer(spoken) for _, spoken in texts]
    return compute_formatting_scores(
        (text, output, normalizer) for (text, _), output in zip(texts, outputs, strict=True)
    )


def main(
    files: list[Path],
    split: Literal["dev", "test"] = "dev",
    lang: str = "en",
    epochs: int = LanguageModelSettings().formatting_epochs,
    encoder: bool = True,
    model_directory: Path | None = None,
) -> None:
    """`model_directory` receives the tagger; one that it already holds is scored without training."""
    tagger = Tagger.load(model_directory) if model_directory else None
    if not tagger:
        from sonant.lm.formatting import train_formatting_tagger

        start_s = time.process_time()
        lines = [TextLine(str(file), lang, line) for file in files for line in read_split(file, "train")]
        tagger = train_formatting_tagger(lines, epochs, encoder)
        print(f"Trained in {time.process_time() - start_s:.0f} s of CPU time")
        if tagger and model_directory:
            tagger.save(model_directory)
    held_out = {file.name: read_split(file, split) for file in files}
    lines = [line for group in held_out.values() for line in group]
    cases = {"one stream": [lines]} | {f"one stream of {name}": [group] for name, group in held_out.items()}
    cases["passages"] = [
        lines[start : start + PASSAGE_LINES] for start in range(0, len(lines), PASSAGE_LINES)
    ]
    for name, passages in cases.items():
        print(name, score_passages(Formatter(tagger), passages, Normalizer(lang)), flush=True)


if __name__ == "__main__":
    typer.run(main)
