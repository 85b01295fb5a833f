"""Hashes of files, and of the code that a module depends on."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import xxhash

import sonant
import sonant_pipelines

_PACKAGES = {package.__name__: Path(package.__path__[0]) for package in (sonant, sonant_pipelines)}

# `params` imports every stage's settings; the others handle only logging, checkpoint paths and placement.
_EXCLUDED_MODULES = {
    "sonant.utils.console",
    "sonant_pipelines.project.checkpoints",
    "sonant_pipelines.project.params",
    *(f"sonant_pipelines.integrations.{name}" for name in ("ray.cluster", "ray.train", "mlflow.tracking")),
}

# These reach the model registry for a checkpoint's feature type and tokenizer, but never build a network.
_DATA_STAGES = {f"sonant_pipelines.stages.{name}" for name in ("ingest", "label", "featurize")}


def hash_paths(paths: Iterable[Path], salt: str = "", excluded_suffix: str | None = None) -> str:
    """Hash file contents and the relative paths inside directories, independent of their location."""
    hasher = xxhash.xxh3_128(salt.encode())
    for path in paths:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            hasher.update(f"{file.relative_to(path)} {file.stat().st_size}".encode())
            if file.suffix != excluded_suffix:
                with file.open("rb") as stream:
                    hashlib.file_digest(stream, lambda: hasher)
    return hasher.hexdigest()


def hash_text(text: str) -> str:
    return hash_paths([], salt=text)


def hash_module_code(module: str) -> str:
    """Hash `module`, its transitive imports within Sonant, and the `data` directories beside them."""
    files = [_get_source_path(name) for name in sorted(find_transitive_imports(module))]
    data = sorted({file.with_name("data") for file in files})
    return hash_paths([*files, *filter(Path.is_dir, data)])


@cache
def hash_release() -> str:
    """Hash all of Sonant's source files."""
    return hash_paths(sorted(file for package in _PACKAGES.values() for file in package.rglob("*.py")))


def find_transitive_imports(module: str) -> set[str]:
    visited, pending = set(), [module]
    while pending:
        name = pending.pop()
        if name not in visited and not (module in _DATA_STAGES and _is_network_module(name)):
            visited.add(name)
            pending += _find_direct_imports(name)
    return visited


@cache
def _is_network_module(module: str) -> bool:
    """Whether `module` is in `sonant.models` and imports torch."""
    if not module.startswith("sonant.models."):
        return False
    return "torch" in _iter_imported_names(ast.parse(_get_source_path(module).read_bytes()))


@cache
def _find_direct_imports(module: str) -> list[str]:
    names = set(_iter_imported_names(ast.parse(_get_source_path(module).read_bytes()))) - _EXCLUDED_MODULES
    return [
        name for name in names if name.partition(".")[0] in _PACKAGES and _get_source_path(name).is_file()
    ]


def _iter_imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield f"{node.module}"
            for alias in node.names:
                yield f"{node.module}.{alias.name}"
                yield from _find_reexported_modules(f"{node.module}", alias.name)


def _find_reexported_modules(package: str, name: str) -> list[str]:
    """The modules from which the `__init__` of `package` imports `name`, as for `sonant.Recognizer`."""
    if package.partition(".")[0] not in _PACKAGES:
        return []
    init_path = _get_source_path(f"{package}.__init__")
    nodes = ast.walk(ast.parse(init_path.read_bytes())) if init_path.is_file() else ()
    return [
        f"{node.module}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names)
    ]


def _get_source_path(module: str) -> Path:
    """For a package this path does not exist, so `__init__` files are not hashed."""
    package, *parts = module.split(".")
    return Path(f"{_PACKAGES[package].joinpath(*parts)}.py")
