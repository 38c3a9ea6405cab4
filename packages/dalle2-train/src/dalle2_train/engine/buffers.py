"""Reaching a model's saved buffers on each step without walking its modules."""

from typing import NamedTuple

from torch import Tensor, nn


class BufferSlot(NamedTuple):
    """Where a buffer lives. A forward pass may replace the tensor there, not only change it."""

    owner: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.name)

    @staticmethod
    def all_of(module: nn.Module) -> "list[BufferSlot]":
        saved = module.state_dict()
        paths = [name.rpartition(".") for name, _ in module.named_buffers() if name in saved]
        return [BufferSlot(module.get_submodule(owner), name) for owner, _, name in paths]
