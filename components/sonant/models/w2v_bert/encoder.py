"""The w2v-BERT 2.0 encoder, from transformers' modules.

The layer stack runs at the output frame rate throughout. Below an adapter layer, which halves the frame
rate, hidden states hold consecutive frames side by side.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as modeling

from sonant.features.log_mel import compute_log_mel
from sonant.features.settings import FeatureSettings
from sonant.models.encoder import ContiguousLayerStack, Encoder, FeatureTransform
from sonant.models.w2v_bert.config import W2vBertConfig
from sonant.utils.modules import copy_module
from sonant.utils.padding import compute_masked_moments, make_attention_bias, make_non_pad_mask, upsample_mask

# The last two 25 ms windows of an utterance extend past its end.
INCOMPLETE_FRAMES = 2

VARIANCE_OFFSET = 1e-7


class ConformerLayer(modeling.Wav2Vec2BertEncoderLayer):
    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        shape, width = x.shape, self.final_layer_norm.normalized_shape[0]
        x, valid = x.reshape(shape[0], -1, width), upsample_mask(valid, shape[2] // width)
        x = x + 0.5 * self.ffn1(self.ffn1_layer_norm(x))
        x = x + self.self_attn(self.self_attn_layer_norm(x), make_attention_bias(valid))[0]
        x = x + self.conv_module(x, valid)
        ffn_output = self.ffn2(self.ffn2_layer_norm(x))
        return self.final_layer_norm(x + 0.5 * ffn_output).reshape(shape), ffn_output.reshape(shape)


class AdapterLayer(modeling.Wav2Vec2BertAdapterLayer):
    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        (batch_size, frame_count, stacked_width), width = x.shape, self.residual_conv.in_channels
        x, valid = x.reshape(batch_size, -1, width), upsample_mask(valid, stacked_width // width // 2)

        def subsample(norm: nn.Module, convolution: nn.Module) -> Tensor:
            return self.activation(convolution(norm(x).transpose(1, 2))).transpose(1, 2)

        queries = subsample(self.self_attn_layer_norm, self.self_attn_conv)
        y = subsample(self.residual_layer_norm, self.residual_conv)
        y = y + self.self_attn(queries, make_attention_bias(valid))[0]
        ffn_output = self.ffn(self.ffn_layer_norm(y))
        shape = batch_size, frame_count, -1
        return (y + ffn_output).reshape(shape), ffn_output.reshape(shape)


class W2vBertStack(ContiguousLayerStack):
    def __init__(self, config: Any, adapter_layer_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.num_hidden_layers))
        self.layers.extend(AdapterLayer(config) for _ in range(adapter_layer_count))

    def make_context(self, valid: Tensor, positions: Tensor | None) -> Tensor:
        return valid


class W2vBertEncoder(Encoder):
    """Built on the meta device; load weights with `assign_weights`."""

    spec = FeatureSettings(kind="waveform").spec

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config, self.width, self.stride = config, config.hidden_size, 2 << config.adapter_layer_count
        module_config = modeling.Wav2Vec2BertConfig(
            **config.model_dump(), conformer_conv_dropout=config.hidden_dropout, attn_implementation="eager"
        )
        with torch.device("meta"):
            self.feature_projection = modeling.Wav2Vec2BertFeatureProjection(module_config)
            self.blocks = W2vBertStack(module_config, config.adapter_layer_count)

    def get_input_width(self, layer_index: int) -> int:
        adapters_below = max(0, layer_index - self.config.num_hidden_layers)
        return self.config.hidden_size << (self.config.adapter_layer_count - adapters_below)

    def get_backbone(self) -> Encoder:
        backbone = copy_module(self, share_parameters=True)
        del backbone.blocks.layers[self.config.num_hidden_layers :]
        backbone.width = self.get_input_width(0)
        return backbone

    def get_config(self) -> dict[str, Any]:
        return {"w2v_bert": self.config.model_dump()}

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        x = compute_log_mel(features, lengths, self.spec, self.config.num_mel_bins)
        mean, variance = compute_masked_moments(x, make_non_pad_mask(lengths - INCOMPLETE_FRAMES, x.shape[1]))
        x = (x - mean) * (variance + VARIANCE_OFFSET).rsqrt()
        batch_size, frame_count = x.shape[0], x.shape[1] // self.stride
        x = (mask(x, lengths) if mask else x)[:, : frame_count * self.stride]
        x, _ = self.feature_projection(x.reshape(batch_size, -1, self.config.feature_projection_input_dim))
        x = x.reshape(batch_size, frame_count, self.get_input_width(0))
        return x, make_non_pad_mask(self.get_output_lengths(lengths), frame_count)

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths - INCOMPLETE_FRAMES).clamp(min=0) // self.stride
