"""The training loop of one stage: resume, step until the budget is spent, report, validate and save."""

import hashlib
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import nn

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike
from diffusion_core.pretrained import evaluating
from diffusion_core.ranks import shared_coins
from diffusion_core.seeds import reseed, seeded

from . import ranks
from .batches import batch_size, to_device
from .checkpoints.file import Trainable
from .checkpoints.remote import PATIENCE, PATIENCE_AFTER_SIGNAL
from .config import Budget, CheckpointConfig
from .divergence import Watch
from .engine import Engine
from .errors import Interrupted
from .meter import Meter, SaveTimer
from .rehearsal import fit_batch, settle_replicas
from .resume import StageStore
from .trackers import Tracker

Validate = Callable[[nn.Module], Mapping[str, float]]


class Stream(Protocol):
    """Endless batches. Its state counts those handed out, is JSON and is the same on every rank."""

    def __iter__(self) -> Iterator[Any]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass
class Loop:
    """`fit` trains until `budget` is spent, resuming from the latest checkpoint in `folder`.

    The trainer's first engine is the stage's own and gives the stage its name. Any others, such as a GAN's
    discriminator, take their step after it. `inputs_of` turns a batch into the keywords of their losses.

    At each checkpoint, on every rank, `validate` is called with the online module and then with the EMA
    module, whose "loss" picks the best checkpoint. A checkpoint that differs in `must_match` is refused.
    If the stage has ended before under a smaller budget, `extends` holds its steps and seconds at that time.

    A new stage without a `max_batch_size` gets one if its batch would not fit in `memory` bytes.
    `static` says that a parameter which one step uses is used by all.

    SIGINT, SIGTERM and SIGHUP save a checkpoint and then raise `Interrupted`. Weights that have diverged are
    never saved: if training ends on them, it raises `Diverged`.
    """

    trainer: Trainable
    stream: Stream
    inputs_of: Callable[[Any], Mapping[str, Any]]
    budget: Budget
    folder: PathLike
    tracker: Tracker
    seed: int = 0
    validate: Validate | None = None
    checkpoints: CheckpointConfig = field(default_factory=CheckpointConfig)
    must_match: Mapping[str, Any] = field(default_factory=dict)
    extends: tuple[int, float] | None = None
    memory: float = math.inf
    static: bool = False

    def fit(self) -> tuple[int, float]:
        """Returns the stage's steps and seconds, over all resumptions."""
        must_match = {"seed": self.seed, **self.must_match}
        self.store = StageStore(self.trainer, self.folder, self.checkpoints, must_match)
        self.name, self.engine, self.engines = self.store.name, self.store.engine, self.trainer.engines
        for engine in self.engines.values() if self.engine.runtime.shards > 1 else ():
            engine.shard([other for other in self.engines.values() if other is not engine])
        # The caller's generators are restored, so later stages are the same whether or not this one trained.
        with seeded(seed_from(self.seed, self.name, self.engine.runtime.process_index), self.engine.device):
            record = self.store.restore() or {"seconds": 0.0, "samples": 0}
            if "data" in record:
                self.stream.load_state_dict(record["data"])
            self.meter = Meter(self.budget, self.engine.step, record["seconds"], record["samples"])
            self.timer = SaveTimer(self.checkpoints, self.budget, self.meter.seconds)
            seed = seed_from("watch", self.engine.runtime.process_index)
            self.watch = Watch(self.engines, seed, record.get("first_loss"))
            self.fitted, self.rehearsed = record.get("fitted"), False
            if self.budget.spent(self.engine.step, self.meter.seconds) < 1:
                self.tracker.begin(self.name, self.engine.step)
                patience = PATIENCE_AFTER_SIGNAL
                try:
                    with _caught_signals() as signals:
                        self._train(signals)
                    patience = PATIENCE
                except Exception:  # A checkpoint that is on its way is still good.
                    self.store.wait()
                    raise
                finally:
                    self.tracker.end(self.name)
                    self.store.copier.wait(patience)
        return self.engine.step, self.meter.seconds

    def _train(self, signals: list[int]) -> None:
        for engine in self.engines.values():
            engine.module.train()
        batches, meter, first_step = iter(self.stream), self.meter, self.engine.step + 1
        finished, agreed = False, ranks.LaggingLargest(meter.seconds, 0, False)
        while not finished:
            self._step(batches)
            # Every decision below rests on these values, so all ranks decide alike.
            seconds, signal_number, failed = agreed(meter.now(), signals[-1], bool(self.store.failure))
            meter.seconds = max(meter.seconds, seconds)
            if failed:
                self.store.wait()
            step = self.engine.step
            finished = self.budget.spent(step, meter.seconds) >= 1
            last = finished or bool(signal_number)
            if step == first_step and not last:
                self.store.prepare()
            # Weights that give no finite step, or have diverged, must not push good checkpoints out.
            due = last or (self.timer.due(step, meter.seconds) and self._check_health())
            if due or self.watch.due:
                self._check_health(finished)
                if not self.watch.look(last) and due:
                    due = False
                    self.timer.saved(meter.seconds, self.timer.cost)
            if due:
                self._checkpoint(validating=finished or not signal_number, last=last)
                # A signal that came while saving must not be lost with the end of the stage.
                (signal_number,) = ranks.largest(signals[-1])
            elif step % self.tracker.every_steps == 0 or meter.row_overdue:
                self._check_health()
                meter.catch_up()
                self._log(validation={})
            if signal_number:
                self.store.wait()
                raise Interrupted(self.name, step, int(signal_number))

    def _step(self, batches: Iterator[Any]) -> None:
        try:
            batch = next(batches)
        except StopIteration:
            raise InputError(f"The data of {self.name} ran out. Give the loop an endless stream.") from None
        step, runtime = self.engine.step, self.engine.runtime
        seed = seed_from(self.seed, self.name) + step * runtime.num_processes
        reseed(seed + runtime.process_index, self.engine.device)
        inputs = to_device(dict(self.inputs_of(batch)), self.engine.device)
        if not self.rehearsed:
            with seeded(0, self.engine.device), shared_coins(0):
                self._rehearse(inputs)
        self.watch.offer(inputs)
        spent = self.budget.spent(step + 0.5, self.meter.seconds)
        ended = (self.extends[0], self.budget.spent(*self.extends)) if self.extends else None
        with shared_coins(seed_from("coins", seed)):
            for engine in self.engines.values():
                engine.backward(**inputs)
                engine.update(spent, ended)
        self.meter.count(self.engine.step, batch_size(inputs.values()))

    def _rehearse(self, inputs: Mapping[str, Any]) -> None:
        engines, runtime, self.rehearsed = list(self.engines.values()), self.engine.runtime, True
        if self.engine.config.max_batch_size or self.memory == math.inf:
            self.fitted = None
        elif self.fitted or self.engine.step == 0:
            self.fitted = fit_batch(engines, inputs, self.memory, self.fitted)
            if limit := self.engine.config.max_batch_size:
                size = batch_size(inputs.values())
                runtime.print(f"{self.name}: to fit in memory, a batch of {size} is taken {limit} at a time.")
        if self.static and runtime.num_processes > 1 and runtime.shards == 1:
            settle_replicas(engines, inputs)

    def _check_health(self, finished: bool = False) -> bool:
        taken = [engine.check_health(finished) for engine in self.engines.values()]
        return all(taken)

    def _checkpoint(self, validating: bool, last: bool) -> None:
        meter, began = self.meter, self.meter.now()
        meter.catch_up()
        self.store.wait()
        # Each rank's batch-norm statistics follow its own batches; the main rank's are the ones kept.
        for engine in self.engines.values():
            ranks.copy_from_main([*engine.module.buffers(), *engine.ema_module.buffers()], engine.device)
        validation = {}
        if validating and self.validate:
            scores = partial(validate_module, self.engine, self.validate)
            online = scores(self.engine.module) if self.engine.ema else {}
            validation = {f"online/{name}": value for name, value in online.items()}
            validation |= scores(self.engine.ema_module)
        # The row is written first. If the save is then cut off, resuming removes the row.
        self._log(validation)
        progress = {"seconds": meter.seconds, "samples": meter.samples, "data": self.stream.state_dict()}
        progress |= {"budget": self.budget.model_dump(), "validation": validation}
        progress |= {"first_loss": self.watch.first, "fitted": self.fitted}
        self.store.save(progress, background=not last)
        self.timer.saved(*ranks.largest(meter.now(), meter.now() - began))

    def _log(self, validation: dict[str, float]) -> None:
        stats = {
            name if part == self.name else f"{part}/{name}": value
            for part, engine in self.engines.items()
            for name, value in engine.stats().items()
        }
        row = self.meter.row(self.engine.step, stats)
        row |= {f"validation/{name}": value for name, value in validation.items()}
        self.tracker.log(self.name, self.engine.step, row)


def seed_from(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that there is no generator state to save."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def validate_module(engine: Engine, validate: Validate, module: nn.Module) -> dict[str, float]:
    """Validates in eval mode and with the same noise each time, so that the scores compare."""
    seed = seed_from("validation", engine.runtime.process_index)
    with seeded(seed, engine.device), engine.gathered(module), engine.partners_gathered(), evaluating(module):
        return {name: float(value) for name, value in validate(module).items()}


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Yields a list that ends with the last signal to stop, or with 0. A second Ctrl-C does not wait."""
    caught = [0]

    def catch(number: int, _frame: object) -> None:
        if number == caught[-1] == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and under nohup a closed terminal is no reason to stop.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, catch) or signal.SIG_DFL)
        yield caught
