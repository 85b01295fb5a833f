"""The augmentation that precedes CMVN: timing perturbation, then acoustic perturbation."""

import torch
from torch import Tensor

from sonant.audio.constants import FRAMES_PER_S
from sonant.augment import waveform
from sonant.augment.reverb_noise import apply_reverb_noise_gain
from sonant.augment.settings import AugmentSettings
from sonant.augment.spectrogram import (
    add_noise,
    add_noise_to_waveforms,
    sample_scale_factors,
    sample_time_warp,
    stretch_time,
    warp_frequency,
)
from sonant.dataset.batch import AudioBatch, Recordings
from sonant.features.settings import FeatureSpec
from sonant.utils.padding import zero_padding_frames


def perturb_features(
    audio: AudioBatch, settings: AugmentSettings, spec: FeatureSpec
) -> tuple[Tensor, Tensor]:
    """Return the perturbed features and their lengths. `audio` comes from `collate_with_recordings`."""
    features, lengths = perturb_timing(audio.features, audio.lengths, settings, spec, audio.max_length)
    return perturb_acoustics(features, lengths, settings, spec, audio.recordings), lengths


def perturb_timing(
    features: Tensor,
    lengths: Tensor,
    settings: AugmentSettings,
    spec: FeatureSpec,
    max_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply speed perturbation and time warping. `max_length` is the maximum of `lengths`, on the host."""
    change_speed = waveform.perturb_speed if spec.kind == "waveform" else stretch_time
    with _disable_autocast(features):
        # One speed per batch keeps its lengths similar, which limits padding.
        speed = sample_scale_factors(1, settings.speed).item()
        features, lengths = change_speed(features, lengths, speed, max_length)
    source_frames = sample_time_warp(lengths, features.shape[1], settings.time_warp_s * FRAMES_PER_S)
    if spec.kind != "waveform":
        return features[torch.arange(len(features), device=features.device)[:, None], source_frames], lengths
    return zero_padding_frames(waveform.splice_frames(features, source_frames), lengths), lengths


def perturb_acoustics(
    features: Tensor,
    lengths: Tensor,
    settings: AugmentSettings,
    spec: FeatureSpec,
    recordings: Recordings | None,
) -> Tensor:
    """Apply frequency warping, reverberation, noise and gain, which all preserve frame alignment."""
    settings.check_input(spec.kind)
    with _disable_autocast(features):
        if spec.kind == "fbank" and settings.frequency_warp:
            features = warp_frequency(
                features, sample_scale_factors(len(features), settings.frequency_warp, features.device)
            )
        if settings.rooms or settings.noises or settings.volume_db:
            features = apply_reverb_noise_gain(features, lengths, settings, spec, recordings)
        if spec.kind != "external" and settings.noise_snr_db:
            add = add_noise if spec.kind == "fbank" else add_noise_to_waveforms
            features = add(features, lengths, settings.noise_snr_db)
    return features


def _disable_autocast(features: Tensor) -> torch.autocast:
    """bfloat16 has too little precision for samples and log energies."""
    return torch.autocast(features.device.type, enabled=False)
