import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from sonant_pipelines.runtime import telemetry

telemetry.disable_telemetry()
os.environ["OMP_NUM_THREADS"] = "1"  # test files run in parallel
# Otherwise each subprocess compiles its imports again, and garbage collection traverses torch constantly.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(50_000)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Schedules the slow pipeline tests first, so that the fast ones balance the workers' load."""
    items.sort(key=lambda item: item.path.parent.name != "pipeline")


@pytest.fixture(scope="session")
def shared_data():
    """Directory of real corpora next to the checkout; dependent tests are skipped if it is missing."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no real corpora beside the checkout")
    return directory


@pytest.fixture(scope="session")
def sonant():
    """Runs the `sonant` command and returns the finished process."""

    def run_command(*arguments, **options):
        command = ["sonant", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", **options)

    return run_command


def prepare_project(directory, *extra_sources):
    from sonant_pipelines.project.params import Params
    from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
    from sonant_pipelines.stages import featurize, ingest, label, lm

    sources = []
    for split, count in {"train": 8, "dev": 7, "test": 2}.items():
        rows = [
            json.loads(line) for line in (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[:count]
        ]
        lines = (
            json.dumps(row | {"audio_filepath": str(DEMO_DIRECTORY / row["audio_filepath"])}) for row in rows
        )
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
        sources.append({"path": directory / f"{split}.jsonl", "split": split})
    phases = [{"tasks": {"speech_to_text": {}, "text_from_phonemes": {}}}]  # so that plain text gets phones
    params = Params(
        ingest={"sources": [*sources, *extra_sources]},
        label={"tokens": {"size": 200}},
        finetune={"phases": phases, "heads": {"text_layers": 1}},
    )
    with contextlib.chdir(directory):
        for stage in ingest, label, featurize, *[lm] * bool(extra_sources):
            stage.run(params)
    return directory


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """A project directory after ingest, label and featurize, on a few utterances of the demo corpus."""
    return prepare_project(tmp_path_factory.mktemp("prepared"))


@pytest.fixture(scope="session")
def enriched(tmp_path_factory):
    """Like `prepared`, plus untranscribed audio, plain text and a language model."""
    return prepare_enriched_project(tmp_path_factory.mktemp("enriched"))


def prepare_enriched_project(directory):
    from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

    (audio := directory / "audio").mkdir()
    for file in sorted((DEMO_DIRECTORY / "untranscribed").iterdir())[:5]:
        shutil.copy(file, audio)
    (directory / "text.txt").write_text(
        "\n".join((DEMO_DIRECTORY / "text.txt").read_text().splitlines()[:30])
    )
    return prepare_project(
        directory, {"path": audio, "use": "audio"}, {"path": directory / "text.txt", "use": "text"}
    )
