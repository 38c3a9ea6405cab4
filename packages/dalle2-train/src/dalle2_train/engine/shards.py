"""Tensors of which each process holds some rows, as FSDP's are. Any other tensor counts as its own one shard.

The optimizer, the EMA and the checkpoints work on each process's rows as plain tensors. This module does not
import torch's `DTensor`, which would bring the compiler with it.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows, in the same memory. Call it without gradients."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def shard_count(tensor: Any) -> int:
    return tensor.device_mesh.size(-1) if is_sharded(tensor) else 1


def first_row(tensor: Any) -> int:
    """Where `local(tensor)` begins. The rows are dealt as by `torch.chunk`, so late shards may be empty."""
    return dist.get_rank(_group(tensor)) * _most_rows(tensor) if is_sharded(tensor) else 0


def shard_like(model: Any, rows: Tensor) -> Tensor:
    """`rows` as this process's part of a tensor that has the shape and the sharding of `model`."""
    if not is_sharded(model):
        return rows
    layout = {"shape": model.shape, "stride": model.stride()}
    return type(model).from_local(rows, model.device_mesh, model.placements, **layout)


@torch.no_grad()
def copy_whole(target: Tensor, whole: Tensor) -> None:
    """Reads only the rows of `whole` that this process holds of `target`."""
    own, first = local(target), first_row(target)
    own.copy_(whole[first : first + len(own)] if is_sharded(target) else whole)


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The norm of all the tensors together, in fp32. Every process gets the same, with no host sync."""
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    norm = get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)]).float()
    if not (sharded := [tensor for tensor in tensors if is_sharded(tensor)]):
        return norm
    square = get_total_norm([local(tensor) for tensor in sharded]).float().square()
    dist.all_reduce(square, group=_group(sharded[0]))
    return (square + norm.square()).sqrt()


def on_whole_matrices(function: Callable[[Tensor], Tensor], stack: Tensor, model: Tensor) -> Tensor:
    """Applies `function` to (matrices, rows, columns), of which `stack` has the rows that `model` has here.

    The processes trade their rows of all matrices for all rows of a few, so each matrix is computed once.
    """
    if not is_sharded(model):
        return function(stack)
    (count, rows, columns), shards, most = stack.shape, shard_count(model), _most_rows(model)

    def trade(parts: Tensor) -> Tensor:
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=_group(model))
        return received

    padded = stack.new_zeros(shards, math.ceil(count / shards), most, columns)
    padded.flatten(0, 1)[:count, :rows] = stack
    own = trade(padded).transpose(0, 1).flatten(1, 2)
    own[:, : len(model)] = function(own[:, : len(model)])
    return trade(own.unflatten(1, (shards, most)).transpose(0, 1)).flatten(0, 1)[:count, :rows]


def _group(tensor: Any) -> Any:
    """The processes that hold one whole copy between them."""
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def _most_rows(tensor: Tensor) -> int:
    return math.ceil(len(tensor) / shard_count(tensor))
