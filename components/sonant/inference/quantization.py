"""In-place conversion of a network's linear layers to bfloat16 or dynamically quantized int8."""

from itertools import chain
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from sonant.errors import SonantError
from sonant.inference.model_loading import Precision
from sonant.models.asr_model import AsrNetwork
from sonant.models.encoder import Encoder
from sonant.models.int8 import quantize_linear_layers
from sonant.models.wav2vec2.transformer import TransformerStack
from sonant.utils.device import has_fast_bfloat16, has_fast_int8

if TYPE_CHECKING:
    from sonant.models.whisper.decoder import WhisperDecoder

# At or above this encoder width, matmuls dominate inference time.
MIN_LOW_PRECISION_WIDTH = 512


def convert_precision(network: AsrNetwork, precision: Precision) -> None:
    """A decoder is converted only if there is no CTC head, so that it decodes every utterance."""
    convert_encoder_precision(network.encoder, network.device, precision)
    precision = resolve_precision(network.encoder, network.device, precision)
    if not network.token_head and precision != "float32":
        decoder = cast("WhisperDecoder", network.decoder)
        decoder.untie_projection()
        _convert_linear_layers(decoder, network.device, precision)


def resolve_precision(encoder: Encoder, device: torch.device, precision: Precision) -> Precision:
    """`auto` keeps a narrow encoder in float32, which is fast enough. int8 slightly increases WER."""
    if precision != "auto":
        return precision
    if encoder.max_width < MIN_LOW_PRECISION_WIDTH:
        return "float32"
    return "bfloat16" if has_fast_bfloat16(device) else "int8" if has_fast_int8(device) else "float32"


def convert_encoder_precision(encoder: Encoder, device: torch.device, precision: Precision) -> None:
    precision = resolve_precision(encoder, device, precision)
    _convert_linear_layers(encoder, device, precision)
    is_low_precision = precision in ("bfloat16", "int8")
    if is_low_precision and isinstance(encoder.blocks, TransformerStack) and has_fast_bfloat16(device):
        encoder.blocks.set_attention_and_conv_dtype(torch.bfloat16)


def _convert_linear_layers(root: nn.Module, device: torch.device, precision: Precision) -> None:
    if precision == "bfloat16":
        for module in root.modules():
            if isinstance(module, nn.Linear):
                module.bfloat16()
    elif precision == "int8":
        if not has_fast_int8(device):
            raise SonantError(
                "int8 requires an x86 CPU with AVX2; otherwise use the int8 model from `sonant export`."
            )
        quantize_linear_layers(root)
        for tensor in chain(root.parameters(), root.buffers()):
            tensor.data = tensor.data.clone()  # releases the memory map of the float32 weights
