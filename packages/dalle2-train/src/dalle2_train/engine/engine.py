"""One model's training step: accumulation, precision, clipping, schedule, optimizer and average.

Accelerate gives the processes and their devices, but nothing is `prepare`d. Its precision and accumulation
are shared by the whole process, and its one loss scale by all optimizers, while each model here needs its
own. So an engine has its own autocast, loss scale and DDP wrapper.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffusion_core.cpu import keep_freed_memory

from .batches import Chunk, chunks
from .buffers import BufferSlot
from .config import EngineConfig, Precision
from .ema import Average
from .errors import Diverged
from .hardware import autocast, check_accelerator, compute_dtype, make_accelerator, plain_device
from .optimizers import AdamW, Muon, make_optimizers
from .schedule import learning_rate
from .stats import Tally

MOST_SKIPPED_IN_A_ROW = 50


class _Loss(nn.Module):
    """Shows DDP the parameters of `module` alone, whatever else the loss runs through."""

    def __init__(self, module: nn.Module, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        self.loss_fn = partial(loss_fn)  # Wrapped, or a module would become a child.

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.loss_fn(*args, **kwargs)


class Engine:
    """Trains `module` on `loss_fn`, by default the module itself: call `backward`, then `update`.

    Neither waits for the device. A step with a non-finite loss or gradient changes no weight, moment or
    buffer; `statistics` and `check_health` read what happened.
    """

    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig | None = None,
        accelerator: Accelerator | None = None,
        *,
        loss_fn: Callable[..., Tensor] | None = None,
        precision: Precision | None = None,
        compile: bool = False,
    ) -> None:
        self.config = config or EngineConfig()
        self.accelerator = accelerator or make_accelerator("fp32")
        check_accelerator(self.accelerator)
        self.device = plain_device(self.accelerator.device)
        if self.device.type == "cpu":
            keep_freed_memory()
        self.dtype = compute_dtype(precision or self.accelerator.mixed_precision, self.device)
        self.module = module.to(self.device)
        self.loss_fn = module if loss_fn is None else loss_fn
        self.average = Average(module, self.config) if self.config.use_ema else None
        self.compile = compile
        self.step = 0
        self.lr = 0.0
        self.accumulating = False
        self._buffers = BufferSlot.all_of(module)
        self._buffers_before: list[Tensor] = []
        self._scales_loss = self.dtype == torch.float16
        self._step_loss = torch.zeros((), device=self.device)
        self._tally = Tally(self.device)

    @property
    def averaged(self) -> nn.Module:
        """The module with averaged weights, or the module itself without an EMA."""
        return self.average.module if self.average else self.module

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.dtype)

    def backward(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> Tensor:
        """Adds the gradient of the batch's mean loss, and returns that loss."""
        if not self.accumulating:
            self._begin_step()
        total = torch.zeros((), device=self.device)
        for chunk in self._chunks(args, kwargs, max_batch_size):
            with self._ddp.no_sync() if self._ddp and not chunk.is_last else nullcontext():
                with self.autocast():
                    loss = self._forward(*chunk.args, **chunk.kwargs).float()
                # NaN for a non-finite loss, so that the gradient tells every rank to skip the step.
                weight = loss.detach() * 0 + chunk.share
                loss.backward(weight * self._tally.loss_scale if self._scales_loss else weight)
            total += loss.detach() * chunk.share
        self._step_loss = total
        return total

    @torch.no_grad()
    def loss(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> Tensor:
        """The batch's mean loss under the online weights, with no gradient."""
        total = torch.zeros((), device=self.device)
        for chunk in self._chunks(args, kwargs, max_batch_size):
            with self.autocast():
                total += self.loss_fn(*chunk.args, **chunk.kwargs).float() * chunk.share
        return total

    @torch.no_grad()
    def update(self, spent: float | None = None, ended: tuple[int, float] | None = None) -> None:
        """Applies the gradient. `spent` and `ended` drive the schedule, as in `learning_rate`."""
        self.lr = learning_rate(self.config, self.step, spent, ended)
        if gradients := [p.grad for p in self._parameters if p.grad is not None]:
            norm = self._unscale_and_clip(gradients)
            finite = norm.isfinite()
            for optimizer in self._optimizers:
                optimizer.step(self.lr, finite)
            if self.accumulating:
                for slot, before in zip(self._buffers, self._buffers_before, strict=True):
                    torch.where(finite, slot.tensor, before, out=slot.tensor)
            self._tally.count(finite, self._step_loss, norm)
            if self._scales_loss:
                self._tally.adjust_loss_scale(finite)
        self._clear_gradients()
        self.accumulating = False
        self.step += 1
        if self.average:
            self.average.update(self.step)

    def statistics(self) -> dict[str, float]:
        """Of this rank; loss and gradient norm are means since the last call. Waits for the device."""
        decay = {"ema_decay": self.average.decay} if self.average else {}
        return self._tally.statistics() | {"lr": self.lr} | decay

    def check_health(self, finished: bool = False) -> bool:
        """Whether the last step was taken; raises after too many that were not. Waits for the device."""
        skipped = int(self._tally.skipped_in_a_row)
        # In fp16 the first few steps are meant to overflow, while the loss scale settles.
        learned_nothing = finished and skipped == self.step and not self._scales_loss
        if skipped >= MOST_SKIPPED_IN_A_ROW or learned_nothing:
            raise Diverged(
                f"The loss or gradient was not finite in the {skipped} steps up to step {self.step}. "
                "Checkpoints saved before are intact. Lower the learning rate, train in fp32 or check the "
                "data, then start again."
            )
        return skipped == 0

    def state_dict(self, optimizer: bool = True) -> dict[str, Tensor]:
        """The live tensors, under `model/`, `ema/`, `optimizer/` and `counters/`."""
        steps = {"step": self.step, "ema_step": self.average.step if self.average else 0}
        counters = {name: torch.tensor(step) for name, step in steps.items()} | self._tally.state_dict()
        parts: dict[str, Mapping[str, Tensor]] = {"model": self.module.state_dict(), "counters": counters}
        if self.average:
            parts["ema"] = self.averaged.state_dict()
        if optimizer:
            parts["optimizer"] = {k: v for each in self._optimizers for k, v in each.state().items()}
        return {f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in the tensors that `state` has; the caller has checked that they fit."""
        self._copy_in(state)
        self._clear_gradients()
        self.accumulating = False

    def follow_module(self) -> None:
        """Brings all state along, a step under way too, after the module was moved, cast or laid out anew."""
        state = self.state_dict(optimizer=self.step > 0)
        self._forget("_parameters", "_optimizers", "_ddp", "_forward")
        self.device = next(self.module.parameters()).device
        self.average = Average(self.module, self.config) if self.average else None
        self._tally = Tally(self.device)
        self._copy_in(state)
        if self.accumulating:
            self._step_loss = self._step_loss.to(self.device)
            pairs = zip(self._buffers_before, self._buffers, strict=True)
            self._buffers_before = [before.to(slot.tensor) for before, slot in pairs]

    @torch.no_grad()
    def _copy_in(self, state: Mapping[str, Tensor]) -> None:
        has_optimizer = any(name.startswith("optimizer/") for name in state)
        if "counters/step" in state and not has_optimizer:
            self._forget("_optimizers")  # The state is of a model that has taken no step.
        own = self.state_dict(optimizer=has_optimizer)
        for name, tensor in own.items():
            if name in state:
                tensor.copy_(state[name])
        self.step = int(own["counters/step"])
        if self.average:
            self.average.step = int(own["counters/ema_step"])

    # These wait for the first step, so that a Unet that this job never trains costs no more memory.

    @cached_property
    def _parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())

    @cached_property
    def _optimizers(self) -> list[AdamW | Muon]:
        return make_optimizers(self.module, self.config)

    @cached_property
    def _ddp(self) -> DistributedDataParallel | None:
        if self.accelerator.num_processes == 1:
            return None
        # Looking for unused parameters also fixes the buckets, and with them the order of the sums.
        handler = self.accelerator.ddp_handler
        options = {"find_unused_parameters": True, **(handler.to_kwargs() if handler else {})}
        return DistributedDataParallel(_Loss(self.module, self.loss_fn), **options)

    @cached_property
    def _forward(self) -> Callable[..., Tensor]:
        forward = self._ddp or self.loss_fn
        return torch.compile(forward) if self.compile else forward

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def _chunks(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int | None) -> Iterator[Chunk]:
        return chunks(args, kwargs, self.config.max_batch_size if limit is None else limit, self.device)

    def _begin_step(self) -> None:
        # Another engine's loss may have run through this module, as a generator's does through its critic.
        self._clear_gradients()
        self._buffers_before = [slot.tensor.clone() for slot in self._buffers]
        self.accumulating = True

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _unscale_and_clip(self, gradients: list[Tensor]) -> Tensor:
        """Both in one pass over the gradients. Returns their true norm before clipping."""
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)).float())
        factor = None
        if self._scales_loss:
            factor = 1 / self._tally.loss_scale
            norm = norm * factor
        if self.config.max_grad_norm is not None:
            clip = (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            factor = clip if factor is None else clip * factor
        if factor is not None:
            torch._foreach_mul_(gradients, factor)
        return norm
