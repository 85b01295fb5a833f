"""Operations that treat a sharded tensor (`DTensor`) and a plain tensor alike."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Does not import `DTensor`, which takes a second."""
    return hasattr(tensor, "device_mesh")


def gather_tensor(tensor: Any) -> Tensor:
    """Return the whole tensor. A collective if it is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def get_local_tensors(tensors: Iterable[Any]) -> list[Tensor]:
    """Return this rank's shards as plain tensors, for elementwise operators that `DTensor` lacks."""
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]


def load_tensor(target: Any, values: Tensor) -> None:
    """Copy the whole tensor `values`, or this rank's shard of it, to `target`."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(values)


def map_whole_matrices(function: Callable[[Tensor], Tensor], matrices: Any) -> Tensor:
    """Apply `function` to [count, rows, columns]. If sharded, each rank takes some of the matrices, whole."""
    if not is_sharded(matrices):
        return function(matrices)
    from torch.distributed.tensor import Shard

    by_matrix = matrices.redistribute(placements=[Shard(0)])
    by_matrix.to_local().copy_(function(by_matrix.to_local()))
    return by_matrix.redistribute(placements=matrices.placements)
