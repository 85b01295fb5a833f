"""Transformer layers, with convolutional positional embeddings and WavLM's gated relative position bias."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.models.conv_attention.blocks import build_feed_forward
from sonant.models.encoder import LayerStack
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.linear import Linear
from sonant.utils.padding import make_attention_bias


class LayerContext(NamedTuple):
    padding: Tensor
    """Additive attention mask: [batch, 1, 1, frames]."""
    relative: Tensor | None
    """WavLM's bias for each pair of frames: [batch or 1, heads, frames, frames]."""


class PositionalConvolutions(nn.ModuleList):
    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        width, groups = config.hidden_size, config.num_conv_pos_embedding_groups
        count, kernel = 1, config.num_conv_pos_embeddings
        if config.is_data2vec:
            count, kernel = config.num_conv_pos_embeddings, config.conv_pos_kernel_size
        # Conv2d, because Conv1d has no channels-last format.
        super().__init__(nn.Conv2d(width, width, (1, kernel), groups=groups) for _ in range(count))
        self.padding, self.has_layer_norm = (0, 0, kernel // 2, (kernel - 1) // 2), config.is_data2vec

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        for convolution in cast(list[nn.Conv2d], self):
            x = F.pad(x * valid[..., None], self.padding).to(convolution.weight.dtype)
            x = convolution(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)
            x = F.gelu(F.layer_norm(x, [convolution.out_channels]) if self.has_layer_norm else x)
        return x


class RelativeBias(nn.Module):
    """One bias per short distance; longer distances use logarithmically spaced buckets."""

    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.buckets_per_direction, self.max_distance = config.num_buckets // 2, config.max_bucket_distance
        self.weight = nn.Parameter(torch.empty(config.num_buckets, config.num_attention_heads))

    def forward(self, positions: Tensor) -> Tensor:
        offsets = positions[:, None] - positions[:, :, None]
        count = self.buckets_per_direction
        distances, exact = offsets.abs(), count // 2
        log_ratio = (distances.clamp(min=exact).float() / exact).log() / math.log(self.max_distance / exact)
        log_buckets = (exact + log_ratio * (count - exact)).long().clamp(max=count - 1)
        buckets = torch.where(distances < exact, distances, log_buckets) + (offsets > 0) * count
        return F.embedding(buckets, self.weight).permute(0, 3, 1, 2)


class BiasGate(nn.Module):
    """Scales the relative position bias per head and query frame."""

    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.linear = nn.Linear(config.hidden_size // self.heads, 8)
        self.scale = nn.Parameter(torch.empty(1, self.heads, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.linear(x.unflatten(2, (self.heads, -1)).transpose(1, 2))
        outer, inner = gates.unflatten(3, (2, 4)).sum(4).sigmoid().chunk(2, 3)
        return outer * (inner * self.scale - 1) + 2


def _compute_attention_bfloat16(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Faster on a CPU than the fused kernel, which bfloat16 does not speed up there."""
    # Softmax is invariant to an offset common to all keys; a large one would cost bfloat16 precision.
    k = (k - k[:, :, :1]).mul_(q.shape[3] ** -0.5)
    q, k, v, bias = (x.to(torch.bfloat16, memory_format=torch.contiguous_format) for x in (q, k, v, bias))
    return (q @ k.transpose(2, 3)).add_(bias).softmax(3) @ v


class TransformerLayer(nn.Module):
    attention_dtype: torch.dtype | None = None

    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.qkv = Linear(width, 3 * width)
        self.gate = BiasGate(config) if config.model_type == "wavlm" else None
        self.out = Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.expand = Linear(width, config.intermediate_size)
        self.contract = Linear(config.intermediate_size, width)
        self.feed_forward_norm = nn.LayerNorm(width, config.layer_norm_eps)
        adapter_width = config.norm_first and config.adapter_attn_dim
        self.adapter = build_feed_forward(width, adapter_width) if adapter_width else None

    def forward(self, x: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        if self.config.norm_first:
            x = self._add_residual(x, self._compute_attention(self.attention_norm(x), context))
            ffn_output = self.contract(F.gelu(self.expand(self.feed_forward_norm(x))))
            x = self._add_residual(x, ffn_output)
            return x + self.adapter(x) if self.adapter else x, ffn_output
        x = self.attention_norm(self._add_residual(x, self._compute_attention(x, context)))
        ffn_output = self.contract(F.gelu(self.expand(x)))
        return self.feed_forward_norm(self._add_residual(x, ffn_output)), ffn_output

    def _compute_attention(self, x: Tensor, context: LayerContext) -> Tensor:
        bias = context.padding + self.gate(x) * context.relative if self.gate else context.padding
        qkv = self.qkv(x)
        q, k, v = qkv.unflatten(2, (3, self.config.num_attention_heads, -1)).permute(2, 0, 3, 1, 4)
        # On a CPU, the backward pass of attention is much slower in bfloat16 than in float32.
        dtype = torch.float32 if qkv.is_cpu and qkv.requires_grad else self.attention_dtype or qkv.dtype
        with torch.autocast(x.device.type, enabled=False):
            if x.is_cpu and dtype == torch.bfloat16:
                attended = _compute_attention_bfloat16(q, k, v, bias)
            else:
                attended = F.scaled_dot_product_attention(
                    q.to(dtype), k.to(dtype), v.to(dtype), bias.to(dtype)
                )
        return self.out(attended.transpose(1, 2).flatten(2).to(qkv.dtype))

    def _add_residual(self, x: Tensor, update: Tensor) -> Tensor:
        if self.training:  # one dropout mask per utterance, as in `ConvAttentionLayer`
            update = update * F.dropout(torch.ones_like(update[:, :1]), self.config.dropout)
        return x + update


class TransformerStack(LayerStack):
    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.positions = PositionalConvolutions(config)
        self.relative = RelativeBias(config) if config.model_type == "wavlm" else None
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def set_attention_and_conv_dtype(self, dtype: torch.dtype) -> None:
        """Set the inference dtype of the matmuls outside `nn.Linear` layers."""
        self.positions.to(dtype)
        for layer in cast(list[TransformerLayer], self.layers):
            layer.attention_dtype = dtype

    def add_positions(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x + self.positions(x, valid)
        return x if self.norm_first else self.norm(x)

    def make_context(self, valid: Tensor, positions: Tensor | None) -> LayerContext:
        padding = make_attention_bias(valid)
        if not self.relative:
            return LayerContext(padding, None)
        contiguous = torch.arange(valid.shape[1], device=valid.device)[None]
        return LayerContext(padding, self.relative(contiguous if positions is None else positions))

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm_first else x
