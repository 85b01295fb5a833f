"""End-to-end tests on the demo project, trained once with half of its fine-tuning steps."""

import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from processes import filter_running, get_child_processes, read_until, wait_until
from sonant.errors import SonantError
from sonant.evaluation.settings import PromoteSettings
from sonant.inference.recognizer import Recognizer
from sonant_pipelines.integrations.mlflow.registry import Lineage, register_model
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow
from sonant_pipelines.orchestration.promotion import promote_challenger, rollback_champion
from sonant_pipelines.project import layout
from sonant_pipelines.project.layout import Stage
from sonant_pipelines.project.overrides import apply_overrides
from sonant_pipelines.project.params import load_params, read_yaml
from sonant_pipelines.stages import register, scan
from sonant_pipelines.stages.lineage import collect_lineage

LOAD_SCRIPT = """
import mlflow
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.pyfunc.load_model("models:/sonant@champion")
import sonant
assert "mlruns" in sonant.__file__, "a model version must bundle its code"
"""
CLIENT_SCRIPT = """
import base64, json, sys, urllib.request as web
rows = [{"audio": base64.b64encode(open(name, "rb").read()).decode()} for name in sys.argv[1:]]
body, headers = json.dumps({"dataframe_records": rows}).encode(), {"Content-Type": "application/json"}
answer = web.urlopen(web.Request("http://127.0.0.1:5001/invocations", body, headers))
print(*json.load(answer)["predictions"], sep="\\n")
"""


@pytest.fixture(scope="module")
def demo(new_project):
    project = new_project(name="ma démo")
    project.update_params(finetune={"steps": 400, "validations": 4})
    assert project.repro() == set(Stage)
    return project


@pytest.fixture(scope="module")
def hypotheses(demo):
    """Maps each test audio path to its hypothesis from the evaluate stage."""
    table = pd.read_json(demo.directory / "results/hypotheses.jsonl", lines=True).query("split == 'test'")
    paths = pd.read_parquet(demo.directory / "artifacts/corpus/audio.parquet").set_index("id")["path"]
    return {str(demo.directory / paths[row.id]): row.hypothesis for row in table.itertuples()}


def test_demo_generalizes_to_unseen_speakers_and_sentences(demo):
    test = json.loads((demo.directory / "results/metrics.json").read_text())["test"]
    assert test["utterances"] == 90
    assert test["wer"] <= 10


@pytest.mark.drill
def test_unmodified_demo_reaches_wer_below_10(new_project):
    (project := new_project()).repro()
    assert json.loads((project.directory / "results/metrics.json").read_text())["test"]["wer"] <= 10


def test_second_run_is_cached(demo):
    assert demo.repro() == {"scan"}


def test_one_mlflow_run_has_params_metrics_and_data_hashes(demo):
    [(status,)] = demo.query_mlflow("select status from runs")
    counts = dict(demo.query_mlflow("select key, count(*) from metrics group by key"))
    [corpus] = read_yaml(demo.directory / "dvc.lock")["stages"]["ingest"]["outs"]

    assert status == "FINISHED"
    assert dict(demo.query_mlflow("select key, value from params"))["encoder.layers"] == "4"
    assert [counts[key] for key in ("pretrain/loss", "finetune/loss", "test/wer")] == [100, 100, 1]
    assert dict(demo.query_mlflow("select key, value from tags"))["dvc.artifacts/corpus"] == corpus["md5"]


def test_dvc_shows_metrics_and_plots(demo):
    assert "test.wer" in demo.run("dvc", "metrics", "show").stdout
    plots = json.loads(demo.run("dvc", "plots", "show", "--json").stdout)
    assert (len(plots["data"]), plots.get("errors")) == (4, None)


def test_registered_model_matches_evaluate_hypotheses(demo, hypotheses):
    by_alias = demo.run("sonant", "transcribe", "--model", "models:/sonant@challenger", *hypotheses)
    assert by_alias.stdout.splitlines() == list(hypotheses.values())


def test_relocated_model_continues_after_invalid_file(demo, hypotheses, sonant, tmp_path):
    shutil.copytree(demo.directory / "artifacts/model", tmp_path / "model")
    (tmp_path / "notes.wav").write_text("not audio")
    result = sonant(
        "transcribe", "--model", "model", "--format", "jsonl", "notes.wav", *hypotheses, cwd=tmp_path
    )
    bad, *good = map(json.loads, result.stdout.splitlines())

    assert (result.returncode, bad["audio"], bad["text"]) == (1, "notes.wav", "")
    assert "notes.wav" in result.stderr
    assert {line["audio"]: line["text"] for line in good} == hypotheses
    assert all(0 <= word["start_s"] < word["end_s"] < 5 for line in good for word in line["words"])


def test_model_version_records_lineage(demo):
    tags = dict(demo.query_mlflow("select key, value from model_version_tags"))
    [(card,)] = demo.query_mlflow("select description from model_versions")
    [package] = demo.directory.glob("mlruns/**/artifacts/artifacts")

    assert tags.keys() >= {"git.commit", "dvc.artifacts/corpus", "dvc.artifacts/labels"}
    assert f"- test: WER {float(tags['test.wer']):.2f}%" in card
    assert (package / "MODEL_CARD.md").read_text() == card
    assert (package / "params.yaml").read_text() == (demo.directory / "params.yaml").read_text()


def test_registering_again_adds_no_version(demo):
    demo.repro("--force", "--single-item", "register")
    assert demo.query_mlflow("select version from model_versions") == [(1,)]
    assert demo.query_mlflow("select alias, version from registered_model_aliases") == [("challenger", 1)]


def test_version_with_missing_artifacts_is_replaced(demo):
    shutil.rmtree(demo.directory / "mlruns")
    demo.repro("--force", "--single-item", "register")
    assert demo.query_mlflow("select alias, version from registered_model_aliases") == [("challenger", 2)]


def test_registry_is_relocatable_with_project(demo, hypotheses, tmp_path):
    audio, text = next(iter(hypotheses.items()))
    audio = shutil.copy(audio, tmp_path)
    moved = replace(demo, directory=demo.directory.rename(tmp_path / "moved #2"))
    result = moved.run("sonant", "transcribe", "--model", "models:/sonant@challenger", audio, check=False)
    moved.directory.rename(demo.directory)
    assert result.stdout == f"{text}\n", result.stderr


def register_degraded_model(directory, noise_scale=0.7, tags=None, files=()):
    """Registers the project's model with noisy weights as a new version."""
    shutil.copytree(layout.MODEL, directory)
    rng, weights = np.random.default_rng(0), load_file(directory / "model.safetensors")
    for name, values in weights.items():
        if values.ndim == 2:
            weights[name] = values + rng.normal(0, noise_scale * values.std(), values.shape).astype(
                values.dtype
            )
    save_file(weights, directory / "model.safetensors")
    run = json.loads(layout.REGISTERED.read_text())["run"]
    return register_model(directory, "sonant", run, Lineage(tags or {}, "", [*files], {}))


def test_promotion_gate_and_rollback(demo, hypotheses, tmp_path, monkeypatch):
    def get_champion():
        return dict(demo.query_mlflow("select alias, version from registered_model_aliases")).get("champion")

    monkeypatch.chdir(demo.directory)
    params, good, bad = load_params(), 2, register_degraded_model(tmp_path / "model")
    strict = params.model_copy(update={"promote": PromoteSettings(max_wer=10)})
    params = params.model_copy(update={"promote": PromoteSettings(max_wer=1000)})

    assert "over promote.max_wer (10)" in promote_challenger(strict).reason
    assert get_champion() is None
    with pytest.raises(SonantError, match="has @challenger, 1, 2, 3"):
        Recognizer.load("models:/sonant@champion")
    assert "there was no champion" in promote_challenger(params).reason
    assert get_champion() == bad
    with pytest.raises(SonantError, match="no earlier champion"):
        rollback_champion(params)

    decision = json.loads(demo.run("sonant", "promote", "--json", f"--version={good}").stdout)
    reported = json.loads(layout.METRICS.read_text())["test"]["wer"]
    assert (decision["promoted"], get_champion()) == (True, good)
    assert f"its WER is {reported:.2f}% on 90 utterances" in decision["reason"]
    assert decision["comparison"]["b"]["wer"] == reported and decision["comparison"]["wer_change_high"] < 0

    assert "is refused" in promote_challenger(params).reason
    assert re.search("was refused on this test.*promote.confidence", promote_challenger(params).reason)
    assert get_champion() == good
    decisions = demo.query_mlflow(
        f"select value from model_version_tags where version = {bad} and key like '%decision%'"
    )
    assert sum("is refused" in reason for (reason,) in decisions) == 2

    assert f"Version {bad} is champion again" in demo.run("sonant", "rollback").stdout
    assert "was rolled back" in promote_challenger(params, good).reason
    assert get_champion() == bad
    # Deleting a version deletes its tags, and `register` then stores the same model as a new version.
    with connect_mlflow() as mlflow:
        mlflow.MlflowClient().delete_model_version_tag("sonant", str(good), "sonant.rolled_back")
    assert "was rolled back" in promote_challenger(params, good).reason
    assert promote_challenger(params, good, again=True).promoted


def test_champion_is_served_and_bundles_its_code(demo, hypotheses):
    with demo.enter_host() as (host, _):
        server = host.start_merged("sonant", "serve")
        try:
            read_until(server, "Uvicorn running")
            children = get_child_processes(server.pid)
            assert host.run(sys.executable, "-c", CLIENT_SCRIPT, *hypotheses).stdout.splitlines() == list(
                hypotheses.values()
            )
        finally:
            server.terminate()
    server.communicate()
    wait_until(lambda: not filter_running(children), 20)
    demo.run("env", "MLFLOW_DISABLE_TELEMETRY=true", sys.executable, "-c", LOAD_SCRIPT)
    assert list(demo.directory.glob("mlruns/**/code/sonant/inference/recognizer.py"))


@pytest.mark.parametrize("split", ["dev", "train"])
def test_promotion_rejects_test_audio_seen_in_training(demo, split, monkeypatch):
    monkeypatch.chdir(demo.directory)
    params = load_params().model_copy(
        update={"promote": PromoteSettings(test={"path": f"demo/{split}.jsonl"})}
    )
    with pytest.raises(SonantError, match="are training or dev audio"):
        promote_challenger(params)


def load_overridden_params(*overrides):
    return apply_overrides(layout.PARAMS.read_text("utf-8"), overrides)[1]


def test_gate_ignores_the_challengers_text_cleaners(demo, monkeypatch):
    monkeypatch.chdir(demo.directory)
    params = load_overridden_params("label.text.cleaners=[accents]", "promote.max_wer=1000")
    decision = promote_challenger(params, again=True)
    assert not decision.promoted
    assert f"the champion's {json.loads(layout.METRICS.read_text())['test']['wer']:.2f}%" in decision.reason


def test_gate_compares_a_version_with_its_pinned_start(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(demo.directory)
    start = shutil.copytree(layout.MODEL, tmp_path / "start")
    params = load_overridden_params(f"encoder.start={start}", "promote.max_wer=1000", "promote.confidence=0")
    scan.run(params)
    tags = collect_lineage(params, {}, tmp_path).tags
    scan.run(load_params())
    (metrics := tmp_path / "metrics.json").write_text('{"test": {"start_wer": 3}}')
    version = register_degraded_model(tmp_path / "model", 0.8, tags, [metrics, layout.PARAMS])

    decision = promote_challenger(params, version)
    assert not decision.promoted
    assert "set promote.compare_start to false" in decision.reason
    shutil.copy(tmp_path / "model/model.safetensors", start)
    with pytest.raises(SonantError, match="changed or deleted after training"):
        promote_challenger(params, version, again=True)
    settings = params.promote.model_copy(update={"compare_start": False})
    assert promote_challenger(params.model_copy(update={"promote": settings}), version).promoted


def read_registered():
    return json.loads(layout.REGISTERED.read_text())


@pytest.mark.parametrize("deleted", ["version", "alias", "run", "experiment"])
def test_register_recovers_from_a_deletion_in_mlflow(demo, deleted, monkeypatch):
    def is_register_stale():
        scan.run(load_params())
        fingerprint = json.loads((layout.SCAN / "register.json").read_text())
        return fingerprint["generation"] != read_registered()["generation"]

    monkeypatch.chdir(demo.directory)
    before = read_registered()
    with connect_mlflow() as mlflow:
        client = mlflow.MlflowClient()
        {
            "version": lambda: client.delete_model_version("sonant", before["version"]),
            "alias": lambda: client.delete_registered_model_alias("sonant", "challenger"),
            "run": lambda: client.delete_run(before["run"]),
            "experiment": lambda: client.delete_experiment(before["experiment"]),
        }[deleted]()
    assert is_register_stale() == (deleted in ("version", "alias"))

    register.run(load_params())
    after = read_registered()
    assert not is_register_stale()
    assert (after["version"] != before["version"]) == (deleted == "version")
    assert (after["experiment"] != before["experiment"]) == (deleted == "experiment")
    Recognizer.load("models:/sonant@challenger")


@pytest.mark.parametrize("cache_type", ["symlink", "hardlink"])
def test_deleted_model_is_registered_again_from_a_linked_cache(demo, cache_type, monkeypatch):
    monkeypatch.chdir(demo.directory)
    demo.run("sh", "-c", f"dvc config cache.type {cache_type} && dvc checkout --relink tune evaluate")
    weights = layout.MODEL / "model.safetensors"
    assert weights.is_symlink() or weights.stat().st_nlink > 1
    with connect_mlflow() as mlflow:
        mlflow.MlflowClient().delete_registered_model("sonant")

    assert demo.repro() == {"scan", "register"}
    assert promote_challenger(load_params()).promoted


def test_audio_stages_rerun_for_new_audio_but_not_new_transcripts(demo):
    manifest, audio_files = (
        demo.directory / "demo/train.jsonl",
        sorted((demo.directory / "demo/untranscribed").iterdir()),
    )
    manifest.write_text(manifest.read_text().replace("Monday", "Friday", 1))
    assert demo.repro("label", "pretrain") == {"scan", "align", "ingest", "warm_start", "label"}

    shutil.move(
        audio_files[0], manifest.parent / json.loads(manifest.read_text().splitlines()[0])["audio_filepath"]
    )
    assert demo.repro("featurize") == {"scan", "align", "ingest", "featurize"}


def test_unknown_key_fails_in_scan_stage(demo):
    original = (demo.directory / "params.yaml").read_text()
    demo.update_params(finetune={"stepz": 5})
    result = demo.run("dvc", "repro", check=False)
    (demo.directory / "params.yaml").write_text(original)
    assert "finetune.stepz" in result.stderr
    assert "failed to reproduce 'scan'" in result.stderr
