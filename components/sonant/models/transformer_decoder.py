"""An autoregressive Transformer decoder that attends to the encoder output."""

import math

import torch
from torch import Tensor, nn

from sonant.models.conv_attention.alibi import AlibiBias
from sonant.models.conv_attention.blocks import (
    SelfAttention,
    build_feed_forward,
    compute_attention,
)
from sonant.models.settings import DecoderSettings
from sonant.utils.padding import make_attention_bias

HEAD_WIDTH = 32


class CrossAttention(nn.Module):
    def __init__(self, width: int, memory_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(memory_width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        """A `memory` of batch size 1 is broadcast over `x`, for beam search."""
        keys, values = self.key_value(memory).expand(len(x), -1, -1).chunk(2, 2)
        return self.out(compute_attention(self.query(self.norm(x)), keys, values, bias, self.heads))


class DecoderLayer(nn.Module):
    def __init__(self, width: int, memory_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads)
        self.cross_attention = CrossAttention(width, memory_width, heads)
        self.feed_forward = build_feed_forward(width, 4 * width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, bias: Tensor, memory: Tensor, memory_bias: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x, bias))
        x = x + self.dropout(self.cross_attention(x, memory, memory_bias))
        return x + self.dropout(self.feed_forward(x))


class TransformerDecoder(nn.Module):
    """Symbol ids are the vocabulary's, then EOS, then one tag per language."""

    def __init__(
        self, settings: DecoderSettings, memory_width: int, token_count: int, languages: tuple[str, ...]
    ) -> None:
        super().__init__()
        self.settings, self.eos_id = settings, token_count
        self.languages = languages if settings.tags != "none" else ()
        self.heads = settings.width // HEAD_WIDTH
        symbol_count = token_count + 1 + len(self.languages)
        self.embedding = nn.Embedding(symbol_count, settings.width)
        self.layers = nn.ModuleList(
            DecoderLayer(settings.width, memory_width, self.heads, settings.dropout)
            for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, symbol_count)

    def get_prompt(self, language: str) -> list[int]:
        """Return the input ids that precede the first output token."""
        if self.settings.tags == "none":
            return [self.eos_id]
        tag = self.eos_id + 1 + self.languages.index(language)
        return [self.eos_id, tag] if self.settings.tags == "prefix" else [tag]

    def forward(self, inputs: Tensor, memory: Tensor, valid: Tensor) -> Tensor:
        """Return next-symbol log probabilities, [batch, inputs, symbols]."""
        return self.head(self.forward_layers(self.embedding(inputs), memory, valid)).float().log_softmax(2)

    def forward_layers(self, x: Tensor, memory: Tensor, valid: Tensor) -> Tensor:
        """Map embedded inputs to final hidden states."""
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        causal_bias = AlibiBias(torch.ones_like(future[:1]), self.heads).to_dense().masked_fill(future, -1e4)
        memory_bias = make_attention_bias(valid)
        # ALiBi is only relative; aligning tokens to frames needs absolute positions.
        x, memory = add_sinusoidal_positions(x), add_sinusoidal_positions(memory)
        for layer in self.layers:
            x = layer(x, causal_bias, memory, memory_bias)
        return self.norm(x)


def add_sinusoidal_positions(x: Tensor) -> Tensor:
    _, length, width = x.shape
    channels = torch.arange(width, device=x.device)
    angles = torch.arange(length, device=x.device)[:, None] * 1000 ** -(channels // 2 * 2 / width)
    return x + torch.sin(angles + channels % 2 * math.pi / 2)
