"""Fine-tuning defaults and CPU budgets for each family of pretrained models."""

from dataclasses import dataclass, field
from typing import Any

from sonant.models.encoder import Encoder


@dataclass(frozen=True)
class AdaptationPreset:
    cpu_parameter_budget: int = 30_000_000
    """With `frozen_layers: auto` on a CPU, the top layers that fit this parameter count are trained."""
    cpu_audio_budget_s: float = 10_000
    """With `steps: auto` too, the seconds of audio trained on for a one-hour corpus."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Overrides `COMMON_SETTINGS`."""
    augment: dict[str, Any] = field(default_factory=dict)
    """Overrides `COMMON_AUGMENT`."""
    unfrozen_rate_scale: float = 1
    """Learning rate multiplier when all layers are trained."""


# With `finetune.family_defaults`, the values of the keys that `finetune` and `finetune.augment` do not set.
COMMON_SETTINGS: dict[str, Any] = {
    "batch_s": 16,
    "gpu_batch_s": 64,
    "optimizer": "adamw",
    "learning_rate": 2e-4,
    "warmup_share": 0.1,
    "weight_decay": 0.01,
    "validations": 4,
    "average_best": 3,
}

COMMON_AUGMENT: dict[str, Any] = {
    "speed": 0.1,
    "time_warp_s": 0,
    "noise_snr_db": None,
    "equalizer": 0,
    "contrast": 0,
    "frequency_mask_share": 0.05,
    "time_masks_per_s": 0.2,
    "time_mask_s": 0.08,
}

# By `ModelFamily.config_key`. Other encoders get the default preset, which was chosen for wav2vec 2.0 Base.
PRESETS = {
    "parakeet": AdaptationPreset(
        cpu_parameter_budget=105_000_000,
        cpu_audio_budget_s=7200,
        settings={"learning_rate": 1e-4, "validations": 3, "average_best": 2},
        unfrozen_rate_scale=0.3,
    ),
    "whisper": AdaptationPreset(
        cpu_audio_budget_s=9000,
        settings={"batch_s": 24, "max_gradient_norm": 1, "validations": 3, "average_best": 2},
    ),
    "whisper_ctc": AdaptationPreset(
        cpu_audio_budget_s=30_000,
        settings={
            "batch_s": 20,
            "optimizer": "muon",
            "learning_rate": 3e-3,
            "warmup_share": 0.05,
            "weight_decay": 0.05,
            "validations": 10,
        },
        augment={"frequency_mask_share": 0.15, "time_masks_per_s": 1, "time_mask_s": 0.2},
        unfrozen_rate_scale=0.03,
    ),
}


def get_preset(encoder: Encoder) -> AdaptationPreset:
    return next((PRESETS[key] for key in encoder.get_config() if key in PRESETS), AdaptationPreset())
