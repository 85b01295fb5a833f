"""The sinc pre-encoder (Kürzinger et al. 2020): learnable band-pass filters and depthwise pooling.

Each filter has a quadrature pair. Their smooth envelope is computed every 2.5 ms instead of every sample.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.audio.constants import HOP_LENGTH, SAMPLE_RATE
from sonant.features.fbank import LOW_FREQ_HZ
from sonant.features.log_mel import apply_preemphasis, make_constant_tensor
from sonant.features.settings import FeatureSpec
from sonant.models.settings import SincSettings
from sonant.utils.padding import zero_padding_frames

TAPS = 101

ENVELOPE_HOP = 40  # samples between envelope values; eight per 25 ms window

NEGATIVE_SLOPE = 0.3

# Conversions from and to hertz. Bark is Traunmüller's formula without its offset.
_SCALES = {
    "mel": (lambda hertz: np.log1p(hertz / 700), lambda mel: 700 * np.expm1(mel)),
    "bark": (lambda hertz: hertz / (1960 + hertz), lambda bark: 1960 * bark / (1 - bark)),
}


class SincFilterbank(nn.Module):
    def __init__(self, settings: SincSettings, spec: FeatureSpec) -> None:
        super().__init__()
        to_scale, to_hertz = _SCALES[settings.scale]
        edges = to_hertz(np.linspace(to_scale(LOW_FREQ_HZ), to_scale(SAMPLE_RATE / 2), settings.filters + 2))
        self.initial_centres, self.initial_widths = edges[1:-1], edges[2:] - edges[:-2]
        self.scale = spec.scale
        # In units of each band's initial width, so that one learning rate suits every band.
        self.shifts = nn.Parameter(torch.zeros(settings.filters))
        self.log_widths = nn.Parameter(torch.zeros(settings.filters))
        # Two depthwise kernels, initialised to averages so that neighbouring bands are comparable.
        self.pooling = nn.Parameter(torch.zeros(1, HOP_LENGTH // ENVELOPE_HOP, settings.filters))
        self.depthwise = nn.Parameter(torch.full((2, 1, settings.filters), 0.5))

    def get_passbands(self) -> tuple[Tensor, Tensor]:
        """Each band's centre and width, in hertz."""
        centres = make_constant_tensor(self.initial_centres, self.shifts)
        widths = make_constant_tensor(self.initial_widths, self.shifts)
        return centres + self.shifts.float() * widths, self.log_widths.float().exp() * widths

    def compute_envelopes(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Each band's log power, pooled over 10 ms: [batch, frames, filters]."""
        samples = zero_padding_frames(waveforms.float(), lengths).flatten(1)
        samples = F.pad(samples, (0, TAPS // ENVELOPE_HOP * ENVELOPE_HOP))
        hops = (apply_preemphasis(samples) * self.scale).unflatten(1, (-1, ENVELOPE_HOP))
        windows = torch.cat([hops[:, :-2], hops[:, 1:-1], hops[:, 2:, : TAPS % ENVELOPE_HOP]], 2)
        with torch.autocast(
            waveforms.device.type, enabled=False
        ):  # bfloat16 rounding would mask low-energy bands
            real, imaginary = (windows @ filters for filters in self._build_filters())
        log_power = (real * real).addcmul_(imaginary, imaginary).add_(1).log()
        frames = log_power.unflatten(1, (-1, HOP_LENGTH // ENVELOPE_HOP))
        return (frames * self.pooling.float().softmax(1)).sum(2)

    def forward(self, normalized: Tensor, lengths: Tensor) -> Tensor:
        """Combine each frame's envelopes with the next frame's, to cover the whole window."""
        x = F.leaky_relu(zero_padding_frames(normalized, lengths), NEGATIVE_SLOPE)
        return x * self.depthwise[0] + F.pad(x[:, 1:], (0, 0, 0, 1)) * self.depthwise[1]

    def _build_filters(self) -> tuple[Tensor, Tensor]:
        """Return [taps, filters] pairs: windowed sinc low-passes, modulated to each band's centre."""
        centres, widths = self.get_passbands()
        seconds = make_constant_tensor((np.arange(TAPS)[:, None] - TAPS // 2) / SAMPLE_RATE, centres)
        low_passes = torch.sinc(widths * seconds) * make_constant_tensor(np.hamming(TAPS)[:, None], centres)
        low_passes, phases = low_passes / low_passes.sum(0), 2 * math.pi * centres * seconds
        return low_passes * phases.cos(), low_passes * phases.sin()
