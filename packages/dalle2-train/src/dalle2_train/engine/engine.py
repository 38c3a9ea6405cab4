"""One model's training step: accumulation, precision, clipping, schedule, optimizer and EMA."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from . import ranks
from ._kernels import hold_heap
from .batches import chunks
from .config import EngineConfig
from .ema import EMA, buffer_getters, lora_base
from .errors import Diverged
from .optimizers import Optimizer
from .parallelize import parallelize
from .runtime import Runtime, make_runtime
from .schedule import learning_rate
from .shards import copy_whole, local, total_norm

if TYPE_CHECKING:
    from .fsdp import ShardedLoss

MOST_SKIPPED_IN_A_ROW = 50


class Engine:
    """Trains `module` on `loss_fn`, which by default is the module itself. Call `backward`, then `update`.

    Neither call waits for the device. A step with a non-finite loss or gradient changes no weight, moment or
    buffer, and `stats` and `check_health` report it. If the runtime has shards, call `shard` first.
    """

    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig | None = None,
        runtime: Runtime | None = None,
        *,
        loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        self.config = config or EngineConfig()
        self.runtime = runtime or make_runtime("fp32")
        self.module = module.to(self.device)
        self.loss_fn = module if loss_fn is None else loss_fn
        self.ema = EMA(module, self.config) if self.config.use_ema and self.runtime.shards == 1 else None
        self.step = 0
        self.lr = 0.0
        self.accumulating = False
        self._buffers = list(buffer_getters(module).values())
        self._buffers_before: list[Tensor] = []
        self._step_loss = torch.zeros((), device=self.device)
        self._sharded: ShardedLoss | None = None
        self._partners: Sequence[Engine] = ()
        self._make_counters()

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def ema_module(self) -> nn.Module:
        """The module with the EMA weights, or the online module if there is no EMA."""
        return self.ema.ema_model if self.ema else self.module

    def autocast(self) -> AbstractContextManager[Any]:
        return self.runtime.autocast()

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """For a pass in training mode that must not move batch norm's statistics or a codebook."""
        before = [get().clone() for get in self._buffers]
        yield
        for get, kept in zip(self._buffers, before, strict=True):
            get().copy_(kept)

    def shard(self, partners: Sequence["Engine"] = ()) -> None:
        """Leaves this process only its part of the weights, until `copy_ema_to_model`.

        `partners` are the engines whose modules the loss runs through too, as a GAN's two do.
        """
        self._forget("_parameters")
        self._sharded, self._partners = cast("ShardedLoss", self._forward), partners
        with self._sharded.suspended(self.module, gather=False):
            self.ema = EMA(self.module, self.config) if self.config.use_ema else None

    def gathered(self, module: nn.Module | None = None) -> AbstractContextManager[None]:
        """Inside, the online or the EMA `module` is an ordinary one. All processes must enter together."""
        module = self.module if module is None else module
        return self._sharded.suspended(module, gather=True) if self._sharded else nullcontext()

    @contextmanager
    def partners_gathered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for partner in self._partners:
                stack.enter_context(partner.gathered())
            yield

    def make_static(self, inputs: Mapping[str, Any]) -> None:
        """Promises DDP that every pass uses every parameter, before the first one.

        DDP then sorts its buckets anew after one pass, which changes the order of its sums. That pass is
        taken here and dropped, or a resumed run would round its first step unlike an unbroken one.
        """
        self._forward = parallelize(self.module, self.loss_fn, self.runtime, static=True)
        _, chunk, _, _ = next(chunks((), inputs, self.config.max_batch_size, self.device))
        with self.buffers_kept():
            with self.autocast():
                loss = self._forward(**chunk)
            loss.backward()
        self._clear_gradients()

    def backward(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> Tensor:
        """Adds the gradient of the batch's mean loss, and returns that loss."""
        if not self.accumulating:
            # Another engine's loss may have run through this module, as happens to a GAN's discriminator.
            self._clear_gradients()
            if self._sharded:  # DDP does this itself.
                ranks.copy_from_main([get() for get in self._buffers], self.device)
            self._buffers_before = [get().clone() for get in self._buffers]
            self.accumulating = True
        total = torch.zeros((), device=self.device)
        limit = self.config.max_batch_size if max_batch_size is None else max_batch_size
        for inputs, named, share, is_last in chunks(args, kwargs, limit, self.device):
            # Shards are exchanged after each chunk, because waiting would mean holding the whole gradient.
            waits = not (is_last or self._sharded)
            with self.runtime.accelerator.no_sync(self._forward) if waits else self.partners_gathered():
                with self.autocast():
                    loss = self._forward(*inputs, **named).float()
                self._heap_top = hold_heap(self.device)
                # A non-finite loss makes this NaN, so that the gradient tells every rank to skip the step.
                loss.backward(self._scaler.scale(loss.detach() * 0 + share))
            total += loss.detach() * share
        self._step_loss = total
        return total

    @torch.no_grad()
    def loss(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> Tensor:
        """The batch's mean loss under the online weights, with no gradient."""
        total = torch.zeros((), device=self.device)
        for inputs, named, share, _ in chunks(args, kwargs, max_batch_size, self.device):
            with self.autocast(), self.partners_gathered():
                total += (self._sharded or self.loss_fn)(*inputs, **named).float() * share
        return total

    @torch.no_grad()
    def update(self, spent: float | None = None, ended: tuple[int, float] | None = None) -> None:
        """Applies the gradient. `spent` and `ended` drive the schedule, as in `learning_rate`."""
        self.lr = learning_rate(self.config, self.step, spent, ended)
        if any(parameter.grad is not None for parameter in self._parameters):
            self._optimize()
        self._clear_gradients()
        self.step += 1
        if self.ema:
            self.ema.update_after(self.step)

    def copy_ema_to_model(self) -> None:
        """Ends training: the module gets the EMA weights and gives up its gradients. It is whole again."""
        self._clear_gradients()
        if self._sharded:
            self._forget("_parameters", "_optimizer", "_forward")
            self._sharded.release(self.module, gather=False)
        self.module.load_state_dict(self.ema_module.state_dict())
        if self._sharded:
            self.ema = None
            self._sharded.release(self.module, gather=True)
            self._sharded = None

    def stats(self) -> dict[str, float]:
        """This rank's mean loss and gradient norm since the last call, and more. Waits for the device."""
        loss, norm, taken = self._sums.tolist()
        self._sums.zero_()
        return {
            "loss": loss / taken if taken else math.nan,
            "grad_norm": norm / taken if taken else math.nan,
            "skipped_steps": int(self._skipped),
            "lr": self.lr,
        } | ({"ema_decay": self.ema.decay} if self.ema else {})

    def check_health(self, finished: bool = False) -> bool:
        """Whether the last step was taken; raises after too many that were not. Waits for the device."""
        skipped = int(self._skipped_in_a_row)
        # In fp16 the first few steps are meant to overflow, while the loss scale settles.
        learned_nothing = finished and skipped == self.step and not self._scaler.is_enabled()
        if skipped >= MOST_SKIPPED_IN_A_ROW or learned_nothing:
            raise Diverged(
                f"The loss or gradient was not finite in the {skipped} steps up to step {self.step}."
            )
        return skipped == 0

    def state_dict(self, optimizer: bool = True) -> dict[str, Tensor]:
        """The live tensors, under `model/`, `ema/`, `optimizer/` and `counters/`."""
        scaler = self._scaler.state_dict()  # Empty unless the precision is fp16.
        numbers = {
            "step": self.step,
            "ema_step": self.ema.last_step if self.ema else 0,
            "loss_scale": scaler.get("scale", 2.0**16),
            "taken_in_a_row": scaler.get("_growth_tracker", 0),
        }
        counters = {name: torch.tensor(number) for name, number in numbers.items()}
        counters |= {"skipped": self._skipped, "skipped_in_a_row": self._skipped_in_a_row}
        parts: dict[str, Mapping[str, Tensor]] = {"model": self.module.state_dict(), "counters": counters}
        if self.ema:
            parts["ema"] = self.ema_module.state_dict()
        if optimizer:
            parts["optimizer"] = {
                f"{self._parameters[parameter]}.{kind}": tensor
                for parameter, state in self._optimizer.state.items()
                for kind, tensor in state.items()
            }
        base = lora_base(self.module)
        return {
            f"{part}/{name}": tensor
            for part, named in parts.items()
            for name, tensor in named.items()
            if name not in base
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in the tensors that `state` has; the caller has checked that they fit."""
        self._copy_in(state)
        self._clear_gradients()

    def follow_module(self) -> None:
        """Brings all state along after the module was moved or cast, even in the middle of a step."""
        state = self.state_dict(optimizer=self.step > 0)
        self._forget("_parameters", "_optimizer", "_forward")
        self.runtime = replace(self.runtime, device=next(self.module.parameters()).device)
        self.ema = EMA(self.module, self.config) if self.ema else None
        self._make_counters()
        self._copy_in(state)
        if self.accumulating:
            self._step_loss = self._step_loss.to(self.device)
            pairs = zip(self._buffers_before, self._buffers, strict=True)
            self._buffers_before = [before.to(get()) for before, get in pairs]

    @torch.no_grad()
    def _copy_in(self, state: Mapping[str, Tensor]) -> None:
        has_optimizer = any(name.startswith("optimizer/") for name in state)
        if "counters/step" in state and not has_optimizer:
            self._forget("_optimizer")  # The state is of a model that has taken no step.
        own = self.state_dict(optimizer=has_optimizer)
        for name, tensor in own.items():
            if name in state:
                copy_whole(tensor, state[name])
        self.step = int(own["counters/step"])
        if self.ema:
            self.ema.last_step = int(own["counters/ema_step"])
        if scaler := self._scaler.state_dict():
            scale, taken = float(own["counters/loss_scale"]), int(own["counters/taken_in_a_row"])
            growth = taken % scaler["growth_interval"]  # Format version 1 did not reset this count.
            self._scaler.load_state_dict(scaler | {"scale": scale, "_growth_tracker": growth})

    # These wait for the first step, so that a Unet that this job never trains costs no more memory.

    @cached_property
    def _parameters(self) -> dict[Tensor, str]:
        """Each parameter with its name."""
        return {parameter: name for name, parameter in self.module.named_parameters()}

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.module, self.config)

    @cached_property
    def _forward(self) -> Callable[..., Tensor]:
        return parallelize(self.module, self.loss_fn, self.runtime)

    def _make_counters(self) -> None:
        """They stay on the device, so that counting causes no host sync."""
        self._scaler = self.runtime.grad_scaler()
        self._sums = torch.zeros(3, device=self.device)  # Of the loss, the gradient norm and the steps taken.
        self._skipped = torch.zeros((), dtype=torch.long, device=self.device)
        self._skipped_in_a_row = torch.zeros_like(self._skipped)

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self.accumulating = False

    def _unscale_and_clip(self) -> Tensor:
        """Returns the gradient's true norm, before clipping."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm, factor = total_norm(gradients), 1 / self._scaler.scale(torch.ones_like(self._step_loss))
        # The scaler gets the norm in place of the gradients, so that it learns of an overflow in any shard.
        holder = torch.zeros_like(norm)
        holder.grad = norm
        self._scaler.unscale_(SimpleNamespace(param_groups=[{"params": [holder]}]))  # type: ignore[arg-type]
        if self.config.max_grad_norm is not None:
            factor = factor * (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        if self.config.max_grad_norm is not None or self._scaler.is_enabled():
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)
        return norm

    def _optimize(self) -> None:
        if self._sharded:
            self._sharded.average_scalars()
        norm = self._unscale_and_clip()
        finite = norm.isfinite()
        self._optimizer.step(self.lr, finite)  # GradScaler.step would skip a step only in fp16.
        if self.accumulating:
            for get, before in zip(self._buffers, self._buffers_before, strict=True):
                torch.where(finite, get(), before, out=get())
        self._sums += torch.stack([self._step_loss, norm, torch.ones_like(norm)]).where(finite, 0)
        self._skipped.add_(~finite)
        self._skipped_in_a_row.add_(1).mul_(~finite)
        if self._scaler.is_enabled():
            self._scaler.update()
            # GradScaler has no lower limit, so occasional bad batches would halve the scale down to zero.
            self._scaler.update(self._scaler.scale(torch.ones_like(norm)).clamp(min=1))
