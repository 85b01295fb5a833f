"""LibriSpeech transcripts and WER, for the benchmarks."""

from collections.abc import Iterable
from pathlib import Path

from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.normalizer import normalize

MODEL = "facebook/wav2vec2-base-960h"


def read_transcripts(directory: Path) -> dict[Path, str]:
    """Map each audio file to its transcript, sorted by path."""
    lines = (line for file in directory.rglob("*.trans.txt") for line in file.read_text().splitlines())
    texts = dict(line.split(" ", 1) for line in lines)
    return {file: texts[file.stem] for file in sorted(directory.rglob("*")) if file.stem in texts}


def compute_wer(references: Iterable[str], hypotheses: Iterable[str]) -> float:
    """Both sides are normalised, since Whisper writes case, punctuation and digits."""
    counts = build_error_table(
        *([normalize(text, "en") for text in texts] for texts in (references, hypotheses))
    )
    return to_percent(counts["errors"].sum(), counts["words"].sum())
