"""The convolutional feature encoder. Tensors are channels-last, so each convolution is one matmul."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.models.int8 import quantize_linear_layers
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.utils.device import has_fast_int8
from sonant.utils.modules import copy_module
from sonant.utils.padding import compute_masked_mean, make_non_pad_mask

# One second of audio is 6 MB after the first convolution. Chunks of this many frames fit in the CPU cache.
CHUNK_FRAMES = 32


def extract_patches(x: Tensor, kernel: int, stride: int) -> Tensor:
    """[batch, steps, channels] to [batch, fewer steps, kernel * channels]."""
    if torch.jit.is_tracing():  # ONNX can unfold a fixed length only
        return torch.cat([x[:, i : (i + 1 - kernel) or None : stride] for i in range(kernel)], 2)
    return x.flatten(1).unfold(1, kernel * x.shape[2], stride * x.shape[2]).contiguous()


class FirstConvolution(nn.Module):
    """Runs in float32: its filters must resolve weak high frequencies next to strong low frequencies."""

    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        channels, self.kernel, self.stride = config.conv_dim[0], config.conv_kernel[0], config.conv_stride[0]
        self.weight = nn.Parameter(torch.empty(channels, self.kernel))
        self.bias = nn.Parameter(torch.empty(channels)) if config.conv_bias else None
        self.norm, self.has_group_norm = nn.LayerNorm(channels), config.has_group_norm

    def compute_filters(self, patches: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return per-utterance weights [batch, kernel, channels] and biases, with any group norm folded in.

        The output mean and variance follow from the input's mean and covariance, without a forward pass.
        """
        if not self.has_group_norm:
            bias = torch.zeros_like(self.norm.bias) if self.bias is None else self.bias
            batch_size = patches.shape[0]
            return self.weight.T.float().expand(batch_size, -1, -1), bias.float().expand(batch_size, 1, -1)
        patches, weight = patches.double(), self.weight.T.double()
        valid = make_non_pad_mask((lengths - self.kernel + self.stride) // self.stride, patches.shape[1])
        mean = compute_masked_mean(patches, valid)
        centred = (patches - mean) * valid[..., None]
        covariance = centred.transpose(1, 2) @ centred / valid.sum(1).clamp(min=1)[:, None, None]
        variance = (covariance @ weight * weight).sum(1, keepdim=True)
        weight = weight * (self.norm.weight.double() / (variance + self.norm.eps).sqrt())
        return weight.float(), (self.norm.bias.double() - mean @ weight).float()

    def forward(self, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        device = patches.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        with torch.autocast(device, enabled=False):
            x = torch.baddbmm(bias, patches, weight).to(dtype)
        return F.gelu(x if self.has_group_norm else self.norm(x))


class Convolution(nn.Module):
    def __init__(self, config: Wav2Vec2EncoderConfig, index: int) -> None:
        super().__init__()
        self.kernel, self.stride = config.conv_kernel[index], config.conv_stride[index]
        channels = config.conv_dim[index]
        self.linear = nn.Linear(self.kernel * config.conv_dim[index - 1], channels, config.conv_bias)
        self.norm = nn.Identity() if config.has_group_norm else nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.norm(self.linear(extract_patches(x, self.kernel, self.stride))))


class FeatureEncoder(nn.Module):
    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.first = FirstConvolution(config)
        self.rest = nn.Sequential(
            OrderedDict((str(i), Convolution(config, i)) for i in range(1, len(config.conv_dim)))
        )

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Map [batch, samples] to [batch, frames, channels]. `lengths` is in samples."""
        config, first = self.config, self.first
        # With this padding every partial hop yields a frame, however short the utterance.
        x = F.pad(
            self._normalize_waveforms(waveforms, lengths), (0, 0, 0, config.receptive_field_samples - 1)
        )
        patches = extract_patches(x, first.kernel, first.stride)
        weight, bias = first.compute_filters(patches, lengths)
        if not waveforms.is_cpu or torch.jit.is_tracing():
            return self.rest(first(patches, weight, bias))
        hop = CHUNK_FRAMES * config.hop_samples // first.stride
        span = hop + (config.receptive_field_samples - config.hop_samples - first.kernel) // first.stride + 1
        starts = range(0, -(-waveforms.shape[1] // first.stride), hop)
        rest = self.rest
        if self.training and not torch.is_autocast_enabled("cpu") and has_fast_int8(waveforms.device):
            # These layers are frozen, so they run in int8, as they do in inference on this CPU.
            quantize_linear_layers(rest := copy_module(rest, share_parameters=True))
        outputs = [
            torch.cat([rest(first(x[:, start : start + span], *filters)) for start in starts], 1)
            for x, *filters in zip(patches.split(1), weight.split(1), bias.split(1), strict=True)
        ]
        return torch.cat(outputs)

    def _normalize_waveforms(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        x, valid = waveforms.float()[..., None], make_non_pad_mask(lengths, waveforms.shape[1])
        if self.config.do_normalize:
            x = x - compute_masked_mean(x, valid)
            x = x / (compute_masked_mean(x.square(), valid) + 1e-7).sqrt()
        return x * valid[..., None]
