"""Linear layers with int8 weights and dynamically quantized inputs, for x86 CPUs. They have no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A row quantized by torch ends with its scale and offset, as two float32 values.
_ROW_TRAILER_BYTES = 8

# Weights are quantized in blocks that fit in the CPU cache, which also bounds heap fragmentation.
_BLOCK_ELEMENTS = 1 << 16


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `weight`, [outputs, inputs], to int8 values with one scale per output channel.

    CPUs without VNNI sum the products of two adjacent uint8 inputs in int16. That cannot overflow if each
    adjacent pair of weights sums to at most 128 in magnitude, which costs much less than one bit.
    """
    quantized, scales = torch.empty(weight.shape, dtype=torch.int8), weight.new_empty(len(weight))
    row_count = max(1, _BLOCK_ELEMENTS // weight.shape[1])
    for block, levels, scale in zip(*(x.split(row_count) for x in (weight, quantized, scales)), strict=True):
        pair_sums = block[:, :-1:2] + block[:, 1::2]
        scale[:] = block.abs().amax(1).maximum(pair_sums.abs_().amax(1)).clamp(min=1e-12) / 127
        levels[:] = (block / scale[:, None]).round_()
    return quantized, scales


class Int8Linear(nn.Module):
    """Per-channel weight scales and per-frame activation ranges, so that frames stay independent."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        quantized, self.scales = quantize_weight(linear.weight.detach())
        self.weight_sums = quantized.sum(1, dtype=torch.int32) * self.scales
        self.bias = (
            torch.zeros_like(self.weight_sums) if linear.bias is None else linear.bias.detach().clone()
        )
        self.packed = torch.ops.onednn.qlinear_prepack(F.pad(quantized, (0, _ROW_TRAILER_BYTES)), None)

    def forward(self, x: Tensor) -> Tensor:
        activations = torch.ops.quantized.embedding_bag_byte_prepack(x.flatten(0, -2).float().contiguous())
        scale, offset = activations[:, -_ROW_TRAILER_BYTES:].contiguous().view(torch.float32).chunk(2, 1)
        y = _int8_matmul(activations, self.packed, self.scales)
        return (
            torch.addcmul(self.bias, y, scale, out=y)
            .addcmul_(offset, self.weight_sums)
            .unflatten(0, x.shape[:-1])
        )


def quantize_linear_layers(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear) and min(child.weight.shape) >= 128:
            setattr(module, name, Int8Linear(child))
        else:
            quantize_linear_layers(child)


def _int8_matmul(activations: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    # Activations must be unsigned: oneDNN's only kernel for signed ones is 500 times slower.
    zeros = torch.zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        activations, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
