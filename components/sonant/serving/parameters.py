"""The request parameters of the transcription and streaming routes."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sonant.audio.constants import SAMPLE_RATE
from sonant.serving.errors import convert_validation_error, make_parameter_error

MAX_KEYWORDS = 1000

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]


class DecodingParameters(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = ""
    """Any name selects the served model."""
    language: str | None = Field(None, max_length=80)
    keywords: tuple[str, ...] = Field((), max_length=MAX_KEYWORDS)
    readable: bool | Literal["auto"] = "auto"
    """`auto` gives readable text if the model can."""

    @classmethod
    def parse(cls, fields: Iterable[tuple[str, Any]]) -> Self:
        """Parse form or query fields. A list is a repeated field, with or without `[]`. Empty means unset."""
        grouped: dict[str, list[Any]] = {}
        for name, value in fields:
            if name != "file" and value != "":
                grouped.setdefault(name.removesuffix("[]"), []).append(value)
        list_names = {name for name, field in cls.model_fields.items() if field.default == ()}
        values = {name: x if name in list_names or len(x) > 1 else x[0] for name, x in grouped.items()}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise convert_validation_error(error) from error


class StreamParameters(DecodingParameters):
    sample_rate: int = Field(SAMPLE_RATE, ge=8000, le=192_000)
    readable: bool | Literal["auto"] = False


class TranscriptionParameters(DecodingParameters):
    response_format: ResponseFormat = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    stream: bool = False
    temperature: float = 0
    chunking_strategy: Literal["auto"] = "auto"

    def model_post_init(self, context: object) -> None:
        if self.temperature != 0:
            raise make_parameter_error("temperature", "decoding is deterministic, so only 0 is supported")
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise make_parameter_error("timestamp_granularities", "requires response_format=verbose_json")
        if self.stream and self.response_format not in ("json", "text"):
            raise make_parameter_error("stream", "requires response_format=json or text")
