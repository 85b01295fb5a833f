"""Properties that the Parakeet, w2v-BERT and Whisper CTC encoders share."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import checkpoints
from checkpoints import make_audio
from sonant import Recognizer
from sonant.errors import SonantError
from sonant.inference.torch_backend import compute_emissions
from sonant.models.pretrained.loading import load_pretrained
from sonant.models.serialization import build_model, load_encoder, load_model, save_encoder, save_model
from sonant.models.settings import EncoderSettings, StartRecord
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary

NEW_HEAD = EncoderSettings(head="ctc", dropout=0, ctc_head={"width": 16, "layers": 2})
WRITERS = {
    "parakeet": checkpoints.write_parakeet,
    "w2v-bert": checkpoints.write_w2v_bert,
    "w2v-bert-adapter": partial(checkpoints.write_w2v_bert, add_adapter=True, num_adapter_layers=2),
    "whisper": partial(checkpoints.write_whisper_encoder, max_source_positions=100),
}


@pytest.fixture(scope="module", params=WRITERS)
def checkpoint(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub") / "tiny"
    WRITERS[request.param](directory)
    (directory / "README.md").write_text("---\ntags:\n- audio\nlicense: cc-by-4.0\n---\nlicense: mit\n")
    return directory


@pytest.fixture
def encoder(checkpoint):
    encoder, heads = load_pretrained(checkpoint, NEW_HEAD)
    assert heads is None
    return encoder


@pytest.mark.parametrize("is_training", [False, True])
def test_valid_frames_are_invariant_to_padding_and_batch_composition(encoder, is_training):
    batch, lengths = make_audio(400, batch=4), torch.tensor([400, 237, 19, 1])
    batched, output_lengths = encoder.train(is_training)(batch, lengths), encoder.get_output_lengths(lengths)
    assert batched.isfinite().all()
    assert output_lengths[3] == 0
    assert (output_lengths - lengths / encoder.stride).abs().max() < 2
    for index, length in enumerate(lengths[:3]):
        unbatched = encoder.eval()(batch[index : index + 1, :length], length[None])
        count = output_lengths[index]
        torch.testing.assert_close(batched[index, :count], unbatched[0, :count], atol=1e-4, rtol=0)


def test_stack_can_be_split_at_any_layer(encoder):
    features, lengths, blocks = make_audio(64, batch=2), torch.tensor([64, 40]), encoder.blocks
    expected, (x, valid) = encoder(features, lengths), encoder.pre_encode(features, lengths)
    for index in range(len(blocks.layers) + 1):
        cached, _ = blocks.forward_layers(blocks.add_positions(x, valid), valid, slice(index))
        assert cached.shape == (*valid.shape, encoder.get_input_width(index))
        output, _ = blocks.forward_layers(cached, valid, slice(index, None))
        torch.testing.assert_close(blocks.apply_final_norm(output), expected)


def test_gradients_reach_every_parameter_under_masks_and_autocast(encoder):
    with torch.autocast("cpu"):
        hidden = encoder(make_audio(32, batch=2), torch.tensor([32, 20]), lambda x, _: x * (x > -1))
    hidden[..., 0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


def test_model_directory_keeps_the_output_and_the_start_record(encoder, tmp_path):
    save_encoder(encoder, tmp_path / "encoder")
    build_vocabulary(["a b c"], TokenSettings(kind="char")).save(tmp_path / "labels/tokens")
    model = build_model(load_encoder(tmp_path / "encoder"), tmp_path / "labels")
    save_model(model, tmp_path / "model")
    save_model(load_model(tmp_path / "model"), tmp_path / "model")  # over its own memory-mapped weights
    recognizer, features = Recognizer.load(tmp_path / "model"), make_audio(300)[0].half().numpy()
    assert recognizer.model.network.encoder.start == StartRecord(name="tiny", licence="cc-by-4.0")
    assert recognizer.model.phones is None
    [(_, expected)] = compute_emissions(model.network.eval(), [features])
    [(_, actual)] = compute_emissions(recognizer.model.network, [features])
    np.testing.assert_allclose(actual.tokens, expected.tokens, atol=1e-5)


def test_missing_weights_are_reported(checkpoint, tmp_path):
    config = json.loads((checkpoint / "config.json").read_text())
    config.get("encoder_config", config).update(num_hidden_layers=9, encoder_layers=9)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(checkpoint / "model.safetensors")
    with pytest.raises(SonantError, match=r"do not match its config\.json"):
        load_pretrained(tmp_path, NEW_HEAD)


def test_features_and_tokenizer_are_found_without_torch(tmp_path):
    checkpoints.write_parakeet(tmp_path)
    script = """
import sys
from sonant.features.settings import FeatureSettings
from sonant.models.pretrained.requirements import load_pretrained_tokenizer, resolve_feature_settings
kind = resolve_feature_settings(sys.argv[1], FeatureSettings()).kind
print(kind, load_pretrained_tokenizer(sys.argv[1]).encode("the"))
assert not {"torch", "transformers"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "waveform [3]\n"
