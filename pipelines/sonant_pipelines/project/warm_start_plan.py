"""The output of the `warm_start` stage: the version that training continues from, and what is new since."""

from typing import Any, Self

from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.warm_start_settings import WarmFinetuneSettings
from sonant.training.summary import TrainingSummary
from sonant.utils.settings import Settings
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params

_TRAINING_SECTIONS = {
    "seed",
    "label",
    "featurize",
    "encoder",
    "pretrain",
    "finetune",
    "pseudo_label",
    "selftrain",
}


class WarmStartPlan(Settings):
    """The defaults mean a full run, whatever its reason, so that a change of reason retrains nothing."""

    version: int | None = None
    new_ids: tuple[str, ...] = ()
    """The training utterances whose audio or transcript `version` was not trained on."""
    new_audio_count: int = 0
    """New segments, transcribed or not; 0 without self-training, which is their only other use."""
    steps_scale: float = 1
    rate_scale: float = 1

    @classmethod
    def load(cls) -> Self:
        path = layout.WARM_START_PLAN
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def save(self) -> None:
        layout.WARM_START_PLAN.write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    @property
    def keeps_weights(self) -> bool:
        """Whether no new data can be trained on."""
        return bool(self.version) and not (self.new_ids or self.new_audio_count)

    def scale_settings(self, settings: FinetuneSettings) -> FinetuneSettings:
        if not self.version:
            return settings
        frozen_layers = TrainingSummary.load(layout.WARM_START_MODEL).frozen_layers
        return WarmFinetuneSettings.from_full_run(settings, self.steps_scale, self.rate_scale, frozen_layers)


def dump_training_sections(params: Params) -> dict[str, Any]:
    """Dump the sections that determine the weights."""
    return params.model_dump(mode="json", include=_TRAINING_SECTIONS)
