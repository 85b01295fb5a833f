"""Runs the stages in process, against an embedded MLflow registry whose champion has random weights."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

import tiny
from sonant.errors import SonantError
from sonant.models.serialization import save_model
from sonant.text.vocabulary import load_vocabulary
from sonant.training.summary import TrainingSummary
from sonant_pipelines.integrations.mlflow.aliases import RegisteredModel
from sonant_pipelines.integrations.mlflow.registry import register_model
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow, open_pipeline_run
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_paths
from sonant_pipelines.project.params import Params, load_params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.project.warm_start_plan import WarmStartPlan
from sonant_pipelines.stages import featurize, finetune, ingest, label, pretrain, scan, warm_start
from sonant_pipelines.stages.lineage import WARM_START_TAG, collect_lineage

ROWS = [
    row | {"audio_filepath": str(DEMO_DIRECTORY / row["audio_filepath"])}
    for row in map(json.loads, (DEMO_DIRECTORY / "train.jsonl").read_text().splitlines()[:14])
]
TRAIN, NEW, DEV, TEST = ROWS[:10], ROWS[10:11], ROWS[11:12], ROWS[12:13]


def plan_run(train=TRAIN, test=TEST, audio=(), **sections):
    """Runs ingest and warm_start. Returns the params and the plan."""
    sources = []
    for split, rows in {"train": train, "dev": DEV, "test": test}.items():
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sources.append({"path": f"{split}.jsonl", "split": split})
    if audio:
        Path("audio.jsonl").write_text("\n".join(map(json.dumps, audio)))
        sources.append({"path": "audio.jsonl", "use": "audio"})
    values = {section: {} for section in Params().dump_tracked_sections()} | {
        "seed": 0,
        "ingest": {"sources": sources},
        "label": {"tokens": {"size": 60}},
        "finetune": {"steps": 20, "batch_s": 4, "learning_rate": 0.01},
        "warm_start": {"enabled": True},
    }
    YAML().dump(values | sections, layout.PARAMS)
    params = load_params()
    ingest.run(params)
    warm_start.run(params)
    return params, WarmStartPlan.load()


def register_version(params):
    """Returns the version of `layout.MODEL`, and its tags."""
    layout.DVC_LOCK.write_text("stages: {}")
    layout.METRICS.parent.mkdir(exist_ok=True)
    layout.METRICS.write_text("{}")
    with open_pipeline_run(params) as run:
        version = register_model(layout.MODEL, "sonant", run.run_id, collect_lineage(params, {}, Path()))
    with connect_mlflow() as mlflow:
        return version, RegisteredModel(mlflow, "sonant").get_version_tags(version)


def train_model(params):
    for stage in label, featurize, pretrain, finetune:
        stage.run(params)
    shutil.copytree(layout.FINETUNED, layout.MODEL, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    """A copy of the model directory of version 1. The project is its parent."""
    with contextlib.chdir(project := tmp_path_factory.mktemp("warm")):
        params, plan = plan_run()
        assert plan == WarmStartPlan()  # there is no champion yet
        label.run(params)
        save_model(tiny.make_model(project), layout.MODEL)
        TrainingSummary().save(layout.MODEL)
        scan.run(params)
        fingerprints = hash_paths([layout.SCAN])
        version, _ = register_version(params)
        with connect_mlflow() as mlflow:
            RegisteredModel(mlflow, "sonant").set_champion(version)
        scan.run(params)
        assert hash_paths([layout.SCAN]) == fingerprints  # a promotion makes no stage stale
        return shutil.copytree(layout.MODEL, project / "champion")


@pytest.fixture(autouse=True)
def _chdir_to_project(champion, monkeypatch):
    monkeypatch.chdir(champion.parent)


def test_new_row_continues_from_the_champion_with_its_tokenizer(champion):
    new_row = NEW[0] | {"text": "The zoo is close"}
    params, plan = plan_run([new_row, *TRAIN])
    assert (plan.version, plan.new_ids) == (1, (Path(new_row["audio_filepath"]).stem,))
    train_model(params)

    old_pieces, pieces = (load_vocabulary(model / "tokens").pieces for model in (champion, layout.MODEL))
    assert pieces[: len(old_pieces)] == old_pieces and "z" in pieces[len(old_pieces) :]
    settings = TrainingSummary.load(layout.MODEL).settings
    assert settings["steps"] == np.ceil(20 * plan.steps_scale) <= 20 / 3
    assert settings["learning_rate"] == pytest.approx(0.003)
    assert layout.METRIC_HISTORIES["pretrain"].read_text() == "step,loss\n"
    version, tags = register_version(params)
    assert version > 1 and tags[WARM_START_TAG] == "1"


def test_unchanged_data_keeps_the_weights_and_the_version(champion):
    params, plan = plan_run(TRAIN[::-1], test=[*TEST, ROWS[13]])
    assert plan.keeps_weights
    shutil.rmtree(layout.MODEL)
    train_model(params)
    assert hash_paths([layout.MODEL]) == hash_paths([champion])
    version, tags = register_version(params)
    assert version == 1 and WARM_START_TAG not in tags


def test_corrected_transcript_is_a_new_row():
    _, plan = plan_run([TRAIN[0] | {"text": "Close the door"}, *TRAIN[1:]])
    assert plan.new_ids == (Path(TRAIN[0]["audio_filepath"]).stem,)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"train": TRAIN + NEW, "test": TRAIN[:1]}, "1 audio segments that have left the training data"),
        ({"train": TRAIN + NEW, "encoder": {"layers": 3}}, "other encoder settings"),
        ({"seed": 1}, "the same data with other settings"),
        ({"seed": 1, "audio": NEW}, "the same data with other settings"),
        ({"train": TRAIN[1:], "audio": TRAIN[:1]}, "1 transcripts that have left the training data"),
    ],
)
def test_unsuitable_champion_gives_a_full_run_unless_pinned(changes, reason, capsys):
    assert plan_run(**changes)[1] == WarmStartPlan() and not layout.WARM_START_MODEL.exists()
    assert reason in " ".join(capsys.readouterr().err.split())
    with pytest.raises(SonantError, match=reason):
        plan_run(**changes, warm_start={"enabled": True, "version": 1})


def test_disabled_warm_start_ignores_the_champion():
    assert plan_run(TRAIN + NEW, warm_start={"enabled": False, "version": 1})[1] == WarmStartPlan()
