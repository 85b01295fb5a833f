"""A linear layer that trains with oneDNN's float32 matmul on a CPU, which is faster than MKL's on AMD."""

from typing import Any

import torch
from torch import Tensor, nn

from sonant.utils.device import has_fast_int8


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_float32 = x.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if self.training and is_eager and is_float32 and has_fast_int8(x.device):  # that is, oneDNN on x86
            return _OneDnnLinear.apply(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])
        return super().forward(x)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _apply_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _apply_linear(gradient, weight.T) if needs_x else None,
            _apply_linear(gradient.T, x.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
