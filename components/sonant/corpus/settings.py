"""Settings of the ingest stage."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from sonant.errors import SonantError
from sonant.text.languages import parse_language
from sonant.utils.settings import Settings

Split = Literal["train", "dev", "test"]
Column = Literal[
    "audio",
    "text",
    "id",
    "speaker",
    "start",
    "end",
    "duration",
    "channel",
    "split",
    "lang",
    "source_text",
    "source_lang",
]
MappedColumn = Literal["split", "lang", "channel"]
# The keys of `readers.registry.FORMATS`.
FormatName = Literal[
    "kaldi",
    "commonvoice",
    "sphinx",
    "aishell",
    "librispeech",
    "ljspeech",
    "lhotse",
    "labelstudio",
    "nemo",
    "wav2vec",
    "table",
    "parquet",
    "manifests",
    "audio",
    "text",
]


class Source(Settings):
    """A corpus: a manifest, directory or text file."""

    path: Path
    """The manifest, directory or text file. A relative path is relative to the project directory."""
    name: str | None = Field(None, min_length=1)
    """The source's name in tables and reports. Defaults to the basename of `path`."""
    format: FormatName | None = None
    """The corpus format (see docs/corpora.md). Detected from `path` by default."""
    lang: str = Field("en", min_length=1)
    """The text language of entries that do not specify one: a code, BCP 47 tag or name."""
    source_lang: str | None = Field(None, min_length=1)
    """The spoken language of translation entries that do not specify one."""
    split: Split | Literal["dev+test"] | None = None
    """Assigns the whole source to this split, overriding its own. `dev+test` halves it by speaker."""
    use: Literal["all", "audio", "text"] = "all"
    """Restricts a transcribed corpus to its audio (as untranscribed audio) or its text (as plain text)."""
    columns: dict[Column, str] = Field(default_factory=dict)
    """Maps fields to non-standard column names or JSON keys: `{audio: clip, text: said}`."""
    values: dict[MappedColumn, dict[str, str]] = Field(default_factory=dict)
    """Maps non-standard cell values: `{split: {blind: test, other: skip}, channel: {agent: left}}`."""
    metadata: list[str] = Field(default_factory=list)
    """Columns to keep as metadata only, even if their names suggest a field."""
    time_unit: Literal["s", "ms", "samples"] | PositiveFloat | None = None
    """The unit of time columns that name none (default `s`) or count frames. A number is in seconds."""

    @property
    def is_held_out(self) -> bool:
        return self.split not in (None, "train")

    @field_validator("format", mode="before")
    @classmethod
    def _validate_format(cls, name: object) -> object:
        if isinstance(name, str) and name not in get_args(FormatName):
            raise ValueError(f"choose one of {', '.join(get_args(FormatName))}")
        return name

    @field_validator("lang", "source_lang")
    @classmethod
    def _parse_language(cls, name: str | None) -> str | None:
        try:
            return name and parse_language(name)
        except SonantError as error:
            raise ValueError(str(error)) from error

    @field_validator("values", mode="before")
    @classmethod
    def _normalize_values(cls, values: object) -> object:
        """Cells are matched as case-folded strings, but YAML parses `1` and `true` as other types."""
        if not isinstance(values, dict) or not all(isinstance(pairs, dict) for pairs in values.values()):
            return values
        return {
            field: {str(old).casefold(): str(new) for old, new in pairs.items()}
            for field, pairs in values.items()
        }

    @model_validator(mode="after")
    def _validate_held_out_use(self) -> Self:
        if self.use != "all" and self.is_held_out:
            raise ValueError(f"split {self.split} requires both audio and text, but use is {self.use}")
        return self


class IngestSettings(Settings):
    """Corpus sources, validation limits and held-out fractions."""

    sources: list[Source] = Field(default_factory=list)
    """Transcribed corpora, untranscribed audio and plain text, in any combination."""
    dev_share: float = Field(0.1, gt=0, lt=0.5)
    """The fraction of training speakers held out as dev if no source provides a dev set."""
    test_share: float = Field(0.1, gt=0, lt=0.5)
    """The fraction of training speakers held out as test if no source provides a test set."""
    min_speakers: int = Field(5, ge=3)
    """A source with fewer speakers is split by recording instead of by speaker."""
    max_rejected_share: float = Field(0.1, ge=0, le=1)
    """Ingest fails if the fraction of invalid rows in any source exceeds this."""
    max_duration_s: float = Field(60.0, ge=1)
    """Longer audio is aligned with its transcript and cut into segments, or chunked if untranscribed."""
    align_model: str | None = Field(None, min_length=1)
    """The CTC model (directory or hub name) that aligns long audio. Unset: see docs/alignment.md."""
    max_characters_per_s: float = Field(35.0, gt=0)
    """A transcript with a higher character rate is rejected. A Chinese character counts as three."""
    deduplicate_text: bool = True
    """Skips a plain text line of 50 bytes or more that repeats an earlier line of its source."""
    text_sample_mb: float = Field(12.0, gt=0)
    """Megabytes of plain text sampled for the tokenizer, the formatting tagger and the text tasks."""

    def get_default_languages(self) -> dict[str, Any]:
        """The first source's `lang` and `source_lang`, for a corpus named on the command line."""
        return self.sources[0].model_dump(include={"lang", "source_lang"}) if self.sources else {}

    @field_validator("sources")
    @classmethod
    def _validate_unique_names(cls, sources: list[Source]) -> list[Source]:
        names = [source.name for source in sources if source.name]
        if duplicates := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"duplicate source name: {duplicates[0]}")
        return sources
