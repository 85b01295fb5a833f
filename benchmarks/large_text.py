"""Time and memory of the ingest, label and lm stages on a large synthetic text.

    python benchmarks/large_text.py SEED_TEXT... [--million-words 20] [--directory DIRECTORY]

Each line is a line of SEED_TEXT in which a quarter of the lower-case words are replaced at random. The
replacements follow a two-regime Zipf law over the seed's words and two million invented ones, so the
vocabulary and the n-grams keep growing, while case, punctuation and numbers are the seed's. The transcripts
are other lines of SEED_TEXT, with noise as their audio. The test transcripts are also planted in the text.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import soundfile
from timing import SONANT

REPLACED_FRACTION = 0.25
INVENTED_WORD_COUNT = 2_000_000
CORE_WORD_COUNT, TAIL_EXPONENT = 8000, 1.75
UTTERANCES_PER_SPLIT = 500
BATCH_LINES = 100_000


def build_lexicon(tokens: list[str], rng: np.random.Generator) -> tuple[pa.Array, np.ndarray]:
    """Return words by rank, and their cumulative probabilities."""
    known = [word for word, _ in Counter(filter(is_replaceable, tokens)).most_common()]
    words = pa.array(known)
    heads, tails = (words.take(rng.integers(len(known), size=INVENTED_WORD_COUNT)) for _ in range(2))
    invented = pc.binary_join_element_wise(
        pc.utf8_slice_codeunits(heads, 0, 4), pc.utf8_slice_codeunits(tails, -4), ""
    )
    words = pc.unique(pa.concat_arrays([words, invented]))
    ranks = np.arange(1, len(words) + 1)
    weights = np.minimum(1, (CORE_WORD_COUNT / ranks) ** (TAIL_EXPONENT - 1)) / ranks
    return words, weights.cumsum() / weights.sum()


def is_replaceable(token: str) -> bool:
    return token.isalpha() and token.islower()


def write_text(path: Path, templates: list[str], planted: list[str], word_count: int) -> None:
    rng, rows = np.random.default_rng(0), pa.array([line.split() for line in templates])
    tokens = rows.flatten().to_pylist()
    words, cumulative = build_lexicon(tokens, rng)
    all_words = pa.concat_arrays([rows.flatten(), words])
    probabilities = REPLACED_FRACTION * np.array([*map(is_replaceable, tokens)])
    token_ids = pa.ListArray.from_arrays(rows.offsets, np.arange(len(tokens)))
    with path.open("w", encoding="utf-8") as file:
        while word_count > 0:
            line_count = min(BATCH_LINES, word_count * len(rows) // len(tokens) + 1)
            batch = token_ids.take(rng.integers(len(rows), size=line_count))
            ids = batch.flatten().to_numpy().copy()
            replaced = np.flatnonzero(rng.random(len(ids)) < probabilities[ids])
            ids[replaced] = len(tokens) + cumulative[:-1].searchsorted(rng.random(len(replaced)))
            lines = pc.binary_join(pa.ListArray.from_arrays(batch.offsets, all_words.take(ids)), " ")
            print(*lines.to_pylist(), sep="\n", file=file)
            word_count -= len(ids)
        print(*planted, sep="\n", file=file)


def write_project(seed_lines: list[str], word_count: int, lm_settings: dict) -> None:
    rng, sources = np.random.default_rng(0), [{"path": "text.txt"}]
    lines = rng.permutation(np.array(sorted(set(seed_lines)), object)).tolist()
    for split in "train", "dev", "test":
        transcripts, lines = lines[:UTTERANCES_PER_SPLIT], lines[UTTERANCES_PER_SPLIT:]
        soundfile.write(f"{split}.wav", rng.integers(-9999, 9999, 1600 * len(transcripts), np.int16), 16_000)
        rows = [
            {"audio_filepath": f"{split}.wav", "offset": index / 10, "duration": 0.1, "text": text}
            for index, text in enumerate(transcripts)
        ]
        Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        sources.append({"path": f"{split}.jsonl", "split": split})
    write_text(Path("text.txt"), lines, transcripts, word_count)
    params = {"ingest": {"sources": sources, "max_characters_per_s": 1e6}, "lm": lm_settings}
    Path("params.yaml").write_text(json.dumps(params))


def measure_stage(stage: str) -> tuple[float, float, float]:
    """Return wall time (s), CPU time (s) and the peak of the RSS summed over the stage's processes (GB)."""
    start, cpu_start, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    process = psutil.Popen([SONANT, "stage", stage], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{stage} failed")
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed_text", type=Path, nargs="+", help="files of at least 3,000 lines in all")
    parser.add_argument("--million-words", type=float, default=20)
    parser.add_argument("--lm", type=json.loads, default={}, help="the lm section of the params, as JSON")
    parser.add_argument("--directory", type=Path, help="keeps the project there")
    arguments = parser.parse_args()
    lines = [line for file in arguments.seed_text for line in file.read_text("utf-8").splitlines() if line]
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := arguments.directory or Path(temporary_directory)).mkdir(exist_ok=True)
        with contextlib.chdir(directory):
            write_project(lines, int(1e6 * arguments.million_words), arguments.lm)
            results = {stage: measure_stage(stage) for stage in ("ingest", "label", "lm")}
    wall_times, cpu_times, peaks = zip(*results.values(), strict=True)
    print(f"{'stage':8} {'wall s':>7} {'CPU s':>7} {'peak GB':>8}")
    for name, row in (results | {"total": (sum(wall_times), sum(cpu_times), max(peaks))}).items():
        print("{:8} {:7.1f} {:7.1f} {:8.2f}".format(name, *row))


if __name__ == "__main__":
    main()
