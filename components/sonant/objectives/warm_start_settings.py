"""Settings for continuing from a trained model on new and replayed data."""

import math
from typing import Any, Self

from pydantic import Field, PositiveInt

from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.utils.settings import Settings

MAX_VALIDATIONS = 3

MIN_WARMUP_FRACTION = 0.1


class WarmStartSettings(Settings):
    enabled: bool = False
    """Continue from the champion on new and replayed data, instead of training from the beginning."""
    version: PositiveInt | None = None
    """The registered version to continue from, to reproduce a run. Unset: the champion."""
    steps_share: float = Field(0.15, gt=0, le=1)
    """Minimum fraction of a full run's steps. The fraction is at least twice that of the new audio."""
    rate_scale: float = Field(0.3, gt=0, le=1)
    """Multiplier of a full run's learning rate."""


class WarmFinetuneSettings(FinetuneSettings):
    """A full run's settings, with multipliers that apply after `auto` and family defaults are resolved."""

    steps_scale: float
    rate_scale: float

    @classmethod
    def from_full_run(
        cls, settings: FinetuneSettings, steps_scale: float, rate_scale: float, frozen_layers: int
    ) -> "WarmFinetuneSettings":
        """`frozen_layers` is that of the initial model; keeping it keeps the frozen-layer cache valid."""
        changes: dict[str, Any] = {"phases": settings.phases[-1:], "freeze_steps": 0}
        if frozen_layers and settings.frozen_layers == "auto":
            changes["frozen_layers"] = frozen_layers
        fields = {name: getattr(settings, name) for name in settings.model_fields_set} | changes
        return cls.model_construct(**fields, steps_scale=steps_scale, rate_scale=rate_scale)

    def shorten_schedule(self, full_steps: int) -> Self:
        changes = {
            "steps": math.ceil(full_steps * self.steps_scale),
            "learning_rate": self.learning_rate * self.rate_scale,
            "warmup_share": max(self.warmup_share, MIN_WARMUP_FRACTION),
            "validations": min(self.validations, MAX_VALIDATIONS),
        }
        return self.model_copy(update=changes)
