"""The log mel spectrograms of Whisper and Parakeet in torch, for stored waveforms [batch, frames, 160]."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.audio.constants import HOP_LENGTH, SAMPLE_RATE
from sonant.features.fbank import N_FFT, WINDOW_LENGTH
from sonant.features.log_mel import apply_preemphasis, make_constant_tensor
from sonant.utils.padding import make_non_pad_mask, zero_padding_frames

_HALF_WINDOW = WINDOW_LENGTH // 2

_WHISPER_DYNAMIC_RANGE = 8  # in log10 power

_PARAKEET_POWER_OFFSET = 2**-24


def compute_whisper_log_mel(features: Tensor, lengths: Tensor, bins: int) -> Tensor:
    """Return [batch, frames, bins]. Padding frames hold the features of silence, as Whisper expects."""
    samples = zero_padding_frames(features.float(), lengths).flatten(1)
    # Extra zeros on the right let the reflection work on fewer than `_HALF_WINDOW` samples.
    reflection = F.pad(samples, (0, _HALF_WINDOW))[:, 1 : _HALF_WINDOW + 1].flip(1)
    power = _compute_mel_power(torch.cat([reflection, samples], 1), WINDOW_LENGTH, bins, is_periodic=True)
    log_power = power.clamp(min=1e-10).log10()
    valid = make_non_pad_mask(lengths, log_power.shape[1])
    peak = log_power.amax(2).masked_fill(~valid, -10).amax(1)
    return log_power.maximum(peak[:, None, None] - _WHISPER_DYNAMIC_RANGE) / 4 + 1


def compute_parakeet_log_mel(features: Tensor, lengths: Tensor, bins: int) -> Tensor:
    """Return [batch, frames, bins], before per-utterance normalisation."""
    emphasised = apply_preemphasis(features.float().flatten(1)).unflatten(1, (-1, HOP_LENGTH))
    samples = F.pad(zero_padding_frames(emphasised, lengths).flatten(1), (_HALF_WINDOW, 0))
    return (_compute_mel_power(samples, N_FFT, bins, is_periodic=False) + _PARAKEET_POWER_OFFSET).log()


def _compute_mel_power(samples: Tensor, n_fft: int, bins: int, is_periodic: bool) -> Tensor:
    """`samples` starts with `_HALF_WINDOW` samples of padding, which centres each Hann window on its hop."""
    hops = F.pad(samples, (0, 2 * HOP_LENGTH - _HALF_WINDOW)).unflatten(1, (-1, HOP_LENGTH))
    windows = torch.cat([hops[:, :-2], hops[:, 1:-1], hops[:, 2:, : WINDOW_LENGTH - 2 * HOP_LENGTH]], 2)
    hann = np.hanning(WINDOW_LENGTH + is_periodic)[:WINDOW_LENGTH]
    with torch.autocast(samples.device.type, enabled=False):
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # in ONNX, a matmul is faster than an FFT
            dft = np.fft.rfft(np.diag(hann), n_fft)
            real, imaginary = (windows @ make_constant_tensor(part, hops) for part in (dft.real, dft.imag))
        else:
            spectra = torch.fft.rfft(windows * make_constant_tensor(hann, hops), n_fft)
            real, imaginary = spectra.real, spectra.imag
        filters = make_constant_tensor(_get_slaney_filters(n_fft, bins), hops)
        return (real.square() + imaginary.square()) @ filters


@functools.cache
def _get_slaney_filters(n_fft: int, bins: int) -> np.ndarray:
    """Triangles of unit area, [frequencies, bins], on a scale that is linear up to 1 kHz (15 mel)."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    frequencies = np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)
    triangles = [np.interp(frequencies, edges[index : index + 3], (0, 1, 0)) for index in range(bins)]
    return np.stack(triangles, 1) * 2 / (edges[2:] - edges[:-2])
