"""Resolves a directory, a registry URI or a Hugging Face Hub name to a model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.models.asr_model import AsrModel


Device = Literal["auto", "cpu", "cuda"]

Precision = Literal["auto", "float32", "bfloat16", "int8"]


# A registry plugs in as the entry point `models` of this group, so the library does not import it.
REGISTRY_ENTRY_POINT_GROUP = "sonant.addresses"


@contextmanager
def resolve_model_source(source: str | Path) -> Iterator[Path | str]:
    """Yield an existing path or a Hub name. A model downloaded from a registry is deleted on exit."""
    if str(source).startswith("models:/"):
        from importlib.metadata import entry_points

        for registry in entry_points(group=REGISTRY_ENTRY_POINT_GROUP, name="models"):
            with tempfile.TemporaryDirectory() as directory:
                yield registry.load()(str(source), Path(directory))
            return
        raise SonantError(f"{source} requires Sonant's pipeline package, which is not installed")
    path = Path(source).expanduser()
    if path.exists():
        yield path
    elif isinstance(source, str) and _may_be_hub_name(source):
        yield source
    else:
        raise SonantError(
            f"there is no model directory {source}. Pass a directory, a registry URI such as "
            "models:/NAME@champion, or a Hugging Face name such as owner/model@main."
        )


def load_resolved_model(source: Path | str, language: str | None = None) -> "AsrModel":
    from sonant.models.checkpoints.files import CheckpointFiles
    from sonant.models.pretrained.loading import load_hub_model
    from sonant.models.serialization import CONFIG_FILE, load_model

    if isinstance(source, Path) and (
        not (source / CONFIG_FILE).is_file() or CheckpointFiles(source).is_sonant
    ):
        return load_model(source)
    return load_hub_model(source, language)


def _may_be_hub_name(source: str) -> bool:
    """Reject names that look like paths, so that a mistyped path is not sent to the Hub."""
    owner, _, name = source.partition("/")
    is_path = owner in ("", "~", "artifacts") or Path(owner).is_dir() or "/" in name or name.endswith(".onnx")
    return bool(name) and ("@" in name or not is_path)
