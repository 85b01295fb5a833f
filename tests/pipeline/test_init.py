import subprocess
import sys
from pathlib import Path

import pytest

from sonant.errors import SonantError
from sonant_pipelines.integrations.dvc.repository import init_repository
from sonant_pipelines.project.params import load_params
from sonant_pipelines.project.recipes import Recipe
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY, create_project, get_demo_paths


def test_data_without_recipe_selects_adapt_recipe(sonant, tmp_path):
    options = ["--data", "train.jsonl", "--test", "test.jsonl", "--audio", "dev.jsonl", "--text", "text.txt"]
    result = sonant("init", tmp_path, *options, "--lang", "de", cwd=DEMO_DIRECTORY)
    sources = load_params(tmp_path / "params.yaml").ingest.sources

    assert "adapt recipe" in result.stderr and "downloads 1.0 GB" in result.stderr
    assert not (tmp_path / "demo").exists()
    assert [(source.path, source.split, source.use, source.lang) for source in sources] == [
        (DEMO_DIRECTORY / "train.jsonl", None, "all", "de"),
        (DEMO_DIRECTORY / "test.jsonl", "test", "all", "de"),
        (DEMO_DIRECTORY / "dev.jsonl", None, "audio", "de"),
        (DEMO_DIRECTORY / "text.txt", None, "text", "de"),
    ]


@pytest.mark.parametrize(
    ("recipe", "paths", "message"),
    [
        (Recipe.an4, {}, "an4 recipe needs transcribed speech"),
        (None, {"audio": [DEMO_DIRECTORY / "untranscribed"]}, "adapt recipe needs transcribed speech"),
        (Recipe.distill, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "needs untranscribed audio"),
        (None, {"data": [Path("nowhere")]}, "nowhere"),
        (None, {"data": [DEMO_DIRECTORY / "text.txt"]}, "is plain text"),
    ],
)
def test_failed_init_creates_no_directory(tmp_path, recipe, paths, message):
    with pytest.raises(SonantError, match=message):
        create_project(tmp_path / "project", recipe, paths, "en", init_repository)
    assert not (tmp_path / "project").exists()


@pytest.mark.parametrize(
    ("recipe", "lang", "requested", "start", "head"),
    [
        (None, "en-GB", None, "nvidia/parakeet-ctc-0.6b", "pretrained"),
        (None, "German", None, "openai/whisper-small", "pretrained"),
        (None, "iba", None, "openai/whisper-small", "ctc"),
        (None, "iba", "openai/whisper-base", "openai/whisper-base", "ctc"),
        (None, "en", "openai/whisper-base", "openai/whisper-base", "pretrained"),
        (Recipe.small, "en", None, None, "pretrained"),
        (Recipe.small, "iba", "owner/model@v1", "owner/model@v1", "pretrained"),
        (Recipe.demo, "en", str(DEMO_DIRECTORY), str(DEMO_DIRECTORY), "pretrained"),
    ],
)
def test_start_is_requested_or_chosen_by_language(tmp_path, recipe, lang, requested, start, head):
    create_project(tmp_path, recipe, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, lang, start=requested)
    encoder = load_params(tmp_path / "params.yaml").encoder
    assert (encoder.start, encoder.head) == (start, head)


@pytest.mark.parametrize(
    ("recipe", "roles", "options", "teachers"),
    [
        (None, "data audio", {}, ["finetuned"]),
        (None, "data audio", {"start": "owner/model"}, ["finetuned", "nvidia/parakeet-ctc-0.6b"]),
        (None, "data audio", {"teachers": ["models:/a@champion"]}, ["models:/a@champion", "finetuned"]),
        (None, "audio dev", {}, ["nvidia/parakeet-ctc-0.6b"]),
        (Recipe.distill, "audio dev", {"lang": "de"}, ["openai/whisper-large-v3-turbo"]),
    ],
)
def test_teachers_are_requested_or_chosen_by_language(tmp_path, recipe, roles, options, teachers):
    paths = {role: get_demo_paths(DEMO_DIRECTORY)[role] for role in roles.split()}
    create_project(tmp_path, recipe, paths, **{"lang": "en"} | options)
    params = load_params(tmp_path / "params.yaml")
    assert list(params.pseudo_label.teachers) == teachers and params.selftrain.steps == "auto"
    assert ("dev+test" in {source.split for source in params.ingest.sources}) == ("data" not in paths)


def test_invalid_start_is_rejected(tmp_path):
    with pytest.raises(SonantError, match="neither a directory nor"):
        create_project(tmp_path, None, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "en", start="whisper")


def test_existing_files_are_preserved(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    create_project(tmp_path, None, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "en", init_repository)
    (tmp_path / "params.yaml").write_text("edited")
    with pytest.raises(SonantError, match="exists already"):
        create_project(tmp_path, None, {}, "en", init_repository)
    assert (tmp_path / "params.yaml").read_text() == "edited"
    assert (tmp_path / ".gitignore").read_text().splitlines()[0] == "mine"


def test_init_reuses_enclosing_git_repository(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    create_project(
        tmp_path / "inner", None, {"data": [DEMO_DIRECTORY / "train.jsonl"]}, "en", init_repository
    )
    assert {path.name for path in (tmp_path / "inner").iterdir()} & {".git", ".dvc"} == {".dvc"}


def test_cli_import_does_not_load_heavy_libraries():
    script = "import sys, sonant_pipelines.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"torch", "pandas", "numpy", "dvc", "mlflow", "prefect", "ray"}
