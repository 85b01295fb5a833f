"""Content hashes that identify a teacher. Does not import torch."""

from pathlib import Path

import xxhash

from sonant.audio.recording import compute_digest
from sonant.inference.model_loading import resolve_model_source
from sonant.models.checkpoints.files import CheckpointFiles


def hash_model_source(name: str) -> str:
    """Return the commit of a Hugging Face model, or the hash of a local or registered model's files."""
    with resolve_model_source(name) as source:
        return hash_files(source) if isinstance(source, Path) else str(CheckpointFiles(source).revision)


def hash_files(path: Path) -> str:
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return hash_values(*map(compute_digest, files))


def hash_values(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())
