"""The schema of `params.yaml`."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args
from zoneinfo import available_timezones

from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from sonant.corpus.settings import IngestSettings
from sonant.dataset.settings import LabelSettings
from sonant.errors import SonantError
from sonant.evaluation.settings import EvaluateSettings, PromoteSettings, TuneSettings
from sonant.features.settings import FeatureSettings
from sonant.labeling.settings import PseudoLabelSettings
from sonant.lm.settings import LanguageModelSettings
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_settings import FinetuneSettings, SelftrainSettings
from sonant.objectives.phases import TASK_DATA_KINDS
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.objectives.warm_start_settings import WarmStartSettings
from sonant.training.settings import ComputeSettings
from sonant.utils.settings import Settings
from sonant_pipelines.project import layout


class RegistrySettings(Settings):
    name: str = Field("sonant", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """Name of the registered model and of its experiment in MLflow."""


class ScheduleSettings(Settings):
    cron: str | None = "0 2 * * *"
    """Cron schedule of `sonant up`: minute, hour, day, month, weekday. `null`: manual runs only."""
    timezone: str | None = None
    """IANA time zone, such as `Europe/Oslo`. Unset: the system time zone."""

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        if name is not None and name not in available_timezones():
            raise ValueError("unknown time zone; use an IANA name such as Europe/Oslo")
        return name


class Params(Settings):
    seed: int = Field(0, ge=0, lt=2**32)
    """Random seed for weight initialisation, batch sampling and augmentation."""
    ingest: IngestSettings = IngestSettings()
    label: LabelSettings = LabelSettings()
    lm: LanguageModelSettings = LanguageModelSettings()
    featurize: FeatureSettings = FeatureSettings()
    encoder: EncoderSettings = EncoderSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    pseudo_label: PseudoLabelSettings = PseudoLabelSettings()
    selftrain: SelftrainSettings = SelftrainSettings()
    tune: TuneSettings = TuneSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    registry: RegistrySettings = RegistrySettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    promote: PromoteSettings = PromoteSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    compute: ComputeSettings = ComputeSettings()

    @property
    def needs_text_phonemes(self) -> bool:
        """Whether a fine-tuning task trains on the plain text's phonemes."""
        return any(TASK_DATA_KINDS[name] == "text" for name in self.finetune.tasks)

    def dump_tracked_sections(self) -> dict[str, Any]:
        """Dump the sections that DVC tracks. Of the others, only `warm_start` affects a stage."""
        return self.model_dump(mode="json", exclude={"warm_start", "promote", "schedule", "compute"})


def read_yaml(path: Path) -> Any:
    """Parse YAML 1.2, as DVC does: `1e-3` is a number, `no` is a string, and duplicate keys are errors."""
    try:
        return YAML(typ="safe").load(path)
    except FileNotFoundError as error:
        raise SonantError(
            f"there is no {path} here. Run this in a project, which `sonant init` creates."
        ) from error
    except YAMLError as error:
        raise SonantError(f"{path} is not valid YAML: {error}") from error


def load_params(path: Path = layout.PARAMS) -> Params:
    return validate_params(read_yaml(path), str(path))


def validate_params(values: Any, origin: str) -> Params:
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        messages = map(_format_validation_error, error.errors())
        raise SonantError("\n  ".join([f"{origin} is not valid:", *messages])) from error


def _format_validation_error(details: ErrorDetails) -> str:
    # For a union type, pydantic appends the member type's name to the location.
    key = re.sub(r"\.(constrained-\w+|\w+\[.*)$", "", ".".join(map(str, details["loc"]))) or "the file"
    if details["type"] == "extra_forbidden":
        *parents, name = details["loc"]
        known = list(_get_section_class(parents).model_fields)
        matches = get_close_matches(str(name), known, n=1)
        return f"{key}: unknown key; " + (
            f"did you mean {matches[0]}?" if matches else f"use {', '.join(known)}"
        )
    value_note = "" if isinstance(details["input"], dict | list) else f" (it is {details['input']!r})"
    return f"{key}: {details['msg'].removeprefix('Value error, ')}{value_note}"


def find_settings_class(annotation: Any) -> type[BaseModel] | None:
    """Return the settings class in `annotation`, unwrapping optional, list and mapping types."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_settings_class, get_args(annotation))), None)


def _get_section_class(location: list[int | str]) -> type[BaseModel]:
    section: type[BaseModel] = Params
    for part in location:  # a field name, list index or mapping key
        if field := section.model_fields.get(str(part)):
            section = find_settings_class(field.annotation) or section
    return section
