import pytest
import torch

import tiny
from sonant.features.settings import FeatureSpec
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.settings import DecoderSettings, EncoderSettings
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.utils.padding import make_non_pad_mask


@pytest.mark.parametrize(("size", "millions"), [("tiny", 1), ("small", 3), ("medium", 24), ("base", 108)])
def test_parameter_count_of_each_size_preset(size, millions):
    with torch.device("meta"):
        encoder = ConvAttentionEncoder(EncoderSettings(size=size), FeatureSpec())
    assert round(sum(parameter.numel() for parameter in encoder.parameters()) / 1e6) == millions


def test_explicit_settings_override_the_preset_and_attention_every_skips_layers():
    layers = tiny.make_encoder(size="base", layers=5, attention_every=3).blocks.layers
    assert [layer.attention is not None for layer in layers] == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("xavier_uniform", 2 / 128),
        ("xavier_normal", 2 / 128),
        ("kaiming_uniform", 2 / 32),
        ("kaiming_normal", 2 / 32),
        ("chainer", 1 / 32),
    ],
)
def test_initializer_variance(name, variance):
    layer = tiny.make_encoder(initializer=name).blocks.layers[0].attention.qkv
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.1)
    assert not layer.bias.any()


def test_layer_drop_applies_only_in_training():
    blocks = tiny.make_encoder(layers=8).blocks
    x, valid = torch.randn(1, 4, 32), torch.ones(1, 4, dtype=torch.bool)
    blocks.layer_drop = 0.25
    assert sum(len(blocks(x, valid)[1]) for _ in range(40)) / 320 == pytest.approx(0.75, abs=0.07)
    assert len(blocks.eval()(x, valid)[1]) == 8


def test_decoder_is_causal_and_ignores_memory_padding():
    torch.manual_seed(0)
    decoder = TransformerDecoder(DecoderSettings(layers=2, width=32), 16, 10, ()).eval()
    inputs, memory = torch.randint(10, (1, 6)), torch.randn(1, 9, 16)
    valid = make_non_pad_mask(torch.tensor([5]), 9)
    torch.testing.assert_close(
        decoder(inputs, memory, valid)[:, :3], decoder(inputs[:, :3], memory[:, :5], valid[:, :5])
    )
