import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
from checkpoints import make_audio
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.int8 import quantize_linear_layers
from sonant.models.pretrained.loading import load_hub_model, load_pretrained
from sonant.models.serialization import load_model, save_model
from sonant.models.settings import EncoderSettings
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.feature_encoder import FeatureEncoder
from sonant.utils.device import has_fast_int8
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def load_encoder(directory):
    return load_pretrained(directory)[0].eval()


def run_reference(model, directory, features):
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(directory)
    return model(extractor(features.flatten().numpy(), sampling_rate=16000, return_tensors="pt").input_values)


def run_encoder(encoder, features):
    lengths = torch.tensor([features.shape[1]])
    return encoder(features, lengths)[:, : encoder.get_output_lengths(lengths)]


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    model = checkpoints.write_checkpoint(tmp_path, family, head=False, normalize=family != "wavlm")
    for frames in 3, 128, 129, 300:
        expected = run_reference(model, tmp_path, make_audio(frames)).last_hidden_state
        actual = run_encoder(load_encoder(tmp_path), make_audio(frames))
        torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_valid_frames_are_invariant_to_padding(tmp_path, family):
    checkpoints.write_checkpoint(tmp_path, family)
    network, batch, lengths = load_encoder(tmp_path), make_audio(400, batch=4), torch.tensor([400, 100, 7, 1])
    batched = network(batch, lengths)
    assert network.get_output_lengths(lengths).tolist() == [199, 49, 3, 0]
    assert batched.isfinite().all()
    for index, length in enumerate(lengths):
        unbatched = run_encoder(network, batch[index : index + 1, :length])[0]
        torch.testing.assert_close(batched[index, : len(unbatched)], unbatched, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["wav2vec2", "wav2vec2-large"])
def test_training_mode_gives_the_gradient_of_torch_layers(tmp_path, family):
    checkpoints.write_checkpoint(tmp_path, family)
    encoder, gradients = load_pretrained(tmp_path, EncoderSettings(dropout=0))[0], []
    trainable = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    for is_training in False, True:
        with torch.enable_grad():
            loss = encoder.train(is_training)(make_audio(90, batch=2), torch.tensor([90, 70])).sin().sum()
            gradients.append(torch.autograd.grad(loss, trainable))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not has_fast_int8(torch.device("cpu")), reason="needs an x86 CPU with AVX2")
def test_feature_encoder_trains_with_the_int8_output_of_inference():
    torch.manual_seed(0)
    encoder = FeatureEncoder(Wav2Vec2EncoderConfig(model_type="wav2vec2", conv_dim=(128,) * 7))
    torch.nn.init.normal_(encoder.first.weight)
    inputs, names = (make_audio(90, batch=2).flatten(1), torch.tensor([14400, 9000])), [*encoder.state_dict()]
    training, exact = encoder.train()(*inputs), encoder.eval()(*inputs)
    assert [*encoder.state_dict()] == names
    assert 0 < (training - exact).norm() < 0.05 * exact.norm()
    quantize_linear_layers(encoder)
    assert torch.equal(encoder(*inputs), training)


def test_dropped_frames_preserve_relative_positions(tmp_path):
    checkpoints.write_checkpoint(tmp_path, "wavlm")
    blocks, x = load_encoder(tmp_path).blocks, torch.randn(1, 60, 32)
    kept = torch.arange(60) % 3 == 0
    hidden, _ = blocks.forward_layers(x, kept[None])
    dropped, _ = blocks.forward_layers(x[:, kept], kept[None, kept], positions=kept.nonzero().T)
    torch.testing.assert_close(dropped, hidden[:, kept], atol=1e-5, rtol=0)


def test_sharded_ctc_checkpoint_converts_to_a_self_contained_model(tmp_path):
    reference = checkpoints.write_checkpoint(tmp_path / "hub", shard="20KB")
    token_ids = [0, *range(3, 32)]
    expected = (
        run_reference(reference, tmp_path / "hub", make_audio(51)).logits[..., token_ids].log_softmax(2)
    )
    save_model(load_hub_model(tmp_path / "hub"), tmp_path / "own")
    (tmp_path / "hub").rename(tmp_path / "moved")
    model = load_model(tmp_path / "own")
    assert model.tokens.encode("a b'") == [3, 2, 4, 29]
    actual = model.network(make_audio(51), torch.tensor([51])).tokens[:, :25]
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


def test_vocabulary_with_custom_special_tokens_and_blank_last(tmp_path):
    checkpoints.write_checkpoint(tmp_path, tokens=["é", "_", "b", "[PAD]"], pad_token_id=3)
    names = {"pad_token": {"content": "[PAD]"}, "word_delimiter_token": "_"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(names))
    model = load_hub_model(tmp_path)
    assert model.tokens.pieces == ("<blank>", "é", "▁", "b", "<unk>")
    assert model.network(make_audio(50), torch.tensor([50])).tokens[..., 4].max() < -20


def test_legacy_weight_names_and_float16_weights_load(tmp_path):
    checkpoints.write_checkpoint(tmp_path)
    expected = run_encoder(load_encoder(tmp_path), make_audio(50))
    weights = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor.half()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        run_encoder(load_encoder(tmp_path), make_audio(50)), expected, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("family", ["wav2vec2", "wavlm-large", "data2vec"])
def test_bfloat16_output_is_close_to_float32(tmp_path, family):
    checkpoints.write_checkpoint(tmp_path, family)
    expected = run_encoder(load_encoder(tmp_path), make_audio(50))
    with torch.autocast("cpu"):
        mixed = run_encoder(load_encoder(tmp_path), make_audio(50))
    for result in mixed, run_encoder(load_encoder(tmp_path).bfloat16(), make_audio(50)):
        assert (result - expected).abs().mean() < 0.03


def make_config_editor(**overrides):
    def edit_config(directory):
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(config | overrides))

    return edit_config


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "neither model.safetensors nor"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"), "corrupt"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read config.json"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "vocab.json").unlink(), "no CTC head"),
        (lambda f: (f / "vocab.json").write_text('{"a": 99}'), "more tokens"),
        (lambda f: f.rename(f.with_name("moved")), "neither a directory nor"),
        (make_config_editor(model_type="bert"), "model_type is 'bert'"),
        (make_config_editor(add_adapter=True), "add_adapter"),
        (make_config_editor(conv_stride=[4] * 7), "multiple of 10 ms"),
        (make_config_editor(num_hidden_layers=4), "do not match"),
        (make_config_editor(intermediate_size=64), "do not match"),
    ],
)
def test_invalid_checkpoint_error_states_the_cause(tmp_path, corrupt, message):
    checkpoints.write_checkpoint(tmp_path / "hub")
    corrupt(tmp_path / "hub")
    with pytest.raises(SonantError, match=message):
        load_hub_model(tmp_path / "hub")


def test_cached_hub_model_loads_offline_without_transformers(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    checkpoints.write_checkpoint(repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "tokenizer_config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = """
import sys
from sonant.models.pretrained.loading import load_hub_model
print(len(load_hub_model("someone/tiny").tokens), {"transformers", "pandas"} & set(sys.modules))
load_hub_model("someone/else")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "30 set()\n"
    assert (
        "SonantError: someone/else is not a directory, and its config.json cannot be downloaded"
        in process.stderr
    )


def test_published_base_model_matches_transformers():
    name = "facebook/wav2vec2-base-960h"
    try:
        model = load_hub_model(name)
    except SonantError:
        pytest.skip(f"{name} is unavailable")
    speech = load_features(DEMO_DIRECTORY / "test" / "linda-00.opus", model.network.encoder.spec)
    features = torch.tensor(speech[None, :101]).float()
    directory = CheckpointFiles(name).get_weight_paths()[0].parent
    expected = run_reference(
        transformers.Wav2Vec2Model.from_pretrained(directory), directory, features
    ).last_hidden_state
    torch.testing.assert_close(run_encoder(model.network.encoder, features), expected, atol=1e-3, rtol=0)
