"""A model under torch's `fully_shard` (FSDP2), and the way back to an ordinary model."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from . import ranks
from .shards import is_sharded


class ShardedLoss:
    """Shards the parameters of `root` in place, over groups of `size` processes.

    A block's weights are whole only while it runs, and all others from the forward pass to the backward one.
    So every process must run the same blocks in the same order. What cannot promise that, such as validation,
    runs inside `gathered`.
    """

    def __init__(self, root: nn.Module, device: torch.device, size: int) -> None:
        self.root: Any = root
        ranks.copy_from_main(root.parameters(), device)
        for parameter in root.parameters():
            parameter.data = parameter.data.contiguous()
        self._before = {part: (type(part), _hooks(part), set(vars(part))) for part in root.modules()}
        # FSDP refuses a scalar, such as CLIP's temperature, and before torch 2.7 cannot be told to skip one.
        held = [(part._parameters, *each) for part in root.modules() for each in part._parameters.items()]
        scalars = [(owner, name, each) for owner, name, each in held if each is not None and each.ndim == 0]
        for owner, name, _ in scalars:
            owner[name] = None
        mesh = _mesh(device.type, size)
        for block in blocks_of(root):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
        fully_shard(root, mesh=mesh, reshard_after_forward=False)
        for owner, name, scalar in scalars:
            owner[name] = scalar
        self._scalars = list(dict.fromkeys(scalar for _, _, scalar in scalars))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.root(*args, **kwargs)
        if not loss.requires_grad:  # No backward pass will come to do it.
            self.root.reshard()
        return loss

    def average_scalars(self) -> None:
        for scalar in self._scalars:
            if scalar.grad is not None:
                dist.all_reduce(scalar.grad.div_(dist.get_world_size()))

    @contextmanager
    def suspended(self, module: nn.Module, gather: bool) -> Iterator[None]:
        """For a while, `module` is as `release` leaves it."""
        kept = [(part, type(part), vars(part)) for part in module.modules()]
        self.release(module, gather)
        try:
            yield
        finally:
            for each in kept:
                _become(*each)

    @torch.no_grad()
    def release(self, module: nn.Module, gather: bool) -> None:
        """Takes FSDP's hooks off the model, which torch has no call for. It also takes a copy of the model.

        With `gather`, which all processes must ask for together, each gets the whole weights.
        """
        sharded: list[Any] = [each for each in module.parameters() if gather and is_sharded(each)]
        whole = {each: nn.Parameter(each.full_tensor(), each.requires_grad) for each in sharded}
        for part in module.modules():
            kind, hooks, names = self._before.get(part, (type(part), {}, vars(part).keys()))
            attributes = {name: value for name, value in vars(part).items() if name in names} | hooks
            parameters = {name: whole.get(each, each) for name, each in part._parameters.items()}
            _become(part, kind, attributes | {"_parameters": parameters})


def blocks_of(root: nn.Module) -> list[nn.Module]:
    """The modules of each class that fills a `ModuleList`, such as residual blocks and transformer layers.

    A class that holds such a list itself is a level of blocks. A block may share no weight with the rest,
    and none of its layers may be called from outside, as a released Unet's `prepare` calls `add_k_proj`.
    """

    def lists_in(module: nn.Module) -> Iterator[nn.ModuleList]:
        for part in module.modules():
            if isinstance(part, nn.ModuleList) and len(set(map(type, part))) == 1 and _is_composite(part[0]):
                yield part

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    kinds = {type(each[0]) for each in lists_in(root) if not any(any(lists_in(block)) for block in each)}
    everywhere = uses(root)
    apart = {parameter for name, parameter in root.named_parameters() if ".add_k_proj." in name}

    def find(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if type(child) not in kinds:
                yield from find(child)
            elif all(everywhere[each] == n and each not in apart for each, n in uses(child).items()):
                yield child

    return list(find(root))


def _is_composite(module: nn.Module | None) -> bool:
    """A layer with a LoRA adapter is still one layer, and a bare container is never called."""
    if module is None or hasattr(module, "base_layer"):
        return False
    return bool(module._modules) and type(module).forward is not nn.Module.forward


def _hooks(module: nn.Module) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in vars(module).items() if "_hooks" in name}


def _become(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", attributes)


@cache
def _mesh(device_type: str, size: int) -> DeviceMesh:
    """Made from our own groups, because those of `init_device_mesh` give up after NCCL's ten minutes."""
    grid = torch.arange(dist.get_world_size()).view(-1, size)
    if len(grid) == 1:
        return DeviceMesh.from_group(ranks.own_group(grid.tolist()), device_type)
    groups = [ranks.own_group(grid.T.tolist()), ranks.own_group(grid.tolist())]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("replicate", "shard"))
