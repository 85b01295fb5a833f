"""Checks which stages' dependencies in `dvc.yaml` change with the data, without running DVC."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sonant.dataset.labels import write_label_table
from sonant_pipelines.project.fingerprints import hash_paths
from sonant_pipelines.project.params import Params, read_yaml
from sonant_pipelines.project.pretrained import resolve_encoder_settings
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.project.upgrade import PIPELINE_TEMPLATE
from sonant_pipelines.stages import featurize, ingest, label

DATA_DIRECTORIES = ("artifacts/corpus", "artifacts/labels", "artifacts/features")
TEST_DEPENDENT_STAGES = {"label", "featurize", "evaluate"}


def write_manifest(split, row_slice, **overrides):
    """Every split has the same file name and the same ids."""
    rows = map(json.loads, (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[row_slice])
    lines = (
        json.dumps(row | {"audio_filepath": str(DEMO_DIRECTORY / row["audio_filepath"]), "id": f"u{index}"})
        for index, row in enumerate(rows)
    )
    Path(split).mkdir(exist_ok=True)
    Path(split, "data.jsonl").write_text("\n".join(lines))
    return {"path": f"{split}/data.jsonl", "split": split} | overrides


def hash_data_dependencies(*sources):
    params = Params(ingest={"sources": sources})
    for stage in ingest, label, featurize:
        stage.run(params)
    assert resolve_encoder_settings(params).language == "en"
    return {
        name: hash_paths(Path(path) for path in stage.get("deps", ()) if path.startswith(DATA_DIRECTORIES))
        for name, stage in read_yaml(PIPELINE_TEMPLATE)["stages"].items()
    }


def find_changed_stages(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.fixture(autouse=True)
def _chdir_to_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_evaluation_depends_on_test_data():
    train, dev = write_manifest("train", slice(4)), write_manifest("dev", slice(2))
    first = hash_data_dependencies(train, dev, write_manifest("test", slice(1)))
    test = write_manifest("test", slice(5, 8), lang="en-GB")
    second = hash_data_dependencies(test, train, dev)
    assert find_changed_stages(first, second) == TEST_DEPENDENT_STAGES

    third = hash_data_dependencies(test, train, write_manifest("dev", slice(3)))
    assert {"lm", "finetune", "tune"} <= (changed := find_changed_stages(second, third))
    assert "pretrain" not in changed


def test_training_depends_on_the_vocabulary_through_its_label_file(prepared, tmp_path):
    labels = shutil.copytree(prepared / "artifacts/labels", tmp_path / "labels")
    table = pq.read_table(labels / "labels.parquet")
    write_label_table(table, labels)
    before = (labels / "labels.parquet/train.parquet").read_bytes()
    shutil.copytree(labels / "tokens", labels / "targets")
    write_label_table(table, labels)
    assert before != (labels / "labels.parquet/train.parquet").read_bytes()
