"""Filterbank, CMVN and convolutional subsampling from 10 ms to 40 ms frames."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from sonant.dataset.collation import pad_features
from sonant.features.log_mel import compute_log_mel
from sonant.features.settings import FeatureSpec
from sonant.features.store import FeatureStore
from sonant.models.conv_attention.sinc import SincFilterbank
from sonant.models.encoder import FeatureTransform
from sonant.models.settings import EncoderSettings
from sonant.utils.padding import compute_masked_mean, make_non_pad_mask

SUBSAMPLING_FACTOR = 4

# Digital silence is far below any microphone's noise floor, and would dominate the utterance mean.
DYNAMIC_RANGE = 80 * math.log(10) / 10  # 80 dB, in log power

MIN_STD = 1e-3

CMVN_MAX_UTTERANCES, CMVN_MAX_FRAMES = 256, 1000


class FrontEnd(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: EncoderSettings, spec: FeatureSpec) -> None:
        super().__init__()
        settings.check_input(spec.kind)
        self.spec, self.normalization = spec, settings.normalize
        self.sinc = SincFilterbank(settings.sinc, spec) if settings.front_end == "sinc" else None
        filter_count = settings.sinc.filters if self.sinc else settings.mel_bins
        self.bins = filter_count if spec.kind == "waveform" else spec.bins
        self.register_buffer("mean", torch.zeros(self.bins))
        self.register_buffer("std", torch.ones(self.bins))
        first, second = settings.front_channels
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, first, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(first, second, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
        )
        self.project = nn.Linear(second * math.ceil(self.bins / SUBSAMPLING_FACTOR), settings.width)
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None) -> Tensor:
        """[batch, frames, stored bins] to [batch, frames / 4, width]."""
        x = self.apply_cmvn(self.compute_filterbank(features, lengths), lengths)
        if self.sinc:
            x = self.sinc(x, lengths)
        if mask and self.normalization == "none":  # `mask` assumes zero-mean input
            x = mask((x - self.mean) / self.std, lengths) * self.std + self.mean
        elif mask:
            x = mask(x, lengths)
        # Channels-last convolution is much faster on CPUs.
        x = self.convolutions(x[..., None].permute(0, 3, 1, 2))
        return self.norm(self.project(x.permute(0, 2, 3, 1).flatten(2)))

    def compute_filterbank(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return log power [batch, frames, bins]. Precomputed features are returned unchanged."""
        if self.sinc:
            return self.sinc.compute_envelopes(features, lengths)
        return compute_log_mel(features, lengths, self.spec, self.bins)

    def apply_cmvn(self, bands: Tensor, lengths: Tensor) -> Tensor:
        if self.normalization == "none":
            return bands
        if self.normalization == "global":
            return (bands - self.mean) / self.std
        valid, is_log_power = make_non_pad_mask(lengths, bands.shape[1]), self.spec.kind != "external"
        if is_log_power:
            peak = bands.detach().amax(2).masked_fill(~valid, -1e4).amax(1)
            bands = bands.clamp(min=peak[:, None, None] - DYNAMIC_RANGE)
        offset = compute_masked_mean(bands, valid)
        # Gain is a constant offset across bins only for log power.
        if self.normalization == "loudness" and is_log_power:
            offset = self.mean + (offset - self.mean).mean(2, keepdim=True)
        centred = bands - offset
        if self.normalization == "utterance_mean_variance":
            return centred * (compute_masked_mean(centred * centred, valid) + 1e-2).rsqrt()
        return centred if self.normalization == "utterance_mean" else centred / self.std

    @torch.no_grad()
    def compute_cmvn_statistics(self, store: FeatureStore) -> None:
        """Set each bin's mean and std from the training split; for waveforms, from a subset."""
        mean, std = torch.tensor(store.mean), torch.tensor(store.std)
        if self.spec.kind == "waveform":
            indices = np.flatnonzero(store.index["split"] == "train")
            step = -(-len(indices) // CMVN_MAX_UTTERANCES)
            subset = (store[index][:CMVN_MAX_FRAMES] for index in indices[::step])
            banks = [
                self.compute_filterbank(*pad_features([x], self.mean.device))[0, : len(x)] for x in subset
            ]
            std, mean = torch.std_mean(torch.cat(banks), 0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=MIN_STD))
