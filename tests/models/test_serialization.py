import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny
from sonant import Recognizer
from sonant.errors import SonantError
from sonant.inference.torch_backend import compute_emissions
from sonant.models.serialization import load_model, save_model


@pytest.fixture
def model_directory(prepared, tmp_path):
    save_model(tiny.make_model(prepared), tmp_path / "model")
    return tmp_path / "model"


def test_save_and_load_round_trip(prepared, model_directory):
    saved, loaded = tiny.make_model(prepared), load_model(model_directory)
    assert tiny.flatten_parameters(loaded.network).equal(tiny.flatten_parameters(saved.network))
    assert (loaded.tokens.pieces, loaded.phones.pieces) == (saved.tokens.pieces, saved.phones.pieces)


@pytest.mark.parametrize(
    ("name", "log_probs", "text"),
    [
        ("format-1", [-6.082, -6.069, -6.174], "s"),
        ("format-2/own", [-5.974, -5.908, -5.577], "dollars for"),
        ("format-2/hub", [-3.105, -4.013, -3.75], "hgtc'fxyftc'c'kxcng"),
        ("format-3/parakeet", [-4.107, -4.104], "f"),
        ("format-3/w2v-bert", [-3.789, -3.349, -3.216], "wbg bxw fx"),
        ("format-3/whisper-ctc", [-4.095, -3.646, -2.487], "eb eee"),
    ],
)
def test_stored_formats_give_unchanged_output(name, log_probs, text):
    """Never regenerate these directories: they represent models that users have saved."""
    recognizer, time_s = Recognizer.load(Path(__file__).parent / name, "cpu"), np.arange(8000) / 16000
    sweep = (0.3 * np.sin(2 * np.pi * (200 + 6000 * time_s) * time_s)).astype("float32")
    [(_, emissions)] = compute_emissions(recognizer.model.network, [recognizer.extract_features(sweep)])

    assert emissions.tokens[:12:4, 0].tolist() == pytest.approx(log_probs, abs=0.003)
    assert recognizer.transcribe(sweep).text == text


def test_newer_format_version_is_rejected(model_directory):
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(SonantError, match=r"format version 99.*Upgrade"):
        load_model(model_directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokens/vocabulary.json"])
def test_truncated_file_is_reported(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:50])
    with pytest.raises(SonantError, match="corrupt"):
        load_model(model_directory)


def test_missing_directory_is_reported(model_directory):
    shutil.rmtree(model_directory)
    with pytest.raises(SonantError, match="not a Sonant model directory"):
        load_model(model_directory)
