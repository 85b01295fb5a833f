"""The base class of all settings."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

UnitFraction = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """Frozen and validated; an unknown key is an error. The docstring under a field documents it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this setting does not accept a boolean")
        return value
