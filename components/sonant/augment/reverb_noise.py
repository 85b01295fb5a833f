"""Reverberation, recorded noise and gain: exact on waveforms, approximated in power on filterbanks.

`signal` is linear and zero-padded: waveform samples, or filterbank power.
"""

import numpy as np
import torch
from torch import Tensor

from sonant.audio.constants import HOP_LENGTH
from sonant.augment import rir_noise_files
from sonant.augment.settings import AugmentSettings, NoiseSettings
from sonant.dataset.batch import Recordings
from sonant.features.fbank import ENERGY_FLOOR, N_FFT, POVEY_WINDOW, PREEMPHASIS, get_mel_filters
from sonant.features.log_mel import compute_log_mel, make_constant_tensor
from sonant.features.settings import FeatureSpec
from sonant.utils.padding import zero_padding_frames

SILENCE_POWER = 1e-10  # relative to full scale; about the quantisation noise of 16-bit samples


def apply_reverb_noise_gain(
    features: Tensor,
    lengths: Tensor,
    settings: AugmentSettings,
    spec: FeatureSpec,
    recordings: Recordings | None,
) -> Tensor:
    is_waveform = spec.kind == "waveform"
    signal = zero_padding_frames(features if is_waveform else features.clamp(max=80).exp(), lengths)
    if settings.rooms or settings.noises:
        assert recordings, "the batch must come from `collate_with_recordings`"
        if rirs := recordings.rirs:
            indices = rirs.positions
            signal[indices] = _apply_reverb(signal[indices], lengths[indices], rirs.samples, spec)
        if settings.noises and (noises := recordings.noises):
            indices = noises.positions
            signal[indices] = _add_recorded_noise(
                signal[indices], lengths[indices], noises.samples, settings.noises, spec
            )
    if settings.volume_db:
        gains = _sample_power_ratios(signal, -settings.volume_db, settings.volume_db)
        signal = _apply_gain(signal, gains, spec)
    if is_waveform:
        return signal / signal.abs().amax((1, 2), keepdim=True).clamp(min=1)
    return signal.clamp(min=ENERGY_FLOOR).log()


def compute_active_power(signal: Tensor, lengths: Tensor, spec: FeatureSpec) -> Tensor:
    """Return each utterance's mean square, excluding pauses (frames below 1% of the mean power)."""
    if spec.kind == "waveform":
        frames = signal.square().mean(2)
    else:
        emphasis = np.abs(np.fft.rfft([1, -PREEMPHASIS], N_FFT)) ** 2 @ _make_mel_averaging_matrix(spec.bins)
        weights = 2 / (emphasis * spec.scale**2 * N_FFT * (POVEY_WINDOW @ POVEY_WINDOW))
        frames = signal @ make_constant_tensor(weights, signal)
    active = frames > 0.01 * frames.sum(1, keepdim=True) / lengths[:, None].clamp(min=1)
    return (frames * active).sum(1) / active.sum(1).clamp(min=1)


def _apply_reverb(signal: Tensor, lengths: Tensor, responses: Tensor, spec: FeatureSpec) -> Tensor:
    if spec.kind == "waveform":
        wet = _convolve_fft(signal.flatten(1), responses, rir_noise_files.RIR_ONSET).view_as(signal)
    else:
        # The RIR's power decay per frame and mel bin.
        spectra = torch.fft.rfft(responses.unflatten(1, (-1, HOP_LENGTH)), N_FFT)
        decays = spectra.abs().square() @ make_constant_tensor(_make_mel_averaging_matrix(spec.bins), signal)
        # float32 FFT rounding error would exceed the power in pauses.
        wet = _convolve_fft(signal.mT.double(), decays.mT.double(), 0).mT.float().clamp(min=0)
    wet = zero_padding_frames(wet, lengths)
    wet_power = compute_active_power(wet, lengths, spec).clamp(min=1e-30)
    return _apply_gain(wet, compute_active_power(signal, lengths, spec) / wet_power, spec)


def _add_recorded_noise(
    signal: Tensor, lengths: Tensor, samples: Tensor, settings: NoiseSettings, spec: FeatureSpec
) -> Tensor:
    noise = samples.unflatten(1, (-1, HOP_LENGTH))[:, : signal.shape[1]]
    if spec.kind == "fbank":
        noise_spec = FeatureSpec(kind="waveform", bins=HOP_LENGTH, scale=spec.scale)
        noise = compute_log_mel(noise, lengths, noise_spec, spec.bins).exp()
    noise = zero_padding_frames(noise, lengths)
    snrs = _sample_power_ratios(signal, *sorted(settings.snr_db))
    target_power = compute_active_power(signal, lengths, spec) / snrs
    power = compute_active_power(noise, lengths, spec)
    return signal + _apply_gain(noise, torch.where(power > SILENCE_POWER, target_power / power, 0), spec)


def _convolve_fft(signals: Tensor, kernels: Tensor, start: int) -> Tensor:
    """Convolve along the last dimension. Returns as many values as `signals` has, from index `start`."""
    length, min_size = signals.shape[-1], signals.shape[-1] + kernels.shape[-1]
    step = 1 << max(0, min_size.bit_length() - 3)  # round up to one of a few fast FFT sizes
    size = -(-min_size // step) * step
    spectra = torch.fft.rfft(signals, size) * torch.fft.rfft(kernels, size)
    return torch.fft.irfft(spectra, size)[..., start : start + length]


def _apply_gain(signal: Tensor, power_gains: Tensor, spec: FeatureSpec) -> Tensor:
    return signal * (power_gains.sqrt() if spec.kind == "waveform" else power_gains)[:, None, None]


def _sample_power_ratios(signal: Tensor, min_db: float, max_db: float) -> Tensor:
    return 10 ** (signal.new_empty(len(signal)).uniform_(min_db, max_db) / 10)


def _make_mel_averaging_matrix(bins: int) -> np.ndarray:
    return get_mel_filters(bins) / get_mel_filters(bins).sum(0)
