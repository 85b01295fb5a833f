"""Feature extraction throughput of Sonant and of each Lhotse configuration, on the same files and cores.

    python benchmarks/features.py LIBRISPEECH_DIRECTORY

Imports are not timed. Sonant's time covers ingest (validation, hashing, splitting and leakage detection)
and featurize, from an empty cache. Lhotse's covers its manifests and its features.
"""

import multiprocessing
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lhotse
import soundfile
import torch
import typer
from timing import compare_timings, make_call_timer

from sonant.corpus.ingest import ingest
from sonant.corpus.settings import IngestSettings, Source
from sonant.features.cache import FeatureCache
from sonant.features.featurize import featurize
from sonant.features.settings import FeatureSettings
from sonant.utils.parallel import count_available_cores


def copy_corpus(source: Path, output_directory: Path, suffix: str, minutes: float) -> float:
    output_directory.mkdir()
    total_s = 0.0
    for file in sorted(source.rglob("*.opus")) or sorted(source.rglob("*.flac")):
        copy = output_directory / f"{file.stem}.{suffix}"
        if file.suffix == copy.suffix:
            shutil.copy(file, copy)
        else:
            options = {"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {}
            soundfile.write(copy, *soundfile.read(file), **options)
        total_s += soundfile.info(copy).duration
        if total_s >= 60 * minutes:
            break
    lines = (f"{file.name},words\n" for file in sorted(output_directory.iterdir()))
    (output_directory / "list.csv").write_text("audio,text\n" + "".join(lines))
    return total_s


def run_sonant(corpus: Path, output_directory: Path) -> None:
    settings = IngestSettings(sources=[Source(path=corpus / "list.csv")])
    ingest(
        settings,
        output_directory / "corpus",
        output_directory / "splits.json",
        FeatureCache(output_directory / "cache", FeatureSettings().spec),
    )
    featurize(
        output_directory / "corpus" / "audio.parquet",
        FeatureSettings(),
        output_directory / "features",
        output_directory / "cache",
    )


def build_lhotse_cuts(corpus: Path) -> lhotse.CutSet:
    files = sorted(set(corpus.iterdir()) - {corpus / "list.csv"})
    return lhotse.CutSet.from_cuts(lhotse.Recording.from_file(file).to_cut() for file in files)


def run_lhotse(extractor: type, writer: type, corpus: Path, output_directory: Path) -> None:
    # Forked workers avoid the repeated imports of Lhotse's default spawned workers.
    with ProcessPoolExecutor(count_available_cores(), multiprocessing.get_context("fork")) as pool:
        jobs = {"num_jobs": count_available_cores(), "executor": pool} if count_available_cores() > 1 else {}
        build_lhotse_cuts(corpus).compute_and_store_features(
            extractor(), output_directory, storage_type=writer, progress_bar=False, **jobs
        )


def run_lhotse_batched(corpus: Path, output_directory: Path) -> None:
    build_lhotse_cuts(corpus).compute_and_store_features_batch(
        lhotse.Fbank(),
        output_directory,
        batch_duration=60,
        num_workers=count_available_cores() - 1,
        storage_type=lhotse.NumpyFilesWriter,
    )


BASELINES = {
    "Lhotse Fbank, NumPy files": partial(run_lhotse, lhotse.Fbank, lhotse.NumpyFilesWriter),
    "Lhotse Fbank, lilcom": partial(run_lhotse, lhotse.Fbank, lhotse.LilcomChunkyWriter),
    "Lhotse torchaudio, NumPy files": partial(run_lhotse, lhotse.TorchaudioFbank, lhotse.NumpyFilesWriter),
    "Lhotse batches, NumPy files": run_lhotse_batched,
}


def time_cold_run(extract: Callable[[Path, Path], None], corpus: Path) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        return make_call_timer(extract, corpus, Path(output_directory, "stored"))()


def main(
    librispeech: Path, minutes: float = 20, rounds: int = 3, formats: list[str] = ("wav", "flac", "opus")
) -> None:
    torch.set_num_threads(1)
    for suffix in formats:
        with tempfile.TemporaryDirectory() as temporary_directory:
            corpus = Path(temporary_directory, suffix)
            audio_s = copy_corpus(librispeech, corpus, suffix, minutes)
            compare_timings(
                f"{audio_s / 60:.0f} minutes of {suffix} on {count_available_cores()} core(s)",
                {"Sonant": partial(time_cold_run, run_sonant, corpus)},
                {name: partial(time_cold_run, extract, corpus) for name, extract in BASELINES.items()},
                rounds,
                (audio_s, "RTFx"),
            )


if __name__ == "__main__":
    typer.run(main)
