"""Readable output, from the `lm` stage to the command line and an export."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import tiny
from sonant import Recognizer
from sonant.dataset.labels import write_label_table
from sonant.decoding.results import Transcript, Word
from sonant.decoding.strategy import DecodingStrategy
from sonant.errors import SonantError
from sonant.export.exporter import export_model
from sonant.models.serialization import save_model
from sonant.text.formatting.tagger import Tagger
from sonant.text.normalizer import normalize
from sonant_pipelines.cli import app
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import lm

SPEECH = DEMO_DIRECTORY / "dev/lee-00.opus"


def make_transcript(text):
    """A word every 0.5 s; `|` is a pause of 2 s."""
    words, time_s = [], 0
    for index, word in enumerate(text.split()):
        if word != "|":
            words.append(Word(word, time_s, time_s + 0.25, 1 / (index + 1)))
        time_s += 2 if word == "|" else 0.5
    return Transcript.from_words(words)


def test_rules_keep_word_times_and_use_pauses(prepared):
    recognizer = Recognizer(tiny.make_model(prepared))
    readable = recognizer.format_transcript(make_transcript("it cost twenty five dollars | i paid"))
    assert readable.text == "It cost $25. I paid."
    assert readable.words[2] == Word("$25.", 1.0, 2.25, 1 / 5)
    separate = recognizer.format_transcript(make_transcript("i counted twenty | five dollars were left"))
    assert separate.text == "I counted 20. $5 were left."
    written = make_transcript("It cost twenty, I think")
    assert recognizer.format_transcript(written) == written
    assert recognizer.format_transcript(make_transcript("")) == Transcript("", ())


def test_other_language_without_tagger_is_an_error(prepared):
    model = tiny.make_model(prepared)
    recognizer = Recognizer(model, DecodingStrategy.from_model(model).with_settings(language="de"))
    assert not recognizer.supports_readable
    with pytest.raises(SonantError, match="readable output"):
        recognizer.transcribe(SPEECH, readable=True)


def test_lm_stage_trains_the_tagger_that_an_export_uses(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(prepared / layout.LABELS, layout.LABELS)
    labels = pd.read_parquet(layout.LABELS / "labels.parquet")
    is_train = labels["split"] == "train"
    labels["written_text"] = is_train.map({True: "Well, ZYX paid her. " * 10, False: "Qwv left."})
    write_label_table(
        pa.table(pd.concat([labels[is_train].head(20), labels[~is_train]], ignore_index=True)), layout.LABELS
    )
    lm.run(Params(ingest={"sources": [{"path": "unused"}]}))
    tagger = Tagger.load(layout.LANGUAGE_MODEL)
    assert "qwv" not in tagger.config.vocabulary

    save_model(tiny.make_model(prepared), layout.MODEL)
    tagger.save(layout.MODEL)
    export_model(layout.MODEL, tmp_path / "onnx")
    recognizer = Recognizer.load(tmp_path / "onnx/model.onnx")
    assert recognizer.format_transcript(make_transcript("well zyx paid her")).text == "Well, ZYX paid her."
    arguments = ["transcribe", "--model", "onnx", "--readable", "--format", "jsonl", str(SPEECH)]
    text, plain = (
        json.loads(CliRunner().invoke(app, arguments).stdout)["text"],
        recognizer.transcribe(SPEECH).text,
    )
    assert text != plain
    assert normalize(text) == normalize(plain)
