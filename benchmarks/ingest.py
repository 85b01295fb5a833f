"""Time and memory of scan, ingest and featurize by manifest size.

    python benchmarks/ingest.py [ROWS...] [--rows-per-file 100]

Rows are 0.1 s noise segments, so the results measure per-row overhead rather than decoding.
Each step runs in its own process.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from sonant.corpus.ingest import ingest
from sonant.corpus.settings import IngestSettings, Source
from sonant.corpus.source_fingerprint import fingerprint_sources
from sonant.features.cache import FeatureCache
from sonant.features.featurize import featurize
from sonant.features.settings import FeatureSettings

ROW_S = 0.1
FEATURES = FeatureSettings()
SETTINGS = IngestSettings(sources=[Source(path=Path("manifest.jsonl"))])
STEPS = {
    "scan": lambda: fingerprint_sources(SETTINGS, Path("cache")),
    "ingest": lambda: ingest(
        SETTINGS, Path("corpus"), Path("splits.json"), FeatureCache(Path("cache"), FEATURES.spec)
    ),
    "featurize": lambda: featurize(Path("corpus/audio.parquet"), FEATURES, Path("features"), Path("cache")),
    "scan again": lambda: fingerprint_sources(SETTINGS, Path("cache")),
}


def write_corpus(row_count: int, rows_per_file: int) -> None:
    rng = np.random.default_rng(0)
    with Path("manifest.jsonl").open("w") as manifest:
        for index in range(row_count):
            file_index, position = divmod(index, rows_per_file)
            if not position:
                samples = rng.integers(-9999, 9999, round(16_000 * ROW_S * rows_per_file), np.int16)
                soundfile.write(f"{file_index}.wav", samples, 16_000)
            span = {"offset": round(position * ROW_S, 2), "duration": ROW_S}
            record = {
                "audio_filepath": f"{file_index}.wav",
                **span,
                "text": f"no {index}",
                "speaker": file_index % 500,
            }
            manifest.write(json.dumps(record) + "\n")


def measure_step(step: str) -> tuple[float, float, float]:
    """Returns wall time (s), CPU time (s) and the peak RSS (MB) of the largest process."""
    start = time.perf_counter()
    process = multiprocessing.get_context("fork").Process(target=STEPS[step])
    process.start()
    _, status, usage = os.wait4(process.pid or 0, 0)
    if status:
        raise SystemExit(f"{step} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--rows-per-file", type=int, default=100)
    arguments = parser.parse_args()
    print(f"{'rows':>9}  {'step':10} {'wall s':>7} {'CPU s':>7} {'peak MB':>8}")
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_corpus(row_count, arguments.rows_per_file)
            for step in STEPS:
                print(
                    "{:9,}  {:10} {:7.1f} {:7.1f} {:8,.0f}".format(row_count, step, *measure_step(step)),
                    flush=True,
                )


if __name__ == "__main__":
    main()
