"""The FastConformer encoder, from transformers' modules. Every large matmul is an `nn.Linear`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.parakeet import modeling_parakeet as modeling

from sonant.features.settings import FeatureSettings
from sonant.features.slaney_mel import compute_parakeet_log_mel
from sonant.models.encoder import ContiguousLayerStack, Encoder, FeatureTransform
from sonant.models.parakeet.config import ParakeetConfig
from sonant.utils.padding import compute_masked_moments, make_non_pad_mask

STD_OFFSET = 1e-5


class LayerContext(NamedTuple):
    valid: Tensor
    position_embeddings: Tensor
    """[batch, 2 * frames - 1, width], equal for all utterances."""


class SharedProjection(nn.Module):
    """Projects an input that is equal for all utterances once per batch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x[:1]).expand(x.shape[0], -1, -1)


class ConvolutionModule(modeling.ParakeetEncoderConvolutionModule):
    """Channels-last, with linear layers as pointwise convolutions so that int8 and LoRA apply to them."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.pointwise_conv1 = nn.Linear(width, 2 * width, config.convolution_bias)
        self.pointwise_conv2 = nn.Linear(width, width, config.convolution_bias)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        depthwise, norm = self.depthwise_conv, self.norm
        x = (F.glu(self.pointwise_conv1(x)) * valid[..., None])[:, :, None].permute(0, 3, 1, 2)
        x = F.conv2d(
            x, depthwise.weight[..., None], depthwise.bias, 1, (self.padding, 0), 1, depthwise.groups
        )
        # Stored statistics in training too: batch statistics would depend on padding and batch composition.
        x = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        return self.pointwise_conv2(F.silu(x.permute(0, 2, 3, 1).flatten(2)))


class ParakeetLayer(modeling.ParakeetEncoderBlock):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.conv = ConvolutionModule(config)
        self.self_attn.relative_k_proj = SharedProjection(self.self_attn.relative_k_proj)

    def forward(self, x: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        key_mask = context.valid[:, None, None]
        x = x.add(self.feed_forward1(self.norm_feed_forward1(x)), alpha=0.5)
        x = x + self.self_attn(self.norm_self_att(x), context.position_embeddings, key_mask)[0]
        x = x + self.conv(self.norm_conv(x), context.valid)
        ffn_output = self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x.add(ffn_output, alpha=0.5)), ffn_output


class ParakeetStack(ContiguousLayerStack):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.encode_positions = modeling.ParakeetEncoderRelPositionalEncoding(config)
        with torch.device("meta"):
            self.layers = nn.ModuleList(ParakeetLayer(config) for _ in range(config.num_hidden_layers))

    def make_context(self, valid: Tensor, positions: Tensor | None) -> LayerContext:
        return LayerContext(valid, self.encode_positions(valid[:1].float()).expand(valid.shape[0], -1, -1))


class ParakeetEncoder(Encoder):
    """Built on the meta device; load weights with `assign_weights`."""

    spec = FeatureSettings(kind="waveform").spec

    def __init__(self, config: ParakeetConfig) -> None:
        super().__init__()
        self.config, self.width, self.stride = config, config.hidden_size, config.subsampling_factor
        module_config = modeling.ParakeetEncoderConfig(
            **config.model_dump(),
            activation_dropout=config.dropout,
            attention_dropout=config.dropout,
            attn_implementation="sdpa",
        )
        with torch.device("meta"):
            self.subsampling = modeling.ParakeetEncoderSubsamplingConv2D(module_config)
        self.blocks = ParakeetStack(module_config)

    def get_config(self) -> dict[str, Any]:
        return {"parakeet": self.config.model_dump()}

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        x = compute_parakeet_log_mel(features, lengths, self.config.num_mel_bins)
        valid = make_non_pad_mask(lengths, x.shape[1])
        mean, variance = compute_masked_moments(x, valid)
        x = (x - mean) / (variance.sqrt() + STD_OFFSET)
        x = self.subsampling((mask(x, lengths) if mask else x) * valid[..., None], valid)
        x = x * self.width**0.5 if self.config.scale_input else x
        return x, make_non_pad_mask(self.get_output_lengths(lengths), x.shape[1])

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        # One input frame has no variance to normalise by.
        return (lengths + self.stride - 1) // self.stride * (lengths > 1)
