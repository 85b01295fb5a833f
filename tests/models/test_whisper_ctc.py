import torch

import checkpoints
from checkpoints import make_audio
from sonant.features.slaney_mel import compute_whisper_log_mel
from sonant.models.pretrained.loading import load_pretrained
from sonant.models.pretrained.requirements import resolve_vocabulary
from sonant.models.settings import EncoderSettings
from sonant.text.settings import TokenSettings

NEW_HEAD = EncoderSettings(head="ctc")


def test_head_input_is_the_normalised_and_pooled_output_of_the_kept_layers(tmp_path):
    reference = checkpoints.write_whisper_encoder(tmp_path, max_source_positions=50, num_mel_bins=128)
    encoder, features, lengths = load_pretrained(tmp_path, NEW_HEAD)[0], make_audio(100), torch.tensor([100])
    log_mel = compute_whisper_log_mel(features, lengths, 128).mT
    hidden = reference.model.encoder(log_mel, output_hidden_states=True).hidden_states[3][0]
    expected = ((hidden - hidden.mean(0)) / hidden.std(0)).unflatten(0, (-1, 2)).mean(1)
    assert (len(encoder.blocks.layers), encoder.head_layer_count, encoder.width) == (6, 3, 160)
    actual, _ = encoder.blocks.forward_layers(*encoder.pre_encode(features, lengths), slice(3))
    torch.testing.assert_close(actual[0], expected, atol=2e-3, rtol=0)


def test_input_beyond_the_position_table_attends_within_windows(tmp_path):
    checkpoints.write_whisper_encoder(tmp_path, max_source_positions=50)
    encoder = load_pretrained(tmp_path, NEW_HEAD)[0]
    x, valid = encoder.pre_encode(make_audio(240), torch.tensor([240]))
    whole, _ = encoder.blocks.forward_layers(x, valid, slice(2))
    for window in slice(25), slice(25, 50), slice(50, 60):
        expected, _ = encoder.blocks.forward_layers(x[:, window], valid[:, window], slice(2))
        torch.testing.assert_close(whole[:, window], expected, atol=1e-5, rtol=0)


def test_freezing_the_kept_layers_leaves_exactly_the_new_weights_trainable(tmp_path):
    checkpoints.write_whisper_encoder(tmp_path)
    encoder = load_pretrained(tmp_path, NEW_HEAD)[0]
    encoder.freeze_layers(3)
    new_modules = ("blocks.layers.3", "blocks.layers.4", "blocks.layers.5", "blocks.norm")
    assert all(x.requires_grad == name.startswith(new_modules) for name, x in encoder.named_parameters())
    assert (
        resolve_vocabulary(str(tmp_path), ["да"], TokenSettings(), encoder=NEW_HEAD).spec.kind
        == "sentencepiece"
    )
