"""ALiBi: a linear distance penalty per head, as a dense bias or fused into FlexAttention."""

import torch
from torch import Tensor

from sonant.utils.device import cast_to_autocast_dtype

MASKED_SCORE = -1e4

# Weights below exp(-30) are negligible, and would become denormals, which are slow on CPUs.
MAX_PENALTY = 30


class AlibiBias:
    """`valid` is the non-padding mask. `positions` [batch, frames] is set if frames were dropped."""

    def __init__(self, valid: Tensor, heads: int, positions: Tensor | None = None) -> None:
        self.valid, self.positions = valid, positions
        self.slopes = 2 ** torch.linspace(-1, -6, heads, device=valid.device)
        self._dense: Tensor | None = None

    def to_dense(self) -> Tensor:
        """[batch, heads, frames, frames]. Built once, and only if some layer needs it."""
        if self._dense is None:
            positions, valid = self.positions, self.valid
            if positions is None:
                positions = torch.arange(valid.shape[1], device=valid.device)[None]
            distances = (positions[:, None, :, None] - positions[:, None, None]).abs()
            bias = _compute_bias(self.slopes[:, None, None] * distances, valid[:, None, None])
            self._dense = cast_to_autocast_dtype(bias)
        return self._dense

    def compute_flex_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Inputs are [batch, heads, frames, head width]. It is one fused kernel only when compiled."""
        from torch.nn.attention.flex_attention import flex_attention  # imports the compiler

        slopes, valid, positions = self.slopes, self.valid, self.positions

        def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            offset = query - key if positions is None else positions[batch, query] - positions[batch, key]
            return score + _compute_bias(slopes[head] * offset.abs(), valid[batch, key])

        # Short sequences would otherwise select the decoding kernel, and be compiled again.
        return flex_attention(queries, keys, values, add_bias, kernel_options={"BACKEND": "TRITON"})  # type: ignore[return-value]


def _compute_bias(penalty: Tensor, is_valid_key: Tensor) -> Tensor:
    return torch.where(is_valid_key & (penalty < MAX_PENALTY), -penalty, MASKED_SCORE)
