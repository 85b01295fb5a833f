"""Whisper's decoder: the layers of transformers, run with an immutable key-value cache."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperAttention, WhisperDecoderLayer

from sonant.models.whisper.config import WhisperConfig

KeysAndValues = tuple[Tensor, Tensor]
"""Each is [batch, heads, length, head width]."""


class DecoderCache(NamedTuple):
    """Each utterance of `memory` can be continued by the same number of consecutive rows of tokens."""

    memory: list[KeysAndValues]
    """Each layer's projection of the encoder output."""
    memory_bias: Tensor
    history: list[KeysAndValues]
    """Each layer's projection of the tokens so far."""

    @property
    def length(self) -> int:
        return self.history[0][0].shape[2]

    def select_utterances(self, indices: list[int]) -> Self:
        """`select_history` must follow, to keep only those utterances' rows."""
        memory = _select_rows(self.memory, indices)
        return self._replace(memory=memory, memory_bias=self.memory_bias[indices])

    def select_history(self, rows: list[int]) -> Self:
        return self._replace(history=_select_rows(self.history, rows))

    def select_continuation(self, row: int, length: int) -> Self:
        """Keep the first `length` tokens of one of the rows that continued a single utterance."""
        rows = slice(row, row + 1)
        return self._replace(history=[(k[rows, :, :length], v[rows, :, :length]) for k, v in self.history])


class DecoderOutput(NamedTuple):
    hidden: Tensor
    cache: DecoderCache
    alignment_queries: Tensor
    """The cross-attention queries of the alignment heads, [batch, heads, tokens, head width]."""


class DecoderLayer(WhisperDecoderLayer):
    def forward(
        self, x: Tensor, past: KeysAndValues, causal_mask: Tensor, memory: KeysAndValues, memory_bias: Tensor
    ) -> tuple[Tensor, KeysAndValues, Tensor]:
        """Returns the output, `past` extended by the tokens of `x`, and the cross-attention queries."""
        normed = self.self_attn_layer_norm(x)
        keys, values = (
            torch.cat([old.expand(len(x), -1, -1, -1), new], 2)
            for old, new in zip(past, _project_keys_and_values(self.self_attn, normed), strict=True)
        )
        x = x + _attend(self.self_attn, normed, (keys, values), causal_mask)[0]
        context, queries = _attend(self.encoder_attn, self.encoder_attn_layer_norm(x), memory, memory_bias)
        x = x + context
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))), (keys, values), queries


class WhisperDecoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        layer_config, self.alignment_heads = config.to_transformers(), config.get_alignment_heads()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.embed_positions = nn.Embedding(config.max_target_positions, config.d_model)
        self.layers = nn.ModuleList(
            DecoderLayer(layer_config, index) for index in range(config.decoder_layers)
        )
        self.layer_norm = nn.LayerNorm(config.d_model)
        self.projection: nn.Module | None = None

    def untie_projection(self) -> None:
        """Give the output projection its own module, so that it can be converted to a lower precision."""
        token_count, width = self.embed_tokens.weight.shape
        self.projection = nn.Linear(width, token_count, bias=False, device="meta")
        self.projection.weight = nn.Parameter(self.embed_tokens.weight.data, requires_grad=False)

    def create_cache(self, memory: Tensor, memory_bias: Tensor) -> DecoderCache:
        projected = [_project_keys_and_values(layer.encoder_attn, memory) for layer in self.layers]
        return DecoderCache(projected, memory_bias, [(k[:, :, :0], v[:, :, :0]) for k, v in projected])

    def forward(self, tokens: Tensor, cache: DecoderCache) -> DecoderOutput:
        """`tokens` is [batch, count], and follows the tokens in `cache`. It may be padded on the right."""
        first, count = cache.length, tokens.shape[1]
        x = self.embed_tokens(tokens) + self.embed_positions.weight[first : first + count]
        causal_mask = torch.ones(count, first + count, dtype=torch.bool, device=x.device).tril(first)
        history, queries = [], []
        for layer, past, memory in zip(self.layers, cache.history, cache.memory, strict=True):
            x, keys_and_values, query = layer(x, past, causal_mask, memory, cache.memory_bias)
            history.append(keys_and_values)
            queries.append(query)
        selected = self.select_alignment_heads(queries)
        return DecoderOutput(self.layer_norm(x), cache._replace(history=history), selected)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.projection(hidden) if self.projection else F.linear(hidden, self.embed_tokens.weight)
        return logits.float()

    def select_alignment_heads(self, layers: list[Tensor]) -> Tensor:
        """Gather [batch, alignment heads, ...] from each layer's [batch, heads, ...]."""
        return torch.stack([layers[layer][:, head] for layer, head in self.alignment_heads], 1)


def _select_rows(layers: list[KeysAndValues], rows: list[int]) -> list[KeysAndValues]:
    indices = torch.tensor(rows, device=layers[0][0].device)
    return [(keys.index_select(0, indices), values.index_select(0, indices)) for keys, values in layers]


def _split_heads(attention: WhisperAttention, x: Tensor) -> Tensor:
    return x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)


def _project_keys_and_values(attention: WhisperAttention, x: Tensor) -> KeysAndValues:
    keys, values = (_split_heads(attention, project(x)) for project in (attention.k_proj, attention.v_proj))
    return keys.contiguous(), values.contiguous()


def _attend(
    attention: WhisperAttention, x: Tensor, source: KeysAndValues, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the attention's output and its queries. Consecutive rows of `x` may share a row of `source`."""
    queries = attention.q_proj(x)
    grouped = _split_heads(attention, queries.reshape(len(source[0]), -1, x.shape[2]))
    context = F.scaled_dot_product_attention(grouped, *source, mask)
    return attention.out_proj(context.transpose(1, 2).reshape(x.shape)), _split_heads(attention, queries)
