"""Spectrogram augmentation: time and frequency warping, stationary noise, equalisation and SpecAugment."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sonant.audio.constants import FRAMES_PER_S, SAMPLE_RATE
from sonant.augment import waveform
from sonant.augment.settings import AugmentSettings
from sonant.features.fbank import LOW_FREQ_HZ
from sonant.utils.padding import (
    compute_masked_mean,
    get_bucket_length,
    make_non_pad_mask,
    zero_padding_frames,
)

NYQUIST_HZ = SAMPLE_RATE / 2

WARP_KNOT_FRAMES = 32

EQUALIZER_BASIS_SIZE = 6

NOISE_LOG_POWER_STD = 0.6  # frame-to-frame variation of stationary noise


def stretch_time(
    features: Tensor, lengths: Tensor, speed: float, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Drop or repeat frames uniformly. Interpolation would smooth the features, unlike at inference."""
    max_length = int((max_length or features.shape[1]) / speed)
    lengths = (lengths / speed).long().clamp(max=max_length)
    frames = torch.arange(get_bucket_length(max_length), device=features.device)
    return features[:, (frames * speed).long().clamp(max=features.shape[1] - 1)], lengths


def sample_time_warp(lengths: Tensor, frames: int, std_frames: float) -> Tensor:
    """Return each frame's source index, under a random piecewise-linear shift that is zero at both ends."""
    knots = std_frames * torch.randn(len(lengths), 1, frames // WARP_KNOT_FRAMES + 2, device=lengths.device)
    shifts = F.interpolate(knots, frames, mode="linear", align_corners=True)[:, 0]
    positions, last = torch.arange(frames, device=lengths.device), lengths[:, None] - 1
    fade = (2 * positions.minimum(last - positions) / WARP_KNOT_FRAMES).clamp(0, 1)
    return (positions + shifts * fade).round().long().minimum(last).clamp(min=0)


def warp_frequency(features: Tensor, factors: Tensor) -> Tensor:
    """VTLP: move each utterance's energy from f to f * factor, by interpolating between mel bins."""
    bins, device = features.shape[2], features.device
    centres = torch.linspace(
        math.log1p(LOW_FREQ_HZ / 700), math.log1p(NYQUIST_HZ / 700), bins + 2, device=device
    )[1:-1]
    sources = (centres.expm1() / factors[:, None]).log1p()
    source_bins = ((sources - centres[0]) / (centres[1] - centres[0])).clamp(0, bins - 1)
    weights = (1 - (source_bins[:, None] - torch.arange(bins, device=device)[:, None]).abs()).clamp(min=0)
    return features @ weights


def add_noise(log_power: Tensor, lengths: Tensor, snr_db: tuple[float, float]) -> Tensor:
    noise = _sample_noise_spectra(log_power, lengths, snr_db)
    return log_power.logaddexp(noise + NOISE_LOG_POWER_STD * torch.randn_like(log_power[:1]))


def add_noise_to_waveforms(audio: Tensor, lengths: Tensor, snr_db: tuple[float, float]) -> Tensor:
    log_power = waveform.compute_coarse_spectra(audio[:, ::4])
    spectra = _sample_noise_spectra(log_power, (lengths + 3) // 4, snr_db)
    return audio + zero_padding_frames(waveform.generate_stationary_noise(spectra, audio.shape[1]), lengths)


def _sample_noise_spectra(log_power: Tensor, lengths: Tensor, snr_db: tuple[float, float]) -> Tensor:
    """Each utterance's noise has the mean spectrum of the previous one in the batch (speech-shaped noise)."""
    spectra = compute_masked_mean(log_power, make_non_pad_mask(lengths, log_power.shape[1]))
    levels = spectra.mean(2, keepdim=True)
    log_snr = torch.empty_like(levels).uniform_(*sorted(snr_db)) * math.log(10) / 10
    return (spectra - levels).roll(1, 0) + levels - log_snr


def augment_normalized(normalized: Tensor, lengths: Tensor, settings: AugmentSettings) -> Tensor:
    """Apply equalisation, contrast and SpecAugment. These follow CMVN, which would otherwise cancel them."""
    (batch_size, _, bins), device = normalized.shape, normalized.device
    orders = torch.arange(EQUALIZER_BASIS_SIZE, device=device)
    basis = torch.cos(orders[:, None] * torch.linspace(0, math.pi, bins, device=device))
    coefficients = settings.equalizer * torch.randn(batch_size, 1, EQUALIZER_BASIS_SIZE, 1, device=device)
    contrasts = sample_scale_factors(batch_size, settings.contrast, device)[:, None, None]
    return apply_spec_augment((normalized + (coefficients * basis).sum(2)) * contrasts, lengths, settings)


def apply_spec_augment(normalized: Tensor, lengths: Tensor, settings: AugmentSettings) -> Tensor:
    """Set random frequency bands and time spans to zero, the mean of normalised features."""
    batch_size, frames, bins = normalized.shape
    bin_counts = lengths.new_full((batch_size,), bins)
    all_bands = lengths.new_ones((batch_size, settings.frequency_masks), dtype=torch.bool)
    masked_bins = _sample_span_mask(bin_counts, all_bands, settings.frequency_mask_share * bins, bins)
    spans_per_frame = settings.time_masks_per_s / FRAMES_PER_S
    span_counts = (lengths * spans_per_frame + sample_uniform_like(lengths)).long()
    used_spans = make_non_pad_mask(span_counts, math.ceil(frames * spans_per_frame))
    masked_frames = _sample_span_mask(lengths, used_spans, settings.time_mask_s * FRAMES_PER_S, frames)
    return normalized * ~masked_frames[:, :, None] * ~masked_bins[:, None]


def _sample_span_mask(lengths: Tensor, used: Tensor, max_width: float, size: int) -> Tensor:
    """Return a [batch, size] mask that is true inside one random span per true entry of `used`."""
    widths = sample_uniform_like(used) * max_width * used
    starts = sample_uniform_like(used) * (lengths[:, None] - widths).clamp(min=0)
    offsets = torch.arange(size, device=used.device) - starts[..., None]
    return ((offsets >= 0) & (offsets < widths[..., None])).any(1)


def sample_uniform_like(like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32)


def sample_scale_factors(count: int, max_change: float, device: torch.device | None = None) -> Tensor:
    return torch.empty(count, device=device).uniform_(1 - max_change, 1 + max_change)
