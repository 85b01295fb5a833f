"""Compilation and activation checkpointing of a network's repeated blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

DYNAMO_OPTIONS = {
    # Layers of one class share a cache, with an entry per combination of mode, `requires_grad` and dtype.
    "recompile_limit": 32,
    # Each block is already its own graph, so DDP need not split graphs to overlap its reduction.
    "optimize_ddp": False,
    # FlexAttention cannot trace symbolic floats.
    "specialize_float": True,
}


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of every `ModuleList` named `layers`, as Sonant and transformers both name them."""
    return [
        block
        for name, child in module.named_modules()
        if isinstance(child, nn.ModuleList) and name.rpartition(".")[2] == "layers"
        for block in child
    ]


class BlockExecutor:
    """Changes how blocks run within `override_forward` only, so validation and saving see plain modules."""

    def __init__(self, module: nn.Module, is_compiled: bool, checkpoints_activations: bool) -> None:
        self.is_compiled, self.checkpoints_activations = is_compiled, checkpoints_activations
        self.blocks = find_blocks(module)
        # With dynamic shapes, one graph serves all batch sizes and lengths.
        self._compiled = {
            block: torch.compile(block.forward, dynamic=True) for block in self.blocks if is_compiled
        }

    @contextmanager
    def override_forward(self, suppress_errors: bool = False) -> Iterator[None]:
        """With `suppress_errors`, torch runs a block that fails to compile eagerly, and logs a warning."""
        with ExitStack() as stack:
            if self.is_compiled:
                stack.enter_context(
                    torch._dynamo.config.patch(DYNAMO_OPTIONS | {"suppress_errors": suppress_errors})
                )
            for block in self.blocks if self.is_compiled or self.checkpoints_activations else []:
                forward = self._compiled[block] if self.is_compiled else block.forward
                if self.checkpoints_activations:
                    forward = partial(_run_checkpointed, forward)
                block.forward = forward
                stack.callback(delattr, block, "forward")
            yield


def _run_checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
