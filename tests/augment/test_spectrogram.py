import numpy as np
import torch

from sonant.augment.settings import AugmentSettings
from sonant.augment.spectrogram import (
    add_noise,
    apply_spec_augment,
    sample_time_warp,
    stretch_time,
    warp_frequency,
)
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec


def test_time_stretch_and_frequency_warp_match_a_speed_change():
    def make_tone(hertz):
        samples = np.sin(2 * np.pi * hertz * np.arange(16000) / 16000).astype("float32")
        return torch.tensor(load_features(samples, FeatureSpec())).float()[None]

    assert (
        warp_frequency(make_tone(2000), torch.tensor([1.2]))[0, 0].argmax() == make_tone(2400)[0, 0].argmax()
    )
    assert stretch_time(make_tone(2000), torch.tensor([98]), 1.25)[1].item() == 78


def test_spec_augment_masks_whole_bands_and_spans_of_valid_frames():
    torch.manual_seed(0)
    unmasked = apply_spec_augment(torch.ones(50, 400, 80), torch.full((50,), 200), AugmentSettings()).bool()
    frames, bins = unmasked.any(2), unmasked.any(1)

    assert unmasked.equal(frames[:, :, None] & bins[:, None])
    assert frames[:, 200:].all()
    assert 0.5 < frames[:, :200].float().mean() < 0.97
    assert 0.5 < bins.float().mean() < 0.97


def test_time_warp_preserves_endpoints_and_excludes_padding():
    torch.manual_seed(0)
    positions = torch.arange(320.0).expand(50, -1)
    warped = sample_time_warp(torch.full((50,), 200), 320, std_frames=3)[:, :200]

    assert (warped.amax(), warped[:, 0].amax(), warped[:, -1].amin()) == (199, 0, 199)
    assert 1.5 < (warped - positions[:, :200]).std() < 3


def test_stationary_noise_raises_pauses_and_preserves_speech():
    torch.manual_seed(0)
    clean = torch.tensor([20.0, 0]).repeat_interleave(100)[None, :, None].expand(2, -1, 80)
    noisy = add_noise(clean, torch.tensor([200, 200]), snr_db=(10, 10))

    assert (noisy - clean)[:, :100].max() < 1e-3
    assert abs(noisy[:, 100:].mean() - (10 - np.log(10))) < 0.05
