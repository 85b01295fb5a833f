import copy
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from typer.testing import CliRunner

import tiny
from sonant import Recognizer
from sonant.audio.decoding import iter_waveform_blocks
from sonant.errors import SonantError
from sonant.inference.quantization import convert_precision
from sonant.inference.torch_backend import compute_emissions
from sonant.models.int8 import Int8Linear, quantize_weight
from sonant.models.serialization import build_model, save_model
from sonant.utils.device import has_fast_int8
from sonant_pipelines.cli import app
from sonant_pipelines.project import layout
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

SPEECH = sorted((DEMO_DIRECTORY / "dev").glob("lee-*"))[:3]
needs_int8 = pytest.mark.skipif(not has_fast_int8(torch.device("cpu")), reason="needs an x86 CPU")


@pytest.fixture(scope="module")
def model_directory(prepared, tmp_path_factory):
    save_model(tiny.make_model(prepared), directory := tmp_path_factory.mktemp("model"))
    return directory


@pytest.fixture(scope="module")
def recognizer(model_directory):
    return Recognizer.load(model_directory)


@pytest.fixture
def audio_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls/may").mkdir(parents=True)
    for name, source in zip(["a.opus", "a.ogg", "may/a.opus"], SPEECH, strict=True):
        shutil.copy(source, tmp_path / "calls" / name)
    (tmp_path / "calls/notes.txt").write_text("not audio")
    return tmp_path / "calls"


def invoke_transcribe(model_directory, *arguments, **options):
    return CliRunner().invoke(app, ["transcribe", "--model", str(model_directory), *arguments], **options)


def test_paths_bytes_and_arrays_give_equal_transcripts(recognizer, tmp_path):
    soundfile.write(
        path := tmp_path / "a.wav", soxr.resample(next(iter_waveform_blocks(SPEECH[0])), 16000, 22050), 22050
    )
    floats, integers = (soundfile.read(path, dtype=dtype)[0] for dtype in ("float64", "int16"))
    inputs = [
        str(path),
        path.read_bytes(),
        floats,
        integers,
        np.stack([floats, floats], 1),
        torch.tensor(floats[None]),
    ]
    assert (
        {recognizer.transcribe(audio, 22050).text for audio in inputs}
        == {recognizer.transcribe(path).text}
        != {""}
    )


def test_directory_and_feature_inputs_match_single_files(recognizer, audio_directory):
    expected = [recognizer.transcribe(SPEECH[i]).text for i in (1, 0, 2)]
    assert [transcript.text for transcript in recognizer.transcribe(audio_directory)] == expected
    features = [recognizer.extract_features(SPEECH[i]) for i in (1, 0, 2)]
    assert [transcript.text for transcript in recognizer.transcribe_features(features)] == expected


def test_mid_stream_failure_does_not_affect_other_recordings(recognizer):
    corrupt = np.random.default_rng(0).normal(size=1_500_000)
    corrupt[-1] = np.nan
    [(_, first), (_, error), (_, last)] = recognizer.transcribe_each([SPEECH[0], corrupt, SPEECH[0]])
    assert first.text == last.text == recognizer.transcribe(SPEECH[0]).text
    assert "NaN" in str(error)
    with pytest.raises(SonantError, match="NaN"):
        recognizer.transcribe([SPEECH[0], corrupt])


@pytest.mark.parametrize(
    "name", ["artifacts/modle", "calls/model", "model", "./a/b", "a/b/c", "a/model.onnx"]
)
def test_mistyped_path_is_not_sent_to_the_hub(audio_directory, name):
    with pytest.raises(SonantError, match=f"no model directory {re.escape(name)}"):
        Recognizer.load(name)


def test_moved_model_loads_offline_without_pipeline_dependencies(model_directory, recognizer, tmp_path):
    code = "import sonant, sys; print(sonant.Recognizer.load('moved').transcribe(sys.argv[1]).text)"
    code += "; print(*sys.modules)"
    shutil.copytree(model_directory, tmp_path / "moved")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", code, SPEECH[0]], cwd=tmp_path, env=offline, text=True
    )
    text, modules = output.splitlines()
    assert text == recognizer.transcribe(SPEECH[0]).text
    assert not {"prefect", "dvc", "ray", "mlflow", "transformers", "pandas"} & set(modules.split())


def test_invalid_inputs_get_error_records_in_order(model_directory, recognizer, audio_directory):
    (audio_directory / "empty").mkdir()
    names = ["calls/notes.txt", "calls/empty", "gone.wav", "-", "calls/may"]
    result = invoke_transcribe(model_directory, "--format", "jsonl", *names, input=SPEECH[0].read_bytes())
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert [line["audio"] for line in lines] == [*names[:4], "calls/may/a.opus"]
    assert all(
        name in line["error"] and name in result.stderr for name, line in zip(names[:3], lines, strict=False)
    )
    assert [line["text"] for line in lines[3:]] == [recognizer.transcribe(SPEECH[i]).text for i in (0, 2)]


def test_subtitles_go_to_stdout_for_one_input_and_to_files_for_several(model_directory, audio_directory):
    printed = invoke_transcribe(model_directory, "--format", "vtt", "calls/may/a.opus").stdout
    assert invoke_transcribe(model_directory, "--format", "vtt", "calls").exit_code == 0
    assert {str(path) for path in Path().rglob("*.vtt")} == {"a.ogg.vtt", "a.opus.vtt", "may/a.vtt"}
    assert Path("may/a.vtt").read_text() == printed
    assert printed.startswith("WEBVTT\n\n00:00:0")


def test_ids_flag_writes_kaldi_text_format(model_directory, recognizer, audio_directory):
    shutil.copy(SPEECH[0], "call 1.opus")
    lines = invoke_transcribe(model_directory, "--ids", "call 1.opus", "gone.wav").stdout.splitlines()
    assert lines == [f"call_1 {recognizer.transcribe(SPEECH[0]).text}", "gone"]


def test_ids_are_unique(model_directory, audio_directory):
    shutil.copy(SPEECH[0], "calls/b.mkv")
    lines = invoke_transcribe(model_directory, "--ids", "calls").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["a.ogg", "a.opus", "b", "may/a"]
    assert "the id b" in str(
        invoke_transcribe(model_directory, "--ids", "calls/b.mkv", "calls/b.mkv").exception
    )


def test_unreadable_directory_is_reported_without_aborting(model_directory, audio_directory, monkeypatch):
    def scandir(path, original=os.scandir):  # file permissions do not apply to root
        if str(path).endswith("may"):
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    result = invoke_transcribe(model_directory, "calls", "-", input=b"junk")
    assert [bool(line) for line in result.stdout.splitlines()] == [True, True, False, False]
    assert "cannot read calls/may: Permission denied" in result.stderr
    assert "error: -: undecodable" in result.stderr


def test_existing_output_files_are_not_overwritten(model_directory, audio_directory):
    (audio_directory / "may/a.txt").write_text("mine")
    assert "is never overwritten" in str(
        invoke_transcribe(model_directory, "--out", "calls", "calls").exception
    )
    assert {path.read_text() for path in audio_directory.rglob("*.txt")} == {"mine", "not audio"}


@pytest.fixture
def stereo_call(tmp_path, monkeypatch):
    """Writes `call.wav`, with a different utterance on each channel, and returns its samples."""
    monkeypatch.chdir(tmp_path)
    channels = [next(iter_waveform_blocks(path)) for path in SPEECH[:2]]
    samples = np.stack([channel[: min(map(len, channels))] for channel in channels], axis=1)
    soundfile.write("call.wav", samples, 16_000, "FLOAT")
    return samples


def test_channel_selects_one_channel_or_each(recognizer, stereo_call):
    left, right = (recognizer.transcribe(channel).text for channel in stereo_call.T)
    assert left != right
    for audio in "call.wav", stereo_call, stereo_call.T:
        assert recognizer.transcribe(audio, channel=1).text == right
        transcripts = recognizer.transcribe(audio, channel="each")
        assert [(result.channel, result.text) for result in transcripts] == [(0, left), (1, right)]
    with pytest.raises(SonantError, match=r"channel 2 was requested.* numbered from 0"):
        recognizer.transcribe("call.wav", channel=2)
    with pytest.raises(SonantError, match="channel must be"):
        recognizer.transcribe("call.wav", channel=-1)


def test_channel_option_labels_each_result(model_directory, recognizer, stereo_call):
    left, right = (recognizer.transcribe(channel).text for channel in stereo_call.T)
    assert invoke_transcribe(model_directory, "--channel", "1", "call.wav").stdout == f"{right}\n"
    result = invoke_transcribe(model_directory, "--channel", "each", "--ids", "gone.wav", "call.wav")
    assert result.stdout.splitlines() == ["gone.ch0", f"call.ch0 {left}", f"call.ch1 {right}"]
    result = invoke_transcribe(
        model_directory, "--channel", "each", "--format", "jsonl", "-", input=Path("call.wav").read_bytes()
    )
    assert [json.loads(line)["channel"] for line in result.stdout.splitlines()] == [0, 1]
    invoke_transcribe(model_directory, "--channel", "each", "--format", "srt", "call.wav")
    assert sorted(path.name for path in Path().glob("*.srt")) == ["call.ch0.srt", "call.ch1.srt"]
    assert "got 'left'" in str(invoke_transcribe(model_directory, "--channel", "left", "call.wav").exception)


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_backend_returns_only_what_the_search_needs(model_directory, method):
    recognizer, outputs = Recognizer.load(model_directory, method=method), []
    engine, run_batch = recognizer.ctc, recognizer.ctc.backend.run_batch
    features = np.tile(recognizer.extract_features(SPEECH[0]), (12, 1))  # several chunks
    expected = engine.decode_chunks(next(engine.compute_chunk_emissions([features])))

    def record_outputs(batch, request):
        outputs.extend(emissions := run_batch(batch, request))
        return emissions

    engine.backend.run_batch = record_outputs
    assert recognizer.transcribe_features([features]) == [expected] and expected.words
    assert len(outputs) > 1
    for tokens, phones, hidden in outputs:
        assert (tokens.ndim, phones.size, hidden.size) == (1 if method == "greedy" else 2, 0, 0)


def test_gpu_batch_size_follows_free_memory(model_directory, monkeypatch):
    backend, sizes = Recognizer.load(model_directory).ctc.backend, []
    backend.device = torch.device("cuda")
    for free_gb in 0.5, 8, 80:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, gb=free_gb: (gb * 1e9, 80e9))
        sizes.append(backend.select_batch_frames(cpu_batch_frames=1))
    assert sizes == [2000, 10_000, 48_000]


def test_batch_that_runs_out_of_memory_is_halved(model_directory):
    recognizer = Recognizer.load(model_directory)
    utterances = [recognizer.extract_features(file) for file in SPEECH]
    expected = [transcript.text for transcript in recognizer.transcribe_features(utterances)]

    def limit_batch_size(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    recognizer.model.network.register_forward_pre_hook(limit_batch_size)
    assert [transcript.text for transcript in recognizer.transcribe_features(utterances)] == expected
    assert recognizer.ctc.backend.max_batch_frames <= max(map(len, utterances))


def test_list_is_decoded_in_threads_and_a_generator_may_reuse_its_file(recognizer, tmp_path, monkeypatch):
    def copy_each_file():
        for file in SPEECH:
            yield shutil.copyfile(file, tmp_path / "current")

    def record_thread(*arguments):
        threads.append(threading.current_thread())
        return iter_waveform_blocks(*arguments)

    threads = []
    monkeypatch.setattr("sonant.features.extraction.iter_waveform_blocks", record_thread)
    assert recognizer.transcribe(SPEECH) == recognizer.transcribe(copy_each_file())
    assert [thread is threading.current_thread() for thread in threads] == [False] * 3 + [True] * 3


def test_phrases_require_beam_search(model_directory, audio_directory):
    (audio_directory / "names.txt").write_text("\ufeffSet\r\n\r\n", "utf-8")
    assert Recognizer.load(model_directory, phrases=["Set"]).engine.settings.method == "beam"
    result = invoke_transcribe(model_directory, "--phrases", "calls/names.txt", "--method", "greedy", "calls")
    assert "phrases require" in str(result.exception)


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("int8", marks=needs_int8)])
def test_lower_precisions_stay_close_to_float32(prepared, recognizer, precision):
    reference = build_model(tiny.make_encoder(width=128), prepared / layout.LABELS).network.eval()
    convert_precision(converted := copy.deepcopy(reference), precision)
    [(_, expected)], [(_, actual)] = (
        compute_emissions(network, [recognizer.extract_features(SPEECH[0])])
        for network in (reference, converted)
    )
    assert 1e-4 < np.abs(expected.tokens - actual.tokens).max() < 0.1


def test_int8_weights_use_most_of_the_range_without_int16_overflow():
    weight = torch.from_numpy(np.random.default_rng(0).laplace(size=(64, 768))).float()
    quantized, scales = quantize_weight(weight)

    assert 255 * quantized.unflatten(1, (-1, 2)).sum(2).abs().max() < 2**15
    assert 110 < quantized.abs().amax(1).float().mean() <= quantized.abs().max() <= 127
    assert ((quantized * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()


@needs_int8
def test_int8_does_not_saturate_on_large_weights_and_inputs():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(256, 128), torch.rand(1, 3, 256) ** 0.1
    torch.nn.init.uniform_(linear.weight, 0.9, 1)
    torch.testing.assert_close(Int8Linear(linear)(x), linear(x), rtol=0.002, atol=0)


@needs_int8
def test_int8_activation_scale_is_per_frame():
    torch.manual_seed(0)
    linear = torch.nn.Linear(256, 128, bias=False)
    x = torch.randn(1, 3, 256) * torch.tensor([[1e-3], [1e3], [0]])
    expected = linear(x)
    assert ((Int8Linear(linear)(x) - expected).norm(dim=2) <= 0.02 * expected.norm(dim=2)).all()
