"""Reads the tensors of a Hugging Face checkpoint, and assigns them to modules without copies."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from sonant.errors import SonantError
from sonant.models.checkpoints.files import CheckpointFiles


def read_checkpoint_tensors(files: CheckpointFiles) -> dict[str, Tensor]:
    """The tensors are memory-mapped, so only those in use are read."""
    return {name: x for path in files.get_weight_paths() for name, x in read_tensors(path).items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a pickle with the unpickler that builds only tensors and containers."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Files from before torch 1.6 are not zip archives, and cannot be memory-mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise SonantError(
            f"{path} is corrupt, or holds objects other than tensors, which could run code; it was not loaded"
        ) from error
    except (OSError, EOFError, LookupError, ValueError, RuntimeError, SafetensorError) as error:
        raise SonantError(f"the weights in {path} are corrupt: {error}") from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise SonantError(f"{path} is not a state dict of tensors")
    return tensors


def rename_keys(tensors: dict[str, Tensor], renames: dict[str, str]) -> dict[str, Tensor]:
    """Apply each regular expression substitution of `renames` to the keys, in order."""
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def assign_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give `module` each tensor that it names. Only a tensor of another dtype or layout is copied."""
    state = {name: tensors[name].to(x.dtype).contiguous() for name, x in module.state_dict().items()}
    module.load_state_dict(state, assign=True)


@contextmanager
def report_weight_mismatch(files: CheckpointFiles) -> Iterator[None]:
    """Convert the errors of building a module from `files` and assigning its weights to `SonantError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise SonantError(f"the weights of {files.source} do not match its config.json: {error}") from error
