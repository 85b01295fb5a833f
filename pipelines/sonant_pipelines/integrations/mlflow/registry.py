"""Uploads model directories to the MLflow registry, and downloads them."""

import json
import re
import shutil
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import sonant
from sonant.errors import SonantError
from sonant_pipelines.integrations.mlflow import embedded_store
from sonant_pipelines.integrations.mlflow.tracking import connect_mlflow, get_external_tracking_uri
from sonant_pipelines.project import layout
from sonant_pipelines.project.fingerprints import hash_module_code, hash_paths

CHALLENGER, CHAMPION = "challenger", "champion"

MODEL_HASH_TAG = "sonant.model_hash"

SERVING_CODE = Path(__file__).with_name("pyfunc_model.py")

# A version bundles the `sonant` package, so these are its only serving dependencies.
SERVING_PACKAGES = [
    "av",
    "langcodes",
    "language-data",
    "numba",
    "numpy",
    "pandas",
    "pyarrow",
    "pydantic",
    "rapidfuzz",
    "regex",
    "rich",
    "safetensors",
    "sentencepiece",
    "soundfile",
    "soxr",
    "threadpoolctl",
    "torch",
    "torchaudio",
    "xxhash",
]


# The keys of `config.json` for the encoders that Sonant implements itself. Other families need transformers.
_NATIVE_ENCODER_KEYS = {"encoder", "hub"}

FAMILY_PACKAGES = ["tokenizers", "transformers"]

# For voice activity detection. Only exports, which are never registered, run on CTranslate2.
ENCODER_DECODER_PACKAGES = ["onnxruntime", "silero-vad"]


class Lineage(NamedTuple):
    tags: dict[str, object]
    model_card: str
    """In Markdown."""
    files: list[Path]
    origin_tags: dict[str, str]
    """Set only on a new version, since a later run that yields the same model is not its origin."""


def register_model(model_directory: Path, name: str, run_id: str, lineage: Lineage) -> int:
    """Point `challenger` at the version with this model, creating the version if none exists."""
    # The hash includes the serving code, so a change to decoding creates a new version.
    model_hash = hash_paths([model_directory], salt=hash_module_code(f"{__package__}.{SERVING_CODE.stem}"))
    with connect_mlflow() as mlflow:
        client = mlflow.MlflowClient()
        version = _find_version(mlflow, name, model_hash)
        if version is None:
            if not client.search_registered_models(f"name = '{name}'"):
                client.create_registered_model(name)
            model = _log_model(mlflow, model_directory, lineage.files, run_id)
            version = client.create_model_version(
                name,
                model.model_uri,
                run_id,
                lineage.origin_tags | {MODEL_HASH_TAG: model_hash},
                model_id=model.model_id,
            ).version
        # The same model may since have been scored on other data.
        for key, value in lineage.tags.items():
            client.set_model_version_tag(name, version, key, value)
        client.update_model_version(name, version, lineage.model_card)
        client.set_registered_model_alias(name, CHALLENGER, version)
        return int(version)


def is_registered(name: str, version: int) -> bool:
    """Whether `version` and its artifacts still exist, and the model has a `challenger` alias."""
    with connect_mlflow() as mlflow:
        client = mlflow.MlflowClient()
        return (
            version in list_versions(client, name)
            and CHALLENGER in client.get_registered_model(name).aliases
            and _has_artifacts(mlflow, name, str(version))
        )


def list_serving_requirements(model_directory: Path) -> list[str]:
    """Pin the installed versions, without local labels such as `+cu126`, which PyPI does not serve."""
    config, packages = json.loads((model_directory / "config.json").read_bytes()), [*SERVING_PACKAGES]
    if _NATIVE_ENCODER_KEYS.isdisjoint(config):
        packages += FAMILY_PACKAGES
    if config["kind"] == "encoder_decoder":
        packages += ENCODER_DECODER_PACKAGES
    return [f"{package}=={metadata.version(package).partition('+')[0]}" for package in packages]


def download_model(model_uri: str, destination: Path) -> Path:
    """Download `models:/NAME@ALIAS` or `models:/NAME/VERSION` and return its model directory.

    The version's bundled code is never run. Its lineage files are siblings of the returned directory.
    """
    require_version(model_uri)
    with connect_mlflow() as mlflow:
        package = mlflow.artifacts.download_artifacts(model_uri, dst_path=str(destination))
    model_directory = Path(package) / "artifacts" / layout.MODEL.name
    if not model_directory.is_dir():
        raise SonantError(
            f"{model_uri} has no Sonant model directory: its artifacts are missing or of another type"
        )
    return model_directory


def has_registry() -> bool:
    return bool(get_external_tracking_uri()) or embedded_store.get_database_path().exists()


def require_registry(model_reference: str) -> None:
    if not has_registry():
        remedy = (
            "Run `dvc repro` first"
            if layout.PARAMS.exists()
            else "Go to a project, or set MLFLOW_TRACKING_URI"
        )
        raise SonantError(f"there is no registry here for {model_reference}. {remedy}.")


def require_version(model_uri: str) -> None:
    """Raise, listing the available aliases and versions, if `model_uri` refers to a missing one."""
    require_registry(model_uri)
    if not (match := re.fullmatch(r"models:/([\w.-]+)(?:@(\w+)|/(\d+))", model_uri)):
        return
    name, alias, number = match.groups()
    with connect_mlflow() as mlflow:
        client = mlflow.MlflowClient()
        aliases, versions = client.get_registered_model(name).aliases, list_versions(client, name)
    if alias not in {*aliases, "latest"} and not (number and int(number) in versions):
        known = ", ".join([*(f"@{alias}" for alias in aliases), *map(str, versions[-5:])])
        hint = " `sonant promote` sets this alias." if alias == CHAMPION else ""
        raise SonantError(f"there is no {model_uri}. {name} has {known or 'no versions'}.{hint}")


def list_versions(client: Any, name: str) -> list[int]:
    return sorted(int(entry.version) for entry in client.search_model_versions(f"name = '{name}'"))


def _find_version(mlflow: ModuleType, name: str, model_hash: str) -> str | None:
    """Return a version with `model_hash` whose artifacts still exist."""
    query = f"name = '{name}' and tags.`{MODEL_HASH_TAG}` = '{model_hash}'"
    versions = (entry.version for entry in mlflow.MlflowClient().search_model_versions(query))
    return next((version for version in versions if _has_artifacts(mlflow, name, version)), None)


def _has_artifacts(mlflow: ModuleType, name: str, version: str) -> bool:
    uri = mlflow.MlflowClient().get_model_version_download_uri(name, version)
    return bool(mlflow.artifacts.list_artifacts(uri))


def _log_model(mlflow: ModuleType, model_directory: Path, files: list[Path], run_id: str) -> Any:
    schema, column = mlflow.types.Schema, mlflow.types.ColSpec
    signature = mlflow.models.ModelSignature(schema([column("binary", "audio")]), schema([column("string")]))
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        # MLflow warns that it cannot infer a signature from the type hints, although one is passed.
        warnings.catch_warnings(action="ignore"),
        mlflow.start_run(run_id),
    ):
        # DVC outputs may be read-only links into its cache, and MLflow rejects symlinks.
        shutil.copytree(
            model_directory, Path(temp_directory, layout.MODEL.name), copy_function=shutil.copyfile
        )
        for file in files:
            shutil.copyfile(file, Path(temp_directory, file.name))
        return mlflow.pyfunc.log_model(
            name="model",
            python_model=str(SERVING_CODE),
            artifacts={path.name: str(path) for path in Path(temp_directory).iterdir()},
            code_paths=list(sonant.__path__),
            pip_requirements=list_serving_requirements(model_directory),
            signature=signature,
        )
