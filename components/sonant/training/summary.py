"""How a model's weights were trained, stored in its directory for the stages after training."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt

from sonant.utils.settings import Settings

SUMMARY_FILE = "training.json"


class TrainingSummary(Settings):
    frozen_layers: NonNegativeInt = 0
    """Lower layers that were frozen, with the front end."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The fine-tuning settings, after `auto` and the family's defaults were resolved."""
    kept_start: bool = False
    """The trained weights were worse on dev, so these are the pretrained ones."""

    @classmethod
    def load(cls, model_directory: Path) -> Self:
        path = model_directory / SUMMARY_FILE
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def save(self, model_directory: Path) -> None:
        (model_directory / SUMMARY_FILE).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")
