import contextlib
import runpy
from pathlib import Path

import pytest

from sonant.errors import SonantError
from sonant_pipelines.project.layout import Stage
from sonant_pipelines.project.params import Params, load_params, read_yaml
from sonant_pipelines.project.recipes import Recipe
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY, PACKAGE_DIRECTORY, get_demo_paths, render_params
from sonant_pipelines.stages import scan

ROOT = Path(__file__).parents[2]


def write_and_load_params(tmp_path, text):
    (tmp_path / "params.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_params(tmp_path / "params.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finetune: {stepz: 3}", "finetune.stepz: unknown key; did you mean steps?"),
        ("finetun: {}", "finetun: unknown key; did you mean finetune?"),
        (
            "ingest: {sources: [{path: a, langg: en}]}",
            "ingest.sources.0.langg: unknown key; did you mean lang?",
        ),
        (
            "finetune: {learning_rate: -1}",
            "finetune.learning_rate: Input should be greater than 0 (it is -1)",
        ),
        ("finetune: {learning_rate: .nan}", "finetune.learning_rate: Input should be a finite number"),
        ("pretrain: {steps: many}", "pretrain.steps: Input should be a valid integer"),
        ("pretrain: {steps: true}", "pretrain.steps: "),
        ("seed: 99999999999999999999999", "seed: Input should be less than"),
        ("encoder: {width: 130}", "encoder: width (130) must be a multiple of heads (4)"),
        ("seed: 1\nseed: 2", 'duplicate key "seed"'),
        ("schedule: {timezone: Europe/Olso}", "schedule.timezone: unknown time zone"),
        ("seed: [", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "the file: "),
    ],
)
def test_validation_error_names_key_and_cause(tmp_path, text, message):
    with pytest.raises(SonantError) as error:
        write_and_load_params(tmp_path, text)
    assert message in str(error.value)


def test_params_with_bom_and_crlf_are_parsed(tmp_path):
    params = write_and_load_params(tmp_path, "\ufeffseed: 3\r\nfinetune:\r\n  learning_rate: 1e-3\r\n")
    assert (params.seed, params.finetune.learning_rate) == (3, 0.001)


def test_scan_reports_missing_tracked_section():
    with pytest.raises(SonantError, match="no ingest, which DVC tracks"):
        scan.run(Params(seed=0))


@pytest.mark.parametrize("recipe", Recipe)
def test_every_recipe_is_valid_and_has_tracked_sections(tmp_path, recipe):
    special_path = tmp_path / 'née "no": #1, {a} $b'
    params = write_and_load_params(tmp_path, render_params(recipe, {"data": [special_path]}, "no", tmp_path))
    assert (params.ingest.sources[0].path, params.ingest.sources[0].lang) == (Path(special_path.name), "no")
    assert params.model_fields_set >= set(params.dump_tracked_sections())


def test_repository_root_matches_demo_project():
    with contextlib.chdir(ROOT):
        assert Path("params.yaml").read_text() == render_params(
            Recipe.demo, get_demo_paths(DEMO_DIRECTORY), "en", ROOT
        )
        assert Path("dvc.yaml").samefile(PACKAGE_DIRECTORY / "pipeline.yaml")


def test_dvc_yaml_lists_every_stage_and_tracked_section():
    stages = read_yaml(ROOT / "dvc.yaml")["stages"]
    assert list(stages) == list(Stage)
    assert stages["register"]["params"] == list(Params().dump_tracked_sections())


def test_params_reference_is_up_to_date(capsys):
    runpy.run_path(ROOT / "scripts/make_params_reference.py", run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/params.md").read_text()
