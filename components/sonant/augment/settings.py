"""Data augmentation settings."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from sonant.errors import SonantError
from sonant.utils.settings import Settings, UnitFraction

Decibels = Annotated[float, Field(ge=-100, le=200)]

DecibelRange = Annotated[
    tuple[Decibels, Decibels],
    BeforeValidator(lambda value: (value,) * 2 if type(value) in (int, float) else value),
]


class AudioCollectionSettings(Settings):
    path: Path
    """A directory of audio, or a list with `path` or `id path` on each line."""
    probability: float = Field(0.5, ge=0, le=1)
    """Probability of applying it to each utterance."""


class NoiseSettings(AudioCollectionSettings):
    snr_db: DecibelRange = (5, 20)
    """Signal-to-noise ratio, excluding pauses: one number, or a range to sample from."""


class AugmentSettings(Settings):
    speed: float = Field(0.15, ge=0, le=0.5)
    """Speed perturbation: the factor is sampled from 1 ± this."""
    time_warp_s: float = Field(0.03, ge=0, le=0.1)
    """Time warping: the approximate local time shift."""
    frequency_warp: float = Field(0.15, ge=0, le=0.5)
    """VTLP of filterbanks: frequencies are scaled by 1 ± this. For waveforms, `speed` shifts frequencies."""
    rooms: AudioCollectionSettings | None = None
    """Room impulse responses (RIRs) for reverberation."""
    noises: NoiseSettings | None = None
    """Noise recordings to add."""
    volume_db: float = Field(0, ge=0, le=60)
    """Volume perturbation: the gain is sampled from ± this. Per-utterance CMVN cancels it."""
    noise_snr_db: DecibelRange | None = (0, 26)
    """SNR range of synthetic stationary noise, relative to the utterance's mean level."""
    equalizer: NonNegativeFloat = 0.1
    """Scale of a random smooth frequency response added after CMVN, in standard deviations."""
    contrast: float = Field(0.15, ge=0, le=0.5)
    """Normalised features are scaled by 1 ± this."""
    frequency_masks: NonNegativeInt = 2
    """SpecAugment frequency masks per utterance."""
    frequency_mask_share: UnitFraction = 0.2
    """Maximum frequency mask width, as a fraction of the bins."""
    time_masks_per_s: NonNegativeFloat = 2
    """SpecAugment time masks per second."""
    time_mask_s: NonNegativeFloat = 0.12
    """Maximum time mask length."""

    def check_input(self, kind: str) -> None:
        """Raise if an enabled augmentation does not support stored features of this `kind`."""
        enabled = [name for name in ("rooms", "noises", "volume_db") if getattr(self, name)]
        if enabled and kind == "external":
            raise SonantError(
                f"augment.{enabled[0]} needs audio, but the corpus has precomputed features; remove it"
            )

    def list_files(self) -> list[Path]:
        """List every RIR and noise file. Raises, naming the file, if one is missing or unreadable."""
        files: list[Path] = []
        for collection in filter(None, (self.rooms, self.noises)):
            # Imported lazily: it loads the audio libraries.
            from sonant.augment.rir_noise_files import list_audio_files, require_readable

            files += map(require_readable, list_audio_files(collection.path))
        return files
