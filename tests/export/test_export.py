import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import torch

import checkpoints
from sonant import Recognizer
from sonant.audio.decoding import iter_waveform_blocks
from sonant.errors import SonantError
from sonant.export import exporter, onnx_graph
from sonant.export.exporter import export_model
from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.lm.language_model import LanguageModel
from sonant.lm.ngrams import estimate_kneser_ney
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.pretrained.loading import load_pretrained
from sonant.models.serialization import build_model, save_model
from sonant.models.settings import EncoderSettings, HeadSettings
from sonant_pipelines.commands.export import export
from sonant_pipelines.project import layout
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

SPEECH = DEMO_DIRECTORY / "dev/lee-00.opus"
FBANK, WAVEFORM = FeatureSpec(), FeatureSettings(kind="waveform").spec
JOINT = {"text_layers": 1, "decoder": {"layers": 1, "width": 32}}


def save_random_model(prepared, directory, spec=FBANK, heads=None, **overrides):
    torch.manual_seed(0)
    settings = EncoderSettings(**{"layers": 2, "width": 64, "heads": 2, "front_channels": (4, 8)} | overrides)
    encoder = ConvAttentionEncoder(settings, spec)
    model = build_model(encoder, prepared / layout.LABELS, HeadSettings(**heads or {}))
    save_model(model, directory)
    return directory


@pytest.fixture(scope="module")
def exported(prepared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    export_model(save_random_model(prepared, directory / "model", WAVEFORM, width=128), directory / "onnx")
    return directory / "onnx"


def assert_same_output(model, onnx_directory):
    """Compare on speech, at a length that `ParityCheck` does not use."""
    reference, onnx_recognizer = Recognizer.load(model), Recognizer.load(onnx_directory)
    if (spec := reference.ctc.backend.spec).kind == "external":
        features = np.random.default_rng(0).normal(size=(123, spec.bins))
    else:
        features = reference.extract_features(SPEECH)
    [actual], [expected] = (
        onnx_recognizer.ctc.backend.run_batch([features]),
        reference.ctc.backend.run_batch([features]),
    )
    np.testing.assert_allclose(actual.tokens, expected.tokens, atol=3e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": "loudness"},
        {"heads": JOINT, "normalize": "utterance_mean_variance"},
        {"spec": WAVEFORM, "front_end": "sinc", "sinc": {"filters": 64}},
        {"spec": FeatureSpec(kind="external", bins=13), "normalize": "global", "attention_every": 2},
    ],
    ids=["fbank", "joint", "sinc", "external"],
)
def test_conv_attention_exports_match_pytorch(prepared, tmp_path, options):
    result = export_model(save_random_model(prepared, tmp_path / "model", **options), tmp_path / "onnx")
    assert result.decoder_omitted == ("heads" in options)
    assert_same_output(tmp_path / "model", tmp_path / "onnx")


@pytest.mark.parametrize("family", ["wav2vec2", "hubert-large", "wavlm", "data2vec"])
def test_wav2vec2_exports_match_pytorch(tmp_path, family):
    checkpoints.write_checkpoint(tmp_path / "model", family, num_hidden_layers=1)
    export_model(tmp_path / "model", tmp_path / "onnx")
    assert_same_output(tmp_path / "model", tmp_path / "onnx")


@pytest.mark.parametrize("options", [{}, {"add_adapter": True}])
def test_w2v_bert_export_matches_pytorch(tmp_path, options):
    checkpoints.write_w2v_bert(tmp_path / "model", num_hidden_layers=1, **options)
    export_model(tmp_path / "model", tmp_path / "onnx")
    assert_same_output(tmp_path / "model", tmp_path / "onnx")


def test_whisper_ctc_export_matches_pytorch_beyond_its_position_table(prepared, tmp_path):
    checkpoints.write_whisper_encoder(tmp_path / "hub", encoder_layers=3, max_source_positions=150)
    settings = EncoderSettings(head="ctc", ctc_head={"layers": 1, "width": 16})
    encoder, _ = load_pretrained(tmp_path / "hub", settings)
    save_model(build_model(encoder, prepared / layout.LABELS), tmp_path / "model")
    export_model(tmp_path / "model", tmp_path / "onnx")
    assert_same_output(tmp_path / "model", tmp_path / "onnx")


def test_parakeet_exports_with_external_weights(tmp_path, monkeypatch):
    checkpoints.write_parakeet(tmp_path / "model", num_hidden_layers=1, hidden_size=64, intermediate_size=512)
    monkeypatch.setattr(onnx_graph, "MAX_EMBEDDED_BYTES", 400_000)
    export_model(tmp_path / "model", tmp_path / "staged")
    directory = (tmp_path / "staged").rename(tmp_path / "onnx")
    assert {path.name for path in directory.glob("model*")} == {
        "model.onnx",
        "model.onnx.data",
        "model.int8.onnx",
    }
    assert len({path.stat().st_mode for path in directory.glob("model*")}) == 1
    assert_same_output(tmp_path / "model", directory)
    (directory / "model.onnx.data").unlink()
    assert Recognizer.load(directory, precision="int8").transcribe(SPEECH).text


def test_command_scores_the_model_and_both_graphs_on_dev(prepared, tmp_path, monkeypatch, capsys):
    for path in layout.FEATURES, layout.LABELS:
        shutil.copytree(prepared / path, tmp_path / path)
    monkeypatch.chdir(tmp_path)
    layout.PARAMS.write_text("seed: 0\n")
    save_random_model(prepared, layout.MODEL, layers=1)
    export()
    output = capsys.readouterr().out
    wer = re.search(r"artifacts/model: ([\d.]+)% WER on 7 dev utterances", output)[1]
    assert float(wer) > 90  # random weights
    assert f"export/model.onnx: {wer}% WER; 0 transcripts differ" in output
    assert re.search(r"model.int8.onnx: [\d.]+% WER", output)

    export(str(save_random_model(prepared, Path("other"), WAVEFORM, layers=1)), Path("second"))
    assert "not scored on dev: the model takes waveform features" in " ".join(capsys.readouterr().err.split())


def test_int8_graph_is_smaller_and_invariant_to_batch_composition(exported):
    assert (exported / "model.int8.onnx").stat().st_size < 0.7 * (exported / "model.onnx").stat().st_size
    by_name = Recognizer.load(exported / "model.int8.onnx")
    by_precision = Recognizer.load(exported, precision="int8")
    features = by_name.extract_features(SPEECH)
    unbatched = by_name.ctc.backend.run_batch([features[:100]])[0]
    batched = by_precision.ctc.backend.run_batch([features[:100], 8 * features])[0]
    np.testing.assert_allclose(unbatched.tokens, batched.tokens, atol=0.02)


def test_export_runs_without_torch_and_matches_the_readme_script(exported, tmp_path):
    samples = np.concatenate(list(iter_waveform_blocks(SPEECH))).astype("f2").astype("f")
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    [guide] = re.findall(r"```python\n(.*?)```", (exported / "README.md").read_text("utf-8"), re.DOTALL)
    script = "import sonant; print(sonant.Recognizer.load(directory).transcribe(audio).text)"
    script += "; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", guide + script, exported, tmp_path / "a.wav"]
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    by_guide, by_sonant = subprocess.check_output(command, encoding="utf-8", env=env).splitlines()
    expected = Recognizer.load(exported.with_name("model")).transcribe(tmp_path / "a.wav").text
    assert by_guide == by_sonant == expected != ""


def test_parity_failure_leaves_no_output(exported, tmp_path, monkeypatch):
    def trace_then_modify(network, directory, trace=exporter.trace_network):
        graph = trace(network, directory)
        network.token_head.bias.data[0] += 1
        return graph

    monkeypatch.setattr(exporter, "trace_network", trace_then_modify)
    with pytest.raises(SonantError, match="float32 graph differs from PyTorch"):
        export_model(exported.with_name("model"), tmp_path / "onnx")
    assert list(tmp_path.iterdir()) == []


def test_export_to_working_directory_includes_beam_search_files(prepared, tmp_path, monkeypatch):
    model = save_random_model(prepared, tmp_path / "model", layers=1)
    strategy = Recognizer.load(model).ctc.strategy
    priors = (-1.0,) * len(strategy.tokens)
    lm = LanguageModel(estimate_kneser_ney([["yes"]], 2))
    replace(strategy, lm=lm).with_settings(priors=priors).save(model)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert export_model(model, Path()).method == Recognizer.load(Path()).engine.settings.method == "greedy"
    beam = Recognizer.load(Path(), method="beam").ctc.strategy
    assert (beam.lm.word_lm.words[-1], beam.settings.priors) == ("yes", priors)
    assert not list(Path().glob(".*"))


def test_existing_output_is_not_overwritten(exported, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(SonantError, match="nothing is overwritten"):
            export_model(exported.with_name("model"), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("location", ["../private", "absolute", "link"])
def test_external_weights_outside_the_export_directory_are_rejected(exported, tmp_path, location):
    directory, private = shutil.copytree(exported, tmp_path / "onnx"), tmp_path / "private"
    graph = onnx.load(directory / "model.onnx")
    weight = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    private.write_bytes(weight.raw_data)
    (directory / "link").symlink_to(private)
    onnx.external_data_helper.set_external_data(weight, str(private) if location == "absolute" else location)
    weight.ClearField("raw_data")
    (directory / "model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(SonantError, match=r"cannot load.*(?i:external)"):
        Recognizer.load(directory)


def test_custom_operator_is_rejected(exported, tmp_path):
    directory = shutil.copytree(exported, tmp_path / "onnx")
    graph = onnx.load(directory / "model.onnx")
    graph.graph.node[-1].domain, graph.graph.node[-1].op_type = "ai.onnx.contrib", "PyOp"
    graph.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(graph, directory / "model.onnx")
    with pytest.raises(SonantError, match=r"cannot load.*PyOp"):
        Recognizer.load(directory)
