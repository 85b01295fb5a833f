"""Counts the operators and host synchronisations of code that runs on the meta device, in place of a GPU.

Meta tensors have no data, so no read of a device value can go unnoticed, and the code takes its GPU branches.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

META = torch.device("meta")

# Their CUDA kernels return a value or an output shape to the host, or copy lengths to the device.
SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_ctc_loss", "_ctc_loss_backward", "multinomial"),
}


class SyncCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operator_count, self.syncs = 0, Counter[str]()
        self._outputs: dict[tuple, Any] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if kwargs.get("device") != META and not any(tensor.is_meta for tensor in tensors):
            return operator(*args, **kwargs)
        self.operator_count += 1
        is_download = (name == "_to_copy" and kwargs.get("device", META) != META) or (
            name == "copy_" and args[0].is_cpu
        )
        is_masked = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if is_download or is_masked or name in SYNCHRONIZING_OPERATORS:
            self.syncs[name] += 1
            args = tree_map_only(Tensor, lambda x: torch.ones_like(x, device="cpu") if x.is_meta else x, args)
            output = operator(*args, **kwargs)
            return output if is_download else tree_map_only(Tensor, lambda x: x.to(META), output)
        is_transfer = name in ("_to_copy", "copy_")
        is_non_blocking = is_transfer and (kwargs.get("non_blocking") or args[2:] == (True,))
        # Other kernels take a 0-dimensional host tensor as a scalar argument.
        if not is_non_blocking and any(x.is_cpu and (x.ndim or name == "_to_copy") for x in tensors):
            self.syncs[f"blocking upload in {name}"] += 1
        return self._infer_output(operator, leaves, args, kwargs)

    def _infer_output(self, operator: Any, leaves: list, args: tuple, kwargs: dict) -> Any:
        """Most meta kernels are slow Python code, so each runs once per combination of input shapes."""
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "out" in kwargs:
            return operator(*args, **kwargs)
        signature = (
            (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in leaves
        )
        if (key := (operator, *signature)) not in self._outputs:
            output = operator(*args, **kwargs)
            self._outputs[key] = tree_map_only(Tensor, _make_empty_like, output)
            return output
        if operator._schema.is_mutable:
            return None if self._outputs[key] is None else args[0]
        return tree_map_only(Tensor, _make_empty_like, self._outputs[key])


def _make_empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class _ConstructorCounter(TorchFunctionMode):
    """`torch.tensor(data, device=...)` is a blocking upload that the dispatcher does not see."""

    def __init__(self, syncs: Counter[str]) -> None:
        super().__init__()
        self.syncs = syncs

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        is_constructor = function in (torch.tensor, torch.as_tensor, Tensor.new_tensor)
        if is_constructor and output.is_meta and not isinstance(args[-1], Tensor):
            self.syncs[function.__name__] += 1
        return output


@contextmanager
def count_syncs() -> Iterator[SyncCounter]:
    with SyncCounter() as counter, _ConstructorCounter(counter.syncs):
        yield counter


@contextmanager
def treat_meta_as_accelerator() -> Iterator[None]:
    """torch's autocast, fused optimizers and foreach kernels otherwise reject the meta device."""
    autocast = torch.autocast
    with (
        patch("torch.autocast", lambda *_, **__: autocast("cpu", enabled=False)),
        patch("torch.is_autocast_enabled", lambda *_: False),
        patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["meta"]),
        patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"]),
    ):
        yield
