"""Model comparison: its statistics, `sonant compare`, and the report, gate and run summary."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import tiny
from sonant.errors import SonantError
from sonant.evaluation.comparison import compare_models
from sonant.evaluation.model_metrics import score_hypotheses
from sonant.inference.recognizer import Recognizer
from sonant.models.serialization import save_model
from sonant.scoring.comparison_format import iter_group_tables
from sonant_pipelines.cli import app
from sonant_pipelines.integrations.mlflow.registry import Lineage, register_model
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow
from sonant_pipelines.orchestration.promotion import promote_challenger
from sonant_pipelines.orchestration.run_summary import format_run_summary
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import load_params
from sonant_pipelines.stages import evaluate


def compare_texts(rows):
    """Each row is (speaker, reference, hypothesis of A, hypothesis of B)."""
    test_set = pd.DataFrame(rows, columns=["speaker", "text", "a", "b"], index=range(len(rows), 0, -1))
    metadata = [{"accent": speaker.upper(), "device": "phone"} for speaker in test_set["speaker"]]
    test_set = test_set.assign(id=range(len(rows)), lang="en", duration_s=1, metadata=metadata)
    a, b = (score_hypotheses("owner/name", test_set, list(test_set[key]), 1) for key in "ab")
    return json.loads(json.dumps(compare_models(test_set, ("old", "new"), a, b)))


def test_changes_are_attributed_to_utterances_and_groups():
    comparison = compare_texts(
        [
            ("ann", "One two three four", "one to three four", "one two three four"),
            ("ann", "five six seven eight", "five", "five six seven ate"),
            ("bob", "nine ten", "Nine, ten.", "nine"),
            ("bob", "go on", "go in", "no on"),
        ]
    )
    assert (comparison["a"]["wer"], comparison["b"]["wer"], comparison["wer_change"]) == (41.67, 25, -16.67)
    assert comparison["wer_change_low"] < -16.67 < 0 < comparison["wer_change_high"]
    assert [[row["id"] for row in comparison[kind]] for kind in ("fixed", "broken")] == [[1, 0], [2]]
    assert comparison["speakers"] == [
        {"name": "bob", "words": 4, "wer_a": 25, "wer_b": 50, "wer_change": 25},
        {"name": "ann", "words": 8, "wer_a": 50, "wer_b": 12.5, "wer_change": -37.5},
    ]
    assert {name: len(groups) for name, groups in comparison["metadata"].items()} == {"accent": 2}


def test_interval_is_paired():
    """The models vary widely between utterances, but differ by one error on each."""
    rows = [(f"s{n}", "go " * 20, "go " * n, "go " * (n + 1)) for n in range(20)]
    comparison = compare_texts(rows)
    assert comparison["wer_change_low"] == comparison["wer_change_high"] == -5
    [(_, table)] = iter_group_tables(comparison, 4)
    assert len(table) == 5 and table[2][0] == "(16 more)"


def save_constant_model(word, directory):
    """A model that transcribes everything as `word`."""
    model = tiny.make_model(Path())
    model.network.token_head.bias.data[model.tokens.encode(word)[-1]] = 100
    save_model(model, Path(directory))


@pytest.fixture
def project(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "project"))
    layout.PARAMS.write_text("{promote: {max_wer: 1000}, evaluate: {check_transcripts_h: 0, audio: false}}")
    save_constant_model("x", "first")
    save_constant_model("a", layout.MODEL)


def run_compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False).stdout


def test_command_compares_on_a_given_corpus_outside_a_project(project):
    layout.PARAMS.unlink()
    with pytest.raises(SonantError, match="--test"):
        run_compare("first", layout.MODEL)
    audio = json.loads(Path("test.jsonl").read_text().splitlines()[0])["audio_filepath"]
    Path("other.csv").write_text(f"audio,speaker,text\n{audio},\x1b[2J,a\n")

    output = run_compare("first", layout.MODEL, "--test", "other.csv")
    assert "-100.00 WER points\n" in output and "Fixed by B, 1 of 1" in output and "\\x1b[2J" in output
    with pytest.raises(SonantError, match="trained or tuned on all"):
        run_compare("first", layout.MODEL, "--test", "train.jsonl")


def register_version(files=()):
    with connect_mlflow() as mlflow:
        experiment = mlflow.set_experiment("Default")  # replaces the active experiment of an earlier test
        run_id = mlflow.MlflowClient().create_run(experiment.experiment_id).info.run_id
    return register_model(layout.MODEL, "sonant", run_id, Lineage({}, "", [*files], {}))


def test_report_gate_and_command_share_one_decoding(project, monkeypatch):
    layout.METRICS.parent.mkdir()
    for file in layout.METRIC_HISTORIES.values():
        file.write_text("step,loss\n")
    layout.TUNING.write_text("method,dev_wer\n")
    layout.METRICS.write_text('{"test": {"start_wer": 3}}')
    Path("stored").mkdir()
    Path("stored/params.yaml").write_text("encoder: {start: first, language: fr}")
    languages, load = [], Recognizer.load
    monkeypatch.setattr(
        Recognizer, "load", lambda *args, **kw: languages.append(kw.get("language")) or load(*args, **kw)
    )
    register_version(files=[layout.METRICS, Path("stored/params.yaml")])
    assert promote_challenger(load_params()).promoted
    assert "fr" in languages  # the version's `encoder.language`, not the project's

    shutil.rmtree(layout.MODEL)
    save_constant_model("e", layout.MODEL)
    evaluate.run(load_params())
    assert "A: models:/sonant/1, WER" in layout.REPORT.read_text("utf-8")

    languages.clear()
    register_version()
    comparison = promote_challenger(load_params()).comparison
    assert json.loads(run_compare("champion", 2, "--json")) == comparison
    assert not languages
    summary = format_run_summary([], [], "", comparison=comparison)
    assert "paired 95% interval" in summary and "| By speaker |" in summary
