"""Pre-norm layers of gated convolution, self-attention and feed-forward."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.models.conv_attention.alibi import AlibiBias
from sonant.models.encoder import LayerStack
from sonant.models.settings import EncoderSettings


class LayerContext(NamedTuple):
    valid: Tensor
    bias: AlibiBias
    positions: Tensor | None
    frame_count: int
    """With `positions`, the length before frames were dropped."""


class GatedConvolution(nn.Module):
    def __init__(self, width: int, kernel_frames: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv2d(width, width, (kernel_frames, 1), padding="same", groups=width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        x = F.glu(self.gate(self.norm(x))) * context.valid[..., None]
        if context.positions is None:
            return self.out(F.silu(convolve_in_time(self.depthwise, x)))
        # Dropped frames are filled with zeros, which preserves the distances between the remaining ones.
        index = context.positions[..., None].expand_as(x)
        zeros = x.new_zeros(len(x), context.frame_count, x.shape[2])
        return self.out(F.silu(convolve_in_time(self.depthwise, zeros.scatter(1, index, x)).gather(1, index)))


def convolve_in_time(convolution: nn.Module, x: Tensor) -> Tensor:
    """A channels-last Conv2d trains seven times faster on a CPU than the equivalent Conv1d."""
    return convolution(x[:, :, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor | AlibiBias) -> Tensor:
        queries, keys, values = self.qkv(self.norm(x)).chunk(3, 2)
        return self.out(compute_attention(queries, keys, values, bias, self.heads))


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | AlibiBias, heads: int
) -> Tensor:
    """`queries`, `keys` and `values` are [batch, frames, width], with the heads concatenated."""
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    if isinstance(bias, AlibiBias):
        if q.is_cuda and torch.compiler.is_compiling():
            return bias.compute_flex_attention(q, k, v).transpose(1, 2).flatten(2)
        bias = bias.to_dense()
    if q.is_cpu and q.dtype == torch.bfloat16:
        # Forward and backward take half the time of the fused kernel.
        x = ((q * q.shape[3] ** -0.5) @ k.mT + bias.to(q.dtype)).softmax(3) @ v
    else:
        x = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
    return x.transpose(1, 2).flatten(2)


def build_feed_forward(width: int, hidden_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, width)
    )


def make_layer_context(valid: Tensor, heads: int, positions: Tensor | None = None) -> LayerContext:
    return LayerContext(valid, AlibiBias(valid, heads, positions), positions, 0)


class ConvAttentionLayer(nn.Module):
    def __init__(self, settings: EncoderSettings, has_attention: bool) -> None:
        super().__init__()
        width, hidden_width = settings.width, settings.width * settings.expansion
        self.dropout = settings.dropout
        self.convolution = GatedConvolution(width, settings.kernel_frames)
        self.attention = SelfAttention(width, settings.heads) if has_attention else None
        self.feed_forward = build_feed_forward(width, hidden_width)

    def forward(self, x: Tensor, context: LayerContext) -> tuple[Tensor, Tensor]:
        x = self._add_residual(x, self.convolution(x, context))
        if self.attention:
            x = self._add_residual(x, self.attention(x, context.bias))
        ffn_output = self.feed_forward(x)
        return self._add_residual(x, ffn_output), ffn_output

    def _add_residual(self, x: Tensor, update: Tensor) -> Tensor:
        # One dropout mask per utterance, shared across frames: random number generation is slow on a CPU.
        return x.addcmul(update, F.dropout(torch.ones_like(x[:, :1]), self.dropout, self.training))


class ConvAttentionStack(LayerStack):
    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.layers = nn.ModuleList(
            ConvAttentionLayer(settings, has_attention=layers_above % settings.attention_every == 0)
            for layers_above in reversed(range(settings.layers))
        )
        self.norm = nn.LayerNorm(settings.width)

    def make_context(self, valid: Tensor, positions: Tensor | None) -> LayerContext:
        return make_layer_context(valid, self.heads, positions)

    def make_sparse_context(self, valid: Tensor, positions: Tensor, frame_count: int) -> LayerContext:
        return self.make_context(valid, positions)._replace(frame_count=frame_count)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)
