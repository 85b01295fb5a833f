"""Validates the params, and writes per-stage fingerprints of the inputs and code that DVC cannot track."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from sonant.augment.settings import AugmentSettings
from sonant.corpus.source_fingerprint import fingerprint_files, fingerprint_sources
from sonant.errors import SonantError
from sonant.labeling.settings import FINETUNED_TEACHER
from sonant.labeling.versions import hash_model_source
from sonant.utils.console import log_message
from sonant_pipelines.integrations.mlflow.registry import CHALLENGER, is_registered
from sonant_pipelines.integrations.mlflow.tracking import get_external_tracking_uri
from sonant_pipelines.integrations.ray.cluster import get_cluster_address, get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code, hash_paths, hash_text
from sonant_pipelines.project.layout import Stage
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import (
    fingerprint_pretrained,
    get_checkpoint_version,
    require_outside_outputs,
)
from sonant_pipelines.project.upgrade import require_up_to_date
from sonant_pipelines.project.warm_start_plan import dump_training_sections


def run(params: Params) -> None:
    _check_preconditions(params)
    lexicons = {"files": hash_paths(params.label.list_files())}
    augmentation = _fingerprint_augmentation_files(params.finetune.augment, "finetune")
    # Self-training labels and scores with the tuned decoder, which has no phrases.
    decoding = params.tune.model_dump(exclude={"phrase_bonus"}) if params.selftrain.steps else {}
    sources, aligner = fingerprint_sources(params.ingest, layout.CACHE), params.ingest.align_model
    inputs: dict[str, dict[str, Any]] = {
        "align": sources | {"model": aligner and get_checkpoint_version(aligner, "ingest.align_model")},
        "ingest": sources,
        "warm_start": _fingerprint_warm_start(params),
        "label": lexicons | {"text_phonemes": params.needs_text_phonemes},
        "lm": lexicons | {"model": hash_paths(params.lm.list_files())},
        "pretrain": _fingerprint_augmentation_files(params.pretrain.augment, "pretrain"),
        "finetune": augmentation,
        "pseudo_label": decoding | _fingerprint_teachers(params),
        "selftrain": decoding | lexicons | augmentation,
        "evaluate": _fingerprint_general_test(params),
        "register": {
            "registry": hash_text(get_external_tracking_uri()),  # hashed, since it can contain a password
            "generation": _get_registry_generation(),
        },
    }
    pretrained = fingerprint_pretrained(params)
    layout.SCAN.mkdir(parents=True, exist_ok=True)
    for stage in set(Stage) - {Stage.scan}:
        fingerprint = {"code": hash_module_code(f"{__package__}.{stage}")} | inputs.get(stage, {})
        fingerprint |= pretrained.get(stage, {})
        (layout.SCAN / f"{stage}.json").write_text(json.dumps(fingerprint, indent=2) + "\n")


def _get_registry_generation() -> int:
    """A counter that makes `register` stale once, each time that its version is lost from the registry."""
    if not layout.REGISTERED.exists():
        return 0
    registered = json.loads(layout.REGISTERED.read_bytes())
    name, version, generation = registered["name"], registered["version"], registered.get("generation", 0)
    with suppress(SonantError):  # an unreachable MLflow must not prevent training
        if not is_registered(name, version):
            log_message(
                f"MLflow lacks version {version} of {name} or its {CHALLENGER}, so register will rerun."
            )
            return generation + 1
    return generation


def _fingerprint_teachers(params: Params) -> dict[str, Any]:
    if not params.selftrain.steps:
        return {}
    names = [name for name in params.pseudo_label.teachers if name != FINETUNED_TEACHER]
    for name in names:
        require_outside_outputs(name, "pseudo_label.teachers")
    return {"is_optional": params.selftrain.steps == "auto", "teachers": list(map(hash_model_source, names))}


def _fingerprint_warm_start(params: Params) -> dict[str, Any]:
    """Excludes the champion, so that a promotion alone retrains nothing."""
    if not params.warm_start.enabled:
        return {}
    settings = hash_text(json.dumps([dump_training_sections(params), params.registry.name]))
    return params.warm_start.model_dump() | {"training_settings": settings}


def _fingerprint_general_test(params: Params) -> dict[str, Any]:
    if not (source := params.evaluate.general_test):
        return {}
    settings = params.ingest.model_copy(update={"sources": (source,)})
    limits = settings.model_dump(include={"max_duration_s", "max_characters_per_s", "max_rejected_share"})
    return fingerprint_sources(settings, layout.CACHE / "general-test") | limits


def _fingerprint_augmentation_files(augment: AugmentSettings | None, stage: str) -> dict[str, Any]:
    files = augment.list_files() if augment else []
    return (
        {"augmentation": fingerprint_files(files, layout.CACHE / f"{stage}-augmentation.json")}
        if files
        else {}
    )


def _check_preconditions(params: Params) -> None:
    """Fail early on errors that would otherwise stop a later stage."""
    require_up_to_date(params)
    for section, files in {"label": params.label.list_files(), "lm": params.lm.list_files()}.items():
        if missing := [file for file in files if not file.is_file()]:
            raise SonantError(f"{section} in {layout.PARAMS} names a file that does not exist: {missing[0]}")
    if not params.encoder.start:
        params.encoder.check_input(params.featurize.kind)
        if params.finetune.heads.text_layers >= params.encoder.layers:
            raise SonantError("finetune.heads.text_layers must be less than encoder.layers")
    device = get_local_device(params.compute)
    has_nvidia_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")
    if device == "cuda" or (device == "auto" and has_nvidia_driver):
        from sonant.utils.device import select_device  # imports torch, which takes seconds

        select_device(device, 1 if get_cluster_address() else params.compute.workers)
