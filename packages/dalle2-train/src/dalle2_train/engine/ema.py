"""The exponential moving average (EMA) of a model's weights."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain

import ema_pytorch
import torch
from torch import Tensor, nn

from diffusion_core.lora import has_lora

from .config import EngineConfig
from .shards import is_sharded, local

# The mean age of the EMA weights, as a share of the steps so far.
AGE_SHARE = 0.05


def buffer_getters(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """A getter for each saved buffer, because a forward pass may replace the tensor itself."""
    saved = module.state_dict()
    paths = {path: path.rpartition(".") for path, _ in module.named_buffers() if path in saved}
    return {
        path: partial(getattr, module.get_submodule(owner), name) for path, (owner, _, name) in paths.items()
    }


def lora_base(module: nn.Module) -> dict[str, nn.Parameter]:
    """The frozen weights of a model with adapters. The EMA shares them, and checkpoints leave them out."""
    named = module.named_parameters(remove_duplicate=False) if has_lora(module) else ()
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


class EMA(ema_pytorch.EMA):
    """An fp32 EMA whose length grows with the run, by the power function of Karras et al., 2024.

    ema-pytorch averages the parameters and copies the buffers. Only the decay is ours, because the library's
    needs a million steps to reach 0.9999 and does not allow for the steps between two updates.
    """

    def __init__(self, online: nn.Module, config: EngineConfig) -> None:
        shared = {id(parameter): parameter for parameter in lora_base(online).values()}
        # A deep copy of a shard would also copy its process groups.
        shards = {
            id(each): nn.Parameter(each.detach().clone(), requires_grad=False)
            for each in online.parameters()
            if is_sharded(each) and id(each) not in shared
        }
        ema_model = copy.deepcopy(online, shared | shards).eval()
        # Tensor by tensor, because `.float()` would also cast a frozen CLIP that both copies share.
        for tensor in chain(ema_model.parameters(), ema_model.buffers()):
            if tensor.dtype in (torch.bfloat16, torch.float16) and id(tensor) not in shared:
                tensor.data = tensor.data.float()
        super().__init__(online, ema_model, include_online_model=False, use_foreach=True, coerce_dtype=True)
        self.config, self.last_step, self.decay = config, 0, 0.0
        # These are listed once, because walking a Unet's modules takes longer than averaging them.
        list_parameters = super().get_params_iter
        self._listed = {
            model: [(name, each) for name, each in list_parameters(model) if id(each) not in shared]
            for model in (online, ema_model)
        }
        self._getters = {model: buffer_getters(model) for model in (online, ema_model)}
        self.param_or_buffer_names_no_ema = set(self._getters[online])

    def get_params_iter(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        return [(name, local(parameter)) for name, parameter in self._listed[model]]

    def get_buffers_iter(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        return [(name, get()) for name, get in self._getters[model].items()]

    @torch.no_grad()
    def update_after(self, step: int) -> None:
        """Takes in the online weights after optimizer step number `step`, if an update is due."""
        start = self.config.ema_update_after_step
        if step > start and self.last_step > 0 and step - self.last_step < self._spacing(step - start):
            return
        kept = max(self.last_step - start, 0) / max(step - start, 1)
        self.decay = kept ** (1 / AGE_SHARE - 1)
        if self.config.ema_beta is not None:
            self.decay = min(self.decay, self.config.ema_beta)
        self.last_step = step
        self.update_moving_average(self.ema_model, self.model, self.decay)

    def _spacing(self, age: int) -> int:
        if self.config.ema_update_every is not None:
            return self.config.ema_update_every
        if self.config.ema_beta is not None:
            return 1
        # Four updates within the EMA's length describe it as well as hundreds do.
        return min(max(int(age * AGE_SHARE / 4), 1), 10)
