import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile

from sonant.corpus.ingest import ingest
from sonant.corpus.inspection import inspect_source
from sonant.corpus.settings import IngestSettings, Source
from sonant.features.cache import FeatureCache
from sonant.features.featurize import featurize
from sonant.features.settings import FeatureSettings
from sonant.features.store import FeatureStore


@pytest.fixture(autouse=True)
def _chdir_to_project(tmp_path, monkeypatch):
    """Avoids `tmp_path` itself, whose name contains `test` and would declare a split."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def write_file():
    def write_file(path, content):
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def write_audio():
    """Writes `samples`, or noise with a new seed on each call, and returns the samples."""
    seeds = itertools.count()

    def write_audio(path, duration_s=1.0, sample_rate=16_000, channels=1, samples=None):
        if samples is None:
            shape = (round(duration_s * sample_rate), channels)
            samples = np.random.default_rng(next(seeds)).normal(0, 3000, shape).astype(np.int16)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, sample_rate)
        return samples

    return write_audio


@pytest.fixture
def inspect_corpus():
    """Inspects a source. `kept` and `rejected` are keyed by id."""

    def inspect_corpus(path, **options):
        report = inspect_source(Source(path=path, **options), IngestSettings())
        kept = {entry["id"]: entry for entry in report["utterances"]}
        return SimpleNamespace(
            **report["summary"]
            | {"rejected": {entry["id"]: entry["reason"] for entry in report["rejected"]}},
            kept=kept,
            rejects=report["rejected"],
            get_column=lambda name: {id: entry[name] for id, entry in kept.items()},
        )

    return inspect_corpus


@pytest.fixture
def run_ingest():
    """Ingests and featurizes sources, each a path or a dict of `Source` fields."""

    def run_ingest(*sources, cache=True, kind="fbank", **options):
        sources = [source if isinstance(source, dict) else {"path": source} for source in sources]
        feature_settings = FeatureSettings(kind=kind)
        feature_cache = FeatureCache(Path("cache"), feature_settings.spec) if cache else None
        settings = IngestSettings(sources=sources, **options)
        summary = ingest(settings, Path("out"), Path("splits.json"), feature_cache)
        featurized = featurize(Path("out/audio.parquet"), feature_settings, Path("features"), Path("cache"))
        audio, text = (pd.read_parquet(f"out/{name}.parquet").set_index("id") for name in ("audio", "text"))
        store = FeatureStore("features")
        return SimpleNamespace(
            **summary | {"splits": audio["split"].to_dict()},
            audio=audio,
            text=text,
            decoded_count=featurized.decoded,
            store=store,
            get_features=lambda id: store[list(store.index["id"]).index(id)],
        )

    return run_ingest


@pytest.fixture
def make_corpus(write_audio, write_file):
    """Writes a CSV manifest of short utterances, reusing the audio files of earlier calls."""

    def make_corpus(utterance_count, speakers=None, name="list.csv"):
        lines = ["audio,text,speaker"]
        for index in range(utterance_count):
            file = Path(f"{Path(name).stem}-clips/{Path(name).stem}{index}.wav")
            if not file.exists():
                write_audio(file, 0.5)
            lines.append(f"{file},words {index},{f'{name}{index % speakers}' if speakers else ''}")
        return write_file(name, "\n".join(lines) + "\n")

    return make_corpus
