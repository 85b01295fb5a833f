import faster_whisper
import numpy as np
import pytest

from sonant import Recognizer
from sonant.errors import SonantError
from sonant.export.exporter import export_model
from sonant.features.extraction import load_features
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from whisper_checkpoints import write_whisper


@pytest.mark.parametrize("is_multilingual", [True, False])
def test_export_transcribes_like_its_source(tmp_path, is_multilingual):
    source, export = tmp_path / "source", tmp_path / "export"
    write_whisper(source, is_multilingual)
    [error] = export_model(source, export).errors.values()
    assert error < 1e-4

    # Greedy, since CTranslate2's beam search has its own stopping rule.
    recognizers = [Recognizer.load(path, precision="float32", method="greedy") for path in (source, export)]
    features = load_features(DEMO_DIRECTORY / "dev" / "lee-00.opus", recognizers[0].engine.spec)
    features = np.resize(features, (3000, 160))  # faster-whisper pads shorter audio differently
    expected, actual = (
        each.engine.backend.generate([features], each.engine.request)[0] for each in recognizers
    )
    assert actual.tokens[:8] == expected.tokens[:8] and expected.tokens
    assert actual.probabilities[1:8] == pytest.approx(expected.probabilities[1:8], rel=0.05)
    assert actual.language_probabilities == pytest.approx(expected.language_probabilities, abs=1e-3)
    assert len(actual.starts_s) == len(actual.tokens) + 1
    engine = Recognizer.load(export, precision="float32").engine
    assert engine.backend.generate([features], engine.request)[0].tokens not in ([], actual.tokens)

    model = faster_whisper.WhisperModel(str(export), "cpu", compute_type="float32", cpu_threads=1)
    options = {
        "beam_size": 1,
        "temperature": 0,
        "without_timestamps": True,
    }
    options["suppress_tokens"] = recognizers[1].engine.backend.suppressed_ids
    segments, _ = model.transcribe(features.ravel().astype("f"), max_new_tokens=8, **options)
    assert next(iter(segments)).tokens[:4] == expected.tokens[:4]
    with pytest.raises(SonantError, match="already a CTranslate2 export"):
        export_model(export, tmp_path / "again")
