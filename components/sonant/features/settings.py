"""Feature extraction settings."""

from typing import Literal

from pydantic import Field

from sonant.audio.constants import HOP_LENGTH
from sonant.utils.settings import Settings


class FeatureSpec(Settings):
    """Saved with a model, so that inference computes the same features as training."""

    kind: Literal["fbank", "waveform", "external"] = "fbank"
    """Kaldi filterbanks of 16 kHz audio, raw samples in 10 ms frames, or precomputed features."""
    bins: int = Field(80, ge=1)
    """Feature dimension per frame."""
    scale: float = Field(32768.0, gt=0)
    """For filterbanks, the factor applied to samples in [-1, 1], whatever the file's sample format."""
    dither: Literal[0] = 0
    """Dither is disabled, so features are deterministic."""


class FeatureSettings(Settings):
    """Feature extraction."""

    kind: Literal["fbank", "waveform"] = "fbank"
    """Store filterbanks, or waveforms (twice the size) for an in-model front end or a hub encoder."""
    # Above 126, some mel filters would fall between two bins of the 512-point FFT.
    bins: int = Field(80, ge=8, le=126)
    """Number of mel filters per 10 ms frame. Ignored for waveforms and precomputed features."""

    @property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(kind=self.kind, bins=HOP_LENGTH if self.kind == "waveform" else self.bins)
