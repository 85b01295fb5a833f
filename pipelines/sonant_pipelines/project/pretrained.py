"""Validates and fingerprints the pretrained checkpoints in `encoder.start` and `pretrain.teacher`."""

import json
from pathlib import Path
from typing import Any

from sonant.errors import SonantError
from sonant.features.settings import FeatureSettings
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.pretrained.requirements import resolve_feature_settings
from sonant.models.registry import get_family
from sonant.models.settings import EncoderSettings
from sonant.utils.atomic_write import write_text_atomic
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code, hash_paths, hash_text
from sonant_pipelines.project.params import Params

_OUTPUT_DIRECTORIES = (layout.MODEL.parent, layout.METRICS.parent, layout.CACHE)


def fingerprint_pretrained(params: Params) -> dict[str, dict[str, Any]]:
    """Return fingerprint entries by stage. Downloads a hub model now, to fail early."""
    settings, entries = resolve_encoder_settings(params), dict[str, dict[str, Any]]()
    if start := params.encoder.start:
        version = get_checkpoint_version(start, "encoder.start")
        _check_loadable(start, settings, version)
        entry = {"start": version, "head": settings.head, "language": settings.language}
        entries = dict.fromkeys(
            ("align", "warm_start", "label", "pretrain", "finetune", "tune", "evaluate"), entry
        )
    if teacher := params.pretrain.active_teacher:
        entry = {
            "teacher": get_checkpoint_version(teacher, "pretrain.teacher"),
            "language": settings.language,
        }
        if not (files := CheckpointFiles(teacher)).is_sonant:
            get_family(files)  # raises for an unsupported architecture
            files.get_weight_paths()
        entries["pretrain"] = entries.get("pretrain", {}) | entry
    if entries:
        entries["featurize"] = {"features": resolve_project_features(params).model_dump(mode="json")}
    return entries


def resolve_project_features(params: Params) -> FeatureSettings:
    return resolve_feature_settings(params.encoder.start, params.featurize, params.pretrain.active_teacher)


def pin_checkpoint(start: str) -> tuple[str, str]:
    """Identify what `scan` found at `start`: (`owner/name@commit`, "") or (directory, content hash)."""
    version = json.loads((layout.SCAN / "finetune.json").read_bytes())["start"]
    repository = CheckpointFiles(start).repository
    return (f"{repository}@{version}", "") if repository else (start, version)


def resolve_pinned_checkpoint(start: str, content_hash: str | None) -> Path | str:
    """Return the `Recognizer.load` argument for a `pin_checkpoint` result, or raise if it is unavailable."""
    directory = Path(start).expanduser()
    if content_hash and _hash_checkpoint_directory(directory) != content_hash:
        raise SonantError(f"the directory {start} was changed or deleted after training")
    return start if CheckpointFiles(start).repository else directory.absolute()


def resolve_encoder_settings(params: Params) -> EncoderSettings:
    """Return `params.encoder` with an absolute `start`, and the corpus language as the default `language`."""
    sources = (source for source in params.ingest.sources if source.split != "test")
    languages = {source.lang for source in sources if source.use != "text"}
    language = params.encoder.language or (languages.pop() if len(languages) == 1 else None)
    start = resolve_pretrained_path(params.encoder.start)
    return params.encoder.model_copy(update={"start": start, "language": language})


def resolve_pretrained_path(start: str | None) -> str | None:
    """Make a local path absolute, since workers may have another working directory."""
    directory = Path(start or "").expanduser()
    return str(directory.absolute()) if start and directory.is_dir() else start


def _hash_checkpoint_directory(directory: Path) -> str:
    patterns = "*.json", "*.safetensors", "*.bin", "merges.txt", "tokens/*", "phones/*", "targets/*", "lm/*"
    return hash_paths(path for pattern in patterns for path in sorted(directory.glob(pattern)))


def _check_loadable(start: str, settings: EncoderSettings, version: str) -> None:
    """Load the checkpoint, unless this `version` loaded with these `settings` and code in the last scan."""
    key = hash_text(f"{version} {settings} {hash_module_code('sonant.models.pretrained.loading')}")
    if not layout.CHECKED_START.is_file() or layout.CHECKED_START.read_text() != key:
        from sonant.models.pretrained.loading import load_pretrained  # imports torch, which takes seconds

        load_pretrained(start, settings)
        write_text_atomic(layout.CHECKED_START, key)


def require_outside_outputs(name: str, key: str) -> None:
    """`name` is the value of the param `key`."""
    directory = Path(name).expanduser().resolve()
    for output in _OUTPUT_DIRECTORIES:
        if directory.is_relative_to(output.resolve()):
            raise SonantError(
                f"{key} is {name}, but the contents of {output}/ are deleted when stages rerun. "
                f"Copy that directory elsewhere, and set {key} to the copy."
            )


def get_checkpoint_version(name: str, key: str) -> str:
    """Return the commit or content hash of the checkpoint `name`, which is the value of the param `key`."""
    require_outside_outputs(name, key)
    files = CheckpointFiles(name)
    return files.revision or _hash_checkpoint_directory(files.directory)
