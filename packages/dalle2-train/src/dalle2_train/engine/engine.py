"""One model's training step: accumulation, precision, clipping, schedule, optimizer and average."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .average import Average
from .batches import chunks
from .buffers import BufferSlot
from .config import EngineConfig, Precision
from .errors import Diverged
from .hardware import autocast, check_accelerator, compute_dtype, make_accelerator, plain_device
from .optimizers import AdamW, Muon, make_optimizers
from .schedule import learning_rate

_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_DOUBLES_EVERY = 2000


class _Loss(nn.Module):
    """Shows DDP the parameters of `module` alone, whatever else the loss runs through."""

    def __init__(self, module: nn.Module, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        self.loss_fn = lambda *args, **kwargs: loss_fn(*args, **kwargs)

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
        self.dtype = compute_dtype(precision or self.accelerator.mixed_precision, self.device)
        self.module = module.to(self.device)
        self.loss_fn = module if loss_fn is None else loss_fn
        self.average = Average(module, self.config) if self.config.use_ema else None
        self.compile = compile or self.config.compile
        self.step = 0
        self.lr = 0.0
        self.accumulating = False
        self._buffers = BufferSlot.all_of(module)
        self._buffers_before: list[Tensor] = []
        self._counters = {
            name: torch.zeros((), dtype=torch.long, device=self.device)
            for name in ("skipped", "skipped_in_a_row", "taken_in_a_row")
        }
        self._loss_scale = torch.full((), _FIRST_LOSS_SCALE, device=self.device)
        self._step_loss = torch.zeros((), device=self.device)
        self._window = torch.zeros(3, device=self.device)  # Sums of: loss, gradient norm, steps taken.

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
        limit = self.config.max_batch_size if max_batch_size is None else max_batch_size
        for share, last, (chunk_args, chunk_kwargs) in chunks((args, kwargs), limit, self.device):
            with self._ddp.no_sync() if self._ddp and not last else nullcontext():
                with self.autocast():
                    loss = self._forward(*chunk_args, **chunk_kwargs).float()
                # NaN for a non-finite loss, so that the gradient tells every rank to skip the step.
                weight = loss.detach() * 0 + share
                loss.backward(weight * self._loss_scale if self.dtype == torch.float16 else weight)
            total += loss.detach() * share
        self._step_loss = total
        return total

    @torch.no_grad()
    def loss(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> Tensor:
        """The batch's mean loss under the online weights, with no gradient."""
        total = torch.zeros((), device=self.device)
        limit = self.config.max_batch_size if max_batch_size is None else max_batch_size
        for share, _, (chunk_args, chunk_kwargs) in chunks((args, kwargs), limit, self.device):
            with self.autocast():
                total += self.loss_fn(*chunk_args, **chunk_kwargs).float() * share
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
            self._count(finite, norm)
        self._clear_gradients()
        self.accumulating = False
        self.step += 1
        if self.average:
            self.average.update(self.step)

    def statistics(self) -> dict[str, float]:
        """Means over the steps taken since the last call, on this rank. Waits for the device."""
        loss, norm, taken = self._window.tolist()
        self._window.zero_()
        return {
            "loss": loss / taken if taken else math.nan,
            "grad_norm": norm / taken if taken else math.nan,
            "lr": self.lr,
            "skipped_steps": int(self._counters["skipped"]),
            **({"ema_decay": self.average.decay} if self.average else {}),
        }

    def check_health(self, finished: bool = False) -> bool:
        """Whether the last step was taken; raises after too many that were not. Waits for the device."""
        skipped = int(self._counters["skipped_in_a_row"])
        # In fp16 the first few steps are meant to overflow, while the loss scale settles.
        learned_nothing = finished and skipped == self.step > 0 and self.dtype != torch.float16
        if skipped >= self.config.max_skipped_steps or learned_nothing:
            raise Diverged(
                f"The loss or gradient was not finite in the {skipped} steps up to step {self.step}. "
                "Checkpoints saved before are intact. Lower the learning rate, train in fp32 or check the "
                "data, then start again."
            )
        return skipped == 0

    def state_dict(self, optimizer: bool = True) -> dict[str, Tensor]:
        """The live tensors, under `model/`, `ema/`, `optimizer/` and `counters/`."""
        counters = {"step": torch.tensor(self.step), "loss_scale": self._loss_scale, **self._counters}
        counters["ema_step"] = torch.tensor(self.average.step if self.average else 0)
        parts: dict[str, Mapping[str, Tensor]] = {"model": self.module.state_dict(), "counters": counters}
        if self.average:
            parts["ema"] = self.averaged.state_dict()
        if optimizer:
            parts["optimizer"] = {k: v for each in self._optimizers for k, v in each.state().items()}
        return {f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in the tensors that `state` has; the caller has checked that they fit."""
        has_optimizer = any(name.startswith("optimizer/") for name in state)
        if "counters/step" in state and not has_optimizer:
            vars(self).pop("_optimizers", None)
        own = self.state_dict(optimizer=has_optimizer)
        for name, tensor in own.items():
            if name in state:
                tensor.copy_(state[name])
        self.step = int(own["counters/step"])
        if self.average:
            self.average.step = int(own["counters/ema_step"])
        self._clear_gradients()
        self.accumulating = False

    def follow_module(self) -> None:
        """Brings all state along after the module was moved, cast or laid out anew."""
        state = self.state_dict(optimizer=self.step > 0)
        for cached in ("_parameters", "_optimizers", "_ddp", "_forward"):
            vars(self).pop(cached, None)
        self.device = next(self.module.parameters()).device
        self.average = Average(self.module, self.config) if self.average else None
        self._counters = {name: counter.to(self.device) for name, counter in self._counters.items()}
        self._loss_scale, self._window = self._loss_scale.to(self.device), self._window.to(self.device)
        self.load_state_dict(state)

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

    def _begin_step(self) -> None:
        # Another engine's loss may have run through this module, as a generator's does through its critic.
        self._clear_gradients()
        self._buffers_before = [slot.tensor.clone() for slot in self._buffers]
        self.accumulating = True

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _unscale_and_clip(self, gradients: list[Tensor]) -> Tensor:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)).float())
        factor = None
        if self.dtype == torch.float16:
            factor = 1 / self._loss_scale
            norm = norm * factor
        if self.config.max_grad_norm is not None:
            clip = (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            factor = clip if factor is None else clip * factor
        if factor is not None:
            torch._foreach_mul_(gradients, factor)
        return norm

    def _count(self, finite: Tensor, norm: Tensor) -> None:
        self._window += torch.stack([self._step_loss, norm, torch.ones_like(norm)]).where(finite, 0)
        self._counters["skipped"].add_(~finite)
        self._counters["skipped_in_a_row"].add_(1).mul_(~finite)
        if self.dtype == torch.float16:
            taken = self._counters["taken_in_a_row"].add_(1).mul_(finite)
            growth = 1 + (taken % _LOSS_SCALE_DOUBLES_EVERY == 0).float()
            self._loss_scale.mul_(growth.where(finite, 0.5)).clamp_(min=1)
