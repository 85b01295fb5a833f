import json

import numpy as np
import pandas as pd
import pytest
import soundfile

import tones
from sonant.alignment.aligner import Aligner
from sonant.corpus import tables
from sonant.errors import SonantError
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import align, ingest


@pytest.fixture
def loaded_engines(tmp_path, monkeypatch):
    """Enter an empty project whose alignment model is the tone engine, and record each load."""
    monkeypatch.chdir(tmp_path)
    for name in "talks", "model":
        (tmp_path / name).mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    engines = []

    def load_aligner(model, lang, device):
        engines.append(tones.make_engine())
        return Aligner(engines[-1], lang)

    monkeypatch.setattr(Aligner, "load", load_aligner)
    return engines


def write_recording(seed):
    """Write four sentences, of which the transcript omits the third, and return the other three."""
    random = np.random.default_rng(seed)
    sentences = [" ".join("".join(word) for word in random.choice([*"abce"], (6, 4))) for _ in range(4)]
    waveform = tones.synthesize(".".join(sentences))
    soundfile.write(f"talks/{seed}.flac", waveform + random.normal(0, 0.02, len(waveform)), 16000)
    del sentences[2]
    with open(f"talks/{seed}.txt", "w") as file:  # noqa: PTH123
        file.write("\n".join(sentences))
    return sentences


def run_stages(lang="en", **settings):
    params = Params(ingest={"sources": [{"path": "talks", "lang": lang}], "max_duration_s": 10} | settings)
    align.run(params)
    ingest.run(params)
    audio, text = (pd.read_parquet(layout.CORPUS / name) for name in (tables.AUDIO_FILE, tables.TEXT_FILE))
    return audio.merge(text[["id", "text"]], how="left", on="id")


def test_long_recordings_become_segments_of_one_split_and_are_aligned_once(loaded_engines):
    expected = [sentence for seed in range(3) for sentence in write_recording(seed)]
    rows = run_stages(align_model="model")
    assert sorted(rows.text.dropna()) == sorted(expected)
    assert sorted(map(tuple, rows.groupby("digest").split.unique())) == [("dev",), ("test",), ("train",)]
    untranscribed = rows[rows.text.isna()]
    assert list(untranscribed.start_s) == pytest.approx([9.27] * 3, abs=0.05)
    assert list(untranscribed.duration_s) == pytest.approx([5.02] * 3, abs=0.05)
    summary = json.loads((layout.CORPUS / tables.SUMMARY_FILE).read_bytes())
    assert summary["alignment"][0]["kept_fraction"] == pytest.approx(0.73, abs=0.01)
    assert "alignment kept 7" in summary["notes"][0]

    run_stages(align_model="model")
    write_recording(3)
    assert len(run_stages(align_model="model")) == 16
    first, second = (sum(map(sum, engine.backend.batches)) for engine in loaded_engines)
    assert first == 3 * second


def test_recordings_are_never_divided_between_splits(loaded_engines):
    write_recording(0)
    with pytest.raises(SonantError, match="too little transcribed audio"):
        run_stages(align_model="model")


def test_no_model_is_loaded_for_short_audio_or_an_unsupported_language(loaded_engines):
    for seed in range(3):
        write_recording(seed)
    assert len(run_stages(max_duration_s=60)) == 3
    with pytest.raises(SonantError, match=r"no CTC model to align long audio: set ingest\.align_model"):
        run_stages("de")
    assert not loaded_engines
