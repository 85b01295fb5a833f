"""Copies of torch modules that share tensor data with the original."""

import copy
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def copy_module(module: Module, share_parameters: bool) -> Module:
    """Copy the module tree but no tensor data. Unshared parameters can be frozen or cast separately."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    memo |= {id(p): p if share_parameters else nn.Parameter(p.data) for p in module.parameters()}
    return copy.deepcopy(module, memo)
