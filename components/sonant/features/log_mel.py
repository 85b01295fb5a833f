"""Kaldi filterbanks in torch, for stored waveforms. They match the filterbanks of `featurize`."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.audio.constants import HOP_LENGTH
from sonant.features.fbank import (
    ENERGY_FLOOR,
    N_FFT,
    POVEY_WINDOW,
    PREEMPHASIS,
    WINDOW_LENGTH,
    get_mel_filters,
)
from sonant.features.settings import FeatureSpec
from sonant.utils.padding import zero_padding_frames


def compute_log_mel(features: Tensor, lengths: Tensor, spec: FeatureSpec, bins: int = 80) -> Tensor:
    """Return [batch, frames, bins] for padded waveforms; other feature kinds are returned unchanged."""
    if spec.kind != "waveform":
        return features
    with torch.autocast(features.device.type, enabled=False):
        power = _compute_power_spectra(zero_padding_frames(features.float(), lengths))
        filters = make_constant_tensor(get_mel_filters(bins) * spec.scale**2, power)
        return (power @ filters).clamp_(min=ENERGY_FLOOR).log_()


def make_constant_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    """Return float32 on the device of `like`. A buffer would lose precision in a cast to bfloat16."""
    return torch.from_numpy(array.astype(np.float32)).to(like.device, non_blocking=True)


def apply_preemphasis(samples: Tensor) -> Tensor:
    return samples.sub(F.pad(samples[:, :-1], (1, 0)), alpha=PREEMPHASIS)


def _compute_power_spectra(frames: Tensor) -> Tensor:
    """One 25 ms window per 10 ms frame of samples. The last two windows are zero-padded."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # in ONNX, a matmul is faster than an FFT
        padded = F.pad(frames, (0, 0, 0, 2))
        windows = torch.cat([frames, padded[:, 1:-1], padded[:, 2:, : WINDOW_LENGTH - 2 * HOP_LENGTH]], 2)
        real, imaginary = (windows @ make_constant_tensor(_get_dft_matrix(), frames)).square().chunk(2, 2)
    else:
        samples = F.pad(frames.flatten(1), (0, N_FFT - HOP_LENGTH))
        means = samples.unfold(1, WINDOW_LENGTH, HOP_LENGTH).mean(2, keepdim=True)
        windows = apply_preemphasis(samples).unfold(1, N_FFT, HOP_LENGTH) - (1 - PREEMPHASIS) * means
        spectra = torch.fft.rfft(windows.mul_(make_constant_tensor(POVEY_WINDOW, frames)))
        real, imaginary = torch.view_as_real(spectra).square_().unbind(3)
    return real + imaginary


@functools.cache
def _get_dft_matrix() -> np.ndarray:
    """DC removal, pre-emphasis, windowing and the DFT, composed into one matrix."""
    centred = np.eye(WINDOW_LENGTH) - 1 / WINDOW_LENGTH
    emphasised = centred - PREEMPHASIS * np.roll(centred, 1, axis=1)
    spectra = np.fft.rfft(emphasised * POVEY_WINDOW[:WINDOW_LENGTH], N_FFT)
    return np.concatenate([spectra.real, spectra.imag], axis=1)
