"""The moving average of a model's weights."""

import copy
from itertools import chain

import torch
from ema_pytorch import EMA
from torch import nn

from .buffers import BufferSlot
from .config import EngineConfig

# The mean age of the averaged weights, as a share of the steps so far.
AGE_SHARE = 0.05


class _ListedEMA(EMA):
    """Lists the parameters once: walking a Unet's modules takes longer than averaging them."""

    def __init__(self, online: nn.Module, averaged: nn.Module) -> None:
        super().__init__(online, averaged, include_online_model=False, use_foreach=True, coerce_dtype=True)
        self._listed = {module: list(module.named_parameters()) for module in (online, averaged)}

    def get_params_iter(self, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
        return self._listed[model]

    def get_buffers_iter(self, model: nn.Module) -> tuple[()]:
        return ()


class Average:
    """An fp32 average whose length grows with the run: the power function of Karras et al., 2024.

    ema-pytorch does the arithmetic. The decay is ours: its own needs a million steps to reach 0.9999 and
    reads counters from the device. Buffers, such as batch-norm statistics, are copied.
    """

    def __init__(self, online: nn.Module, config: EngineConfig) -> None:
        self.online, self.config = online, config
        self.step = 0
        self.decay = 0.0
        self.module = copy.deepcopy(online).eval()
        # Tensor by tensor, because `.float()` would also cast a frozen CLIP that both copies share.
        for tensor in chain(self.module.parameters(), self.module.buffers()):
            if tensor.dtype in (torch.bfloat16, torch.float16):
                tensor.data = tensor.data.float()
        self._ema = _ListedEMA(online, self.module)
        self._buffers = list(zip(BufferSlot.all_of(self.module), BufferSlot.all_of(online), strict=True))

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Takes in the weights after update number `step`, if that is due."""
        start = self.config.ema_update_after_step
        if step > start and self.step > 0 and step - self.step < self._spacing(step - start):
            return
        kept = max(self.step - start, 0) / max(step - start, 1)
        self.decay = kept ** (1 / AGE_SHARE - 1)
        if self.config.ema_beta is not None:
            self.decay = min(self.decay, self.config.ema_beta)
        self.step = step
        self._ema.update_moving_average(self.module, self.online, self.decay)
        for own, online in self._buffers:
            own.tensor.copy_(online.tensor)

    def _spacing(self, age: int) -> int:
        if self.config.ema_update_every is not None:
            return self.config.ema_update_every
        if self.config.ema_beta is not None:
            return 1
        # Four updates within the average's length describe it as well as hundreds do.
        return min(max(int(age * AGE_SHARE / 4), 1), 10)
