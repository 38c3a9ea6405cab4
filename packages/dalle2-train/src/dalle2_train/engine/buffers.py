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
    def all_of(module: nn.Module) -> "dict[str, BufferSlot]":
        saved = module.state_dict()
        paths = {path: path.rpartition(".") for path, _ in module.named_buffers() if path in saved}
        return {
            path: BufferSlot(module.get_submodule(owner), name) for path, (owner, _, name) in paths.items()
        }
