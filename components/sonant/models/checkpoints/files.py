"""Access to checkpoint files in a directory or on the Hugging Face Hub."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sonant.errors import SonantError
from sonant.models.settings import StartRecord

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")

_FRONT_MATTER = re.compile(r"\s*---\n(.*?\n)---", re.DOTALL)

# A YAML scalar, or the first item of a list.
_LICENCE = re.compile(r"^license(?:_name)?:(?:\s*-)?[ \[\"']*(\w[\w.+-]*)", re.MULTILINE)


class CheckpointConfig(BaseModel):
    """The keys of a Hugging Face configuration that Sonant reads. `Literal` rejects unsupported variants."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())


Config = TypeVar("Config", bound=CheckpointConfig)


class CheckpointFiles:
    """`source` is a directory or `owner/name[@revision]`. Cached files need no network access."""

    def __init__(self, source: str | Path) -> None:
        self.source, self.directory = str(source), Path(source).expanduser()
        self.repository = self.revision = None
        if not self.directory.is_dir():
            if not (match := HUB_NAME.fullmatch(self.source)):
                raise SonantError(f"{source} is neither a directory nor a Hugging Face name (owner/model)")
            self.repository, self.revision = match["repository"], match["revision"]
        config = self.find_file("config.json")
        if not config:
            raise SonantError(f"{source} is not a model: it has no config.json")
        if self.repository:
            # The cache directory is named after the commit. Pin it for all other files.
            self.revision = config.parent.name

    @property
    def is_sonant(self) -> bool:
        """Whether the checkpoint is in Sonant's format."""
        return not self.repository and "format_version" in self.read_json("config.json")

    def find_file(self, name: str) -> Path | None:
        if self.repository:
            return self._download_file(self.repository, name)
        return self.directory / name if (self.directory / name).is_file() else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns an empty dict if the file does not exist."""
        path = self.find_file(name)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (OSError, ValueError, TypeError) as error:
            raise SonantError(f"cannot read {name} of {self.source}: {error}") from error

    def read_preprocessor_config(self) -> dict[str, Any]:
        standalone = self.read_json("preprocessor_config.json")
        return standalone or self.read_json("processor_config.json").get("feature_extractor", {})

    def parse_config(self, config_class: type[Config], values: dict[str, Any]) -> Config:
        try:
            return config_class.model_validate(values)
        except ValidationError as error:
            detail = error.errors()[0]
            field = "".join(f"{key} is {values.get(str(key))!r}. " for key in detail["loc"][:1])
            reason = detail["msg"].removeprefix("Value error, ")
            raise SonantError(f"Sonant cannot run {self.source}: {field}{reason}") from error

    def read_start_record(self) -> StartRecord:
        """A local checkpoint is recorded by its directory name, since its path may be private."""
        card = ""
        with suppress(SonantError, OSError):  # an offline cache may lack the model card
            card = path.read_text("utf-8-sig", "replace") if (path := self.find_file("README.md")) else ""
        header = _FRONT_MATTER.match(card)
        licences = _LICENCE.findall(header[1] if header else "")
        licence = next((name for name in licences if name != "other"), None)
        name = self.repository or self.directory.resolve().name
        return StartRecord(name=name, revision=self.revision, licence=licence)

    def get_weight_paths(self) -> list[Path]:
        """Return the weight file or its shards. Safetensors are preferred to pickles."""
        for name in "model.safetensors", "pytorch_model.bin":
            if unsharded := self.find_file(name):
                return [unsharded]
            if shards := sorted(set(self.read_json(f"{name}.index.json").get("weight_map", {}).values())):
                return [self._require_shard(shard) for shard in shards]
        raise SonantError(f"{self.source} has neither model.safetensors nor pytorch_model.bin")

    def _require_shard(self, name: str) -> Path:
        if not (path := self.find_file(Path(name).name)):
            raise SonantError(f"{self.source} is missing the weight shard {name}")
        return path

    def _download_file(self, repository: str, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            cached = hub.try_to_load_from_cache(repository, name, revision=self.revision)
            if cached is not None:  # a path, or the sentinel for a file known not to exist
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(repository, name, revision=self.revision))
        except Exception as error:  # huggingface_hub and its HTTP client have no narrower common base
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            raise SonantError(
                f"{self.source} is not a directory, and its {name} cannot be downloaded from Hugging Face: "
                + " ".join(str(error).split())
            ) from error
