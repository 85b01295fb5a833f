"""Waveform augmentation. `audio` is [batch, frames, 160]: samples in 10 ms frames."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.audio.constants import HOP_LENGTH
from sonant.features.log_mel import make_constant_tensor
from sonant.utils.padding import get_bucket_length, zero_padding_frames

SINC_HALF_WIDTH = 32  # in samples

NOISE_LOOP_FRAMES = 128


def perturb_speed(
    audio: Tensor, lengths: Tensor, speed: float, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Resample, which also shifts pitch. `speed` is rounded to a whole number of input samples per frame."""
    input_hop = round(speed * HOP_LENGTH)
    if input_hop == HOP_LENGTH:
        return audio, lengths
    new_lengths = lengths * HOP_LENGTH // input_hop
    frames, span = (
        get_bucket_length((max_length or audio.shape[1]) * HOP_LENGTH // input_hop),
        input_hop + 2 * SINC_HALF_WIDTH,
    )
    samples = zero_padding_frames(audio, lengths).flatten(1)
    samples = F.pad(samples, (SINC_HALF_WIDTH, frames * input_hop + SINC_HALF_WIDTH - samples.shape[1]))
    offsets = np.arange(span)[:, None] - SINC_HALF_WIDTH - np.arange(HOP_LENGTH) * input_hop / HOP_LENGTH
    cutoff = 0.96 * min(1, HOP_LENGTH / input_hop)  # anti-aliasing
    window = np.cos(np.pi / 2 * np.clip(offsets / SINC_HALF_WIDTH, -1, 1)) ** 2
    kernel = make_constant_tensor(cutoff * np.sinc(cutoff * offsets) * window, audio)
    return zero_padding_frames(samples.unfold(1, span, input_hop) @ kernel, new_lengths), new_lengths


def splice_frames(audio: Tensor, indices: Tensor) -> Tensor:
    """Gather the frames at `indices` [batch, frames], cross-fading at discontinuities to avoid clicks."""
    batch = torch.arange(len(audio), device=audio.device)[:, None]
    successors = F.pad(indices[:, :-1] + 1, (1, 0)).clamp(max=audio.shape[1] - 1)
    fade = torch.linspace(0, 1, HOP_LENGTH, device=audio.device)
    return audio[batch, successors].lerp_(audio[batch, indices], fade)


def compute_coarse_spectra(audio: Tensor) -> Tensor:
    """Return each frame's log power at 81 frequencies, scaled so that white noise's power is its variance."""
    window = torch.hann_window(HOP_LENGTH, device=audio.device)
    power = torch.view_as_real(torch.fft.rfft(audio * (window / window.norm()))).square_().sum(3)
    # For Gaussian noise, E[log power] = log E[power] - Euler's constant.
    return power.clamp_(min=1e-14).log_() + np.euler_gamma


def generate_stationary_noise(log_power: Tensor, frames: int) -> Tensor:
    """Return noise with each spectrum in `log_power` [batch, 1, 81], by filtering one white noise loop."""
    white = torch.fft.rfft(torch.randn(NOISE_LOOP_FRAMES * HOP_LENGTH, device=log_power.device))
    gains = F.interpolate((log_power / 2).exp(), len(white), mode="linear", align_corners=True)
    loops = torch.fft.irfft(white * gains).view(-1, NOISE_LOOP_FRAMES, HOP_LENGTH)
    return loops.repeat(1, math.ceil(frames / NOISE_LOOP_FRAMES), 1)[:, :frames]
