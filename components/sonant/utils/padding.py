"""Padding and masking of variable-length batches. Outputs on valid frames are invariant to padding."""

import torch
from torch import Tensor

# Convolution kernels are compiled per input shape, so lengths are bucketed to this multiple.
FRAME_MULTIPLE = 16


def get_padded_length(frames: int) -> int:
    return max(1, -(-frames // FRAME_MULTIPLE)) * FRAME_MULTIPLE


def get_bucket_length(frames: int) -> int:
    """The padded length in training: one of at most 16 per octave, which limits the number of shapes."""
    multiple = max(FRAME_MULTIPLE, 1 << max(0, (frames - 1).bit_length() - 5))
    return max(1, -(-frames // multiple)) * multiple


def make_non_pad_mask(lengths: Tensor, frames: int) -> Tensor:
    """Return a [batch, frames] mask that is False on padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def zero_padding_frames(x: Tensor, lengths: Tensor) -> Tensor:
    """`x` is [batch, frames, channels]."""
    return x * make_non_pad_mask(lengths, x.shape[1])[..., None]


def compute_masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """Average over valid frames: [batch, frames, channels] to [batch, 1, channels]."""
    valid = valid[..., None]
    return (x * valid).sum(1, keepdim=True) / valid.sum(1, keepdim=True).clamp(min=1)


def compute_masked_moments(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the unbiased variance over valid frames, each [batch, 1, channels]."""
    mean, frame_counts = compute_masked_mean(x, valid), valid.sum(1)[:, None, None]
    squares = ((x - mean).square() * valid[..., None]).sum(1, keepdim=True)
    return mean, squares / (frame_counts - 1).clamp(min=1)


def instance_norm(x: Tensor, valid: Tensor) -> Tensor:
    """Normalise each utterance and channel to zero mean and unit variance over its valid frames."""
    centred = x - compute_masked_mean(x, valid)
    return centred * (compute_masked_mean(centred.square(), valid) + 1e-5).rsqrt()


def make_attention_bias(valid: Tensor) -> Tensor:
    """Return the additive [batch, 1, 1, frames] mask that excludes padding from attention."""
    return torch.where(valid[:, None, None], 0.0, -1e4)


def upsample_mask(valid: Tensor, factor: int) -> Tensor:
    """Repeat each frame of a [batch, frames] mask `factor` times."""
    return valid[..., None].expand(-1, -1, factor).flatten(1)
