"""The choice of segments, and `sonant select` on a project."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import soundfile
from typer.testing import CliRunner

import tiny
from sonant.corpus.readers.selection import read_clip_index
from sonant.errors import SonantError
from sonant.labeling.selection import select_segments
from sonant.labeling.table import write_pseudo_labels
from sonant.models.serialization import save_model
from sonant_pipelines.cli import app
from sonant_pipelines.project import layout


def make_words(text, confidence):
    return [{"word": word, "confidence": confidence} for word in text.split()]


def select_indices(rows, budget_s):
    """Each row is (group, text, confidence, duration in seconds)."""
    table = pd.DataFrame(rows, columns=["group", "text", "confidence", "duration_s"])
    table["words"] = list(map(make_words, table["text"], table["confidence"]))
    return select_segments(table, budget_s).index.tolist()


def test_budget_is_filled_by_expected_errors_per_second():
    rows = [("a", "a b", 0.9, 3), ("b", "c d", 0.2, 3), ("c", "e f", 0.2, 9), ("d", "g h", 0.5, 3)]
    assert select_indices(rows, 10) == [1, 3, 0]
    assert select_indices(rows, 100) == [1, 3, 2, 0]
    assert select_indices(rows, 2) == []


def test_repeated_sentences_and_speakers_are_discounted():
    prompts = [(speaker, "please hold", 0.3, 3) for speaker in "abc"]
    assert select_indices([*prompts, ("d", "other words", 0.5, 3)], 6) == [0, 3]
    monologue = [("a", f"{number} again", 0.3, 3) for number in range(9)]
    assert select_indices([*monologue, ("b", "other words", 0.5, 3)], 6) == [0, 9]


def test_speech_without_words_is_selected():
    assert select_indices([("a", "", 0, 3), ("b", "a b", 0.99, 3), ("c", "c d", 0.5, 3)], 6) == [2, 0]


@pytest.fixture
def untranscribed(enriched, tmp_path, monkeypatch):
    """The untranscribed rows of the audio table, in a copy of the project."""
    monkeypatch.chdir(shutil.copytree(enriched, tmp_path / "project"))
    layout.PARAMS.write_text("{ingest: {sources: [{path: audio, use: audio}]}, tune: {method: greedy}}")
    return pd.read_parquet(layout.CORPUS / "audio.parquet").query("source == 'audio'")


def run_select(output_directory, *options, minutes=1):
    arguments = ["select", f"--minutes={minutes}", f"--out={output_directory}", *options]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return read_clip_index(Path(output_directory, "clips"))


def test_command_selects_speech_and_suspects_once(untranscribed):
    confidences, drafts = [0.1, 0.9, 0.3, 0.6, 0.0], ["zero", "one", "two", "three", "noise"]
    labels = untranscribed.assign(
        start_s=0.2, duration_s=1.0, text=drafts, teacher="t", confidence=confidences
    )
    labels = labels.assign(
        words=list(map(make_words, drafts, confidences)), rejected=[""] * 4 + ["no speech"]
    )
    write_pseudo_labels(layout.PSEUDO_LABELS, labels)

    first = run_select("first", minutes=2.5 / 60)
    assert [origin.draft for origin in first.values()] == ["zero", "two"]
    assert [soundfile.info(f"first/clips/{name}.wav").duration for name in first] == [1, 1]
    for directory, message in {"first": "never overwritten", "audio/new": "reads as one source"}.items():
        with pytest.raises(SonantError, match=message):
            run_select(directory)

    row = pd.read_parquet(layout.CORPUS / "text.parquet").query("paired and split == 'train'").iloc[0]
    layout.LABEL_ERRORS.parent.mkdir()
    layout.LABEL_ERRORS.write_text(json.dumps({"id": row["id"], "reason": "other words", "hypothesis": "hi"}))
    second = run_select("second", "--suspects", "--exclude=first")
    assert [origin.draft for origin in second.values()] == [row["text"], "three", "one"]

    layout.PARAMS.write_text("ingest: {sources: [{path: first}, {path: second/transcripts.xlsx}]}")
    with pytest.raises(SonantError, match="nothing to select"):
        run_select("third", "--suspects")


def test_command_labels_the_audio_if_the_stage_did_not(untranscribed):
    write_pseudo_labels(layout.PSEUDO_LABELS, None)
    save_model(tiny.make_model(Path()), layout.FINETUNED)
    origins = run_select("selection", minutes=0.1).values()
    assert 0 < sum(origin.duration_s for origin in origins) <= 6
    assert {origin.digest for origin in origins} <= set(untranscribed["digest"])
