import contextlib
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sonant.errors import SonantError
from sonant_pipelines.project.params import load_params, read_yaml
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY, create_project
from sonant_pipelines.project.upgrade import PIPELINE_TEMPLATE, require_up_to_date, upgrade_project

# As written by release 0.1.0.
PARAMS = """\
seed: 0  # mine
ingest: {sources: [{path: train.jsonl}]}
label: {tokens: {kind: bpe, size: 300}}
featurize: {bins: 80}
encoder: {layers: 4, width: 128}
pretrain: {steps: 100, mask_frames: 4}
finetune: {steps: 800, phone_weight: 0.5, augment: {speed: 0.1}}
registry: {name: sonant}"""


def test_first_release_project_requires_upgrade_and_keeps_settings(tmp_path):
    create_project(tmp_path, None, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "en")
    pipeline = read_yaml(PIPELINE_TEMPLATE)
    for stage in "lm", "probe", "selftrain", "tune":
        del pipeline["stages"][stage]
    YAML().dump(pipeline, tmp_path / "dvc.yaml")
    (tmp_path / "params.yaml").write_text(PARAMS)
    (tmp_path / "dvc.yaml.old").write_text("older still")

    with contextlib.chdir(tmp_path):
        before = load_params()
        with pytest.raises(SonantError, match="sonant upgrade"):
            require_up_to_date(before)
        assert len(upgrade_project()) == 2
        require_up_to_date(after := load_params())
        assert upgrade_project() == []

    assert after.dump_tracked_sections() == before.dump_tracked_sections()
    assert (tmp_path / "params.yaml").read_text().startswith(PARAMS)
    assert (tmp_path / "dvc.yaml").read_text() == PIPELINE_TEMPLATE.read_text()
    assert read_yaml(tmp_path / "dvc.yaml.old1") == pipeline
    assert (tmp_path / "dvc.yaml.old").read_text() == "older still"


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """The parsed dvc.yaml of a new project, which is the working directory."""
    create_project(tmp_path, None, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "en")
    monkeypatch.chdir(tmp_path)
    return read_yaml(PIPELINE_TEMPLATE)


@pytest.mark.parametrize("release", ["0.1", "0.4"])  # 0.3 differs from 0.4 only in its descriptions
def test_released_pipeline_is_upgraded_to_the_template(pipeline, tmp_path, release):
    shutil.copyfile(Path(__file__).with_name("data") / f"pipeline-{release}.yaml", tmp_path / "dvc.yaml")
    with pytest.raises(SonantError, match="sonant upgrade"):
        require_up_to_date(load_params())
    upgrade_project()
    assert read_yaml(tmp_path / "dvc.yaml") == pipeline


@pytest.mark.parametrize(
    ("stage", "changes", "reason"),
    [
        ("scan", {"always_changed": False}, "lacks always_changed"),
        ("ingest", {"cmd": "sonant stage prepare"}, "does not run"),
        ("finetune", {"params": ["seed"]}, "does not track the params section"),
        ("finetune", {"deps": ["artifacts/scan"]}, "lacks the dependency"),
        ("pretrain", {"deps": ["artifacts", "artifacts/features"]}, "depends on all of artifacts/features"),
        ("finetune", {"outs": ["artifacts/model"]}, "lacks the output"),
        ("finetune", {"metrics": ["results/removed.json"]}, "lists the output results/removed.json"),
        ("register", {"outs": ["results/registered.json"]}, "lacks the options"),
        ("removed", {"cmd": "sonant stage removed"}, "does not exist"),
    ],
)
def test_outdated_stage_definition_is_detected_and_replaced(pipeline, tmp_path, stage, changes, reason):
    pipeline["stages"].setdefault(stage, {}).update(changes)
    YAML().dump(pipeline, tmp_path / "dvc.yaml")
    with pytest.raises(SonantError, match=f"the stage {stage} {reason}.*sonant upgrade"):
        require_up_to_date(load_params())
    upgrade_project()
    assert read_yaml(tmp_path / "dvc.yaml") == read_yaml(PIPELINE_TEMPLATE)


def test_customisations_are_accepted_and_survive_an_upgrade(pipeline, tmp_path):
    stages = pipeline["stages"]
    pipeline["vars"] = [{"launcher": "nice"}]
    pipeline["plots"].append("notes.csv")
    stages["notes"] = {"cmd": "touch notes.csv", "outs": ["notes.csv"]}
    stages["finetune"] |= {"cmd": "${launcher} sonant stage finetune", "desc": "Custom", "frozen": True}
    stages["finetune"] |= {"deps": ["./artifacts", "results", "notes.csv"], "params": [{"params.yaml": None}]}
    YAML().dump(pipeline, tmp_path / "dvc.yaml")
    assert upgrade_project() == []

    YAML().dump(pipeline | {"stages": stages | {"tune": {"cmd": "sonant stage tune"}}}, tmp_path / "dvc.yaml")
    assert len(upgrade_project()) == 1
    assert read_yaml(tmp_path / "dvc.yaml") == pipeline
