"""The training loop of one stage: resume, step until the budget is spent, report, validate and save."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike
from diffusion_core.pretrained import evaluating

from ..checkpoints.config import CheckpointConfig
from ..checkpoints.copier import PATIENCE, PATIENCE_AFTER_SIGNAL
from ..trackers.console import ConsoleSink
from ..trackers.tracker import Tracker
from . import ranks
from .batches import batch_size, to_device
from .config import Budget
from .engine import Engine
from .errors import Interrupted
from .resume import StageStore
from .seeds import reseed, seed_from, seeded
from .signals import StopRequest
from .timer import SaveTimer

_MOST_SECONDS_BETWEEN_ROWS = 10

Validate = Callable[[nn.Module], Mapping[str, float]]


class Stream(Protocol):
    """Endless batches. Its state counts those handed out, is JSON and is the same on every rank."""

    def __iter__(self) -> Iterator[Any]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass(frozen=True)
class FitResult:
    """Totals over all resumptions, the last validation, and whether this call took any step."""

    steps: int
    seconds: float
    samples: int
    validation: dict[str, float]
    trained: bool


def fit(
    engine: Engine,
    stream: Stream,
    inputs_of: Callable[[Any], Mapping[str, Any]],
    *,
    budget: Budget,
    name: str,
    folder: PathLike,
    seed: int = 0,
    tracker: Tracker | None = None,
    validate: Validate | None = None,
    checkpoints: CheckpointConfig | None = None,
    partners: Mapping[str, Engine] | None = None,
    clip_identity: str | None = None,
    must_match: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    extends: tuple[int, float] | None = None,
) -> FitResult:
    """Trains `engine` until `budget` is spent, going on from the latest checkpoint in `folder`.

    `inputs_of` turns a batch into the keywords of the loss. `partners`, such as a GAN's critic, take their
    own step on the same keywords, after `engine`. At each checkpoint, on every rank, `validate` gets the
    online and then the averaged module, whose "loss" picks the best. `metadata` is stored; so is
    `must_match`, and a checkpoint that differs in it is refused. `extends` has the steps and seconds at
    which the stage ended before, if it did.

    SIGINT, SIGTERM and SIGHUP save, then raise `Interrupted`.
    """
    engines = {"": engine} | {f"{role}/": partner for role, partner in (partners or {}).items()}
    identity = clip_identity or getattr(getattr(engine.module, "config", None), "clip_identity", None)
    fixed = {
        "seed": seed,
        "clip_identity": identity,
        **engine.config.model_dump(include={"optimizer", "use_ema"}),
    }
    store = StageStore(
        name, engines, folder, checkpoints or CheckpointConfig(), {**fixed, **(must_match or {})}
    )
    if tracker is None:
        tracker = Tracker([ConsoleSink()] if engine.accelerator.is_main_process else [])
    notes = {"clip_identity": identity, "budget": budget.model_dump(), "metadata": dict(metadata or {})}
    ended = (extends[0], budget.spent(*extends)) if extends else None
    # The caller's generators end as they began, so what follows is the same whether or not this trained.
    with seeded(seed_from(seed, name, engine.accelerator.process_index), engine.device):
        own_seed = seed_from(seed, name)
        return _Loop(store, stream, inputs_of, budget, tracker, validate, own_seed, notes, ended).run()


@dataclass
class _Loop:
    store: StageStore
    stream: Stream
    inputs_of: Callable[[Any], Mapping[str, Any]]
    budget: Budget
    tracker: Tracker
    validate: Validate | None
    seed: int
    notes: dict[str, Any]
    ended: tuple[int, float] | None

    def __post_init__(self) -> None:
        self.engine, self.name = self.store.engine, self.store.name
        self.engines = self.store.engines.values()
        record = self.store.restore() or {}
        if record:
            self.stream.load_state_dict(record["data"])
        self.seconds: float = record.get("seconds", 0.0)
        self.samples: int = record.get("samples", 0)
        self.validation: dict[str, float] = record.get("validation", {})
        self.first_step, self.first_seconds = self.engine.step, self.seconds
        self.logged_at = self.seconds
        self.timer = SaveTimer(self.store.config, self.budget, self.seconds)
        self.unlogged_samples = 0
        self.started = time.monotonic() - self.seconds

    def run(self) -> FitResult:
        if self.budget.spent(self.engine.step, self.seconds) < 1:
            self.tracker.begin(self.name, self.engine.step)
            patience = PATIENCE_AFTER_SIGNAL
            try:
                with StopRequest() as stop:
                    self._train(stop)
                patience = PATIENCE
            finally:
                self.tracker.end(self.name)
                self.store.copier.wait(patience)
        trained = self.engine.step > self.first_step
        return FitResult(self.engine.step, self.seconds, self.samples, self.validation, trained)

    def _train(self, stop: StopRequest) -> None:
        for engine in self.engines:
            engine.module.train()
        batches = iter(self.stream)
        finished = False
        while not finished:
            self._step(batches)
            if self.engine.step == self.first_step + 1:
                self._start_clock()
            # Every decision below rests on these two, so all ranks make it together.
            self.seconds, stopping = ranks.largest(time.monotonic() - self.started, stop.number)
            step = self.engine.step
            finished = self.budget.spent(step, self.seconds) >= 1
            # Weights that give no finite step must not push good checkpoints out.
            if finished or stopping or (self.timer.due(step, self.seconds) and self._healthy()):
                self._checkpoint(finished, validating=finished or not stopping)
                # A signal that came while saving must not be lost with the end of the stage.
                (stopping,) = ranks.largest(stop.number)
            elif (
                step % self.tracker.every_steps == 0
                or self.seconds - self.logged_at >= _MOST_SECONDS_BETWEEN_ROWS
            ):
                self._healthy()
                self._log({})
            if stopping:
                raise Interrupted(self.name, step, int(stopping))

    def _start_clock(self) -> None:
        """The first step is free: it imports and compiles, which can outlast the warm-up."""
        started = time.monotonic() - self.seconds
        self.logged_at -= ranks.largest(started - self.started)[0]
        self.started = started

    def _step(self, batches: Iterator[Any]) -> None:
        try:
            batch = next(batches)
        except StopIteration:
            raise InputError(f"The data of {self.name} ran out. Give `fit` an endless stream.") from None
        step, accelerator = self.engine.step, self.engine.accelerator
        reseed(self.seed + step * accelerator.num_processes + accelerator.process_index, self.engine.device)
        inputs = dict(self.inputs_of(batch))
        if len(self.engines) > 1:
            inputs = to_device(inputs, self.engine.device)
        spent = self.budget.spent(step + 0.5, self.seconds)
        for engine in self.engines:
            engine.backward(**inputs)
            engine.update(spent, self.ended)
        self.unlogged_samples += batch_size(((), inputs))

    def _healthy(self, finished: bool = False) -> bool:
        health = [engine.check_health(finished) for engine in self.engines]
        return all(health)

    def _checkpoint(self, finished: bool, validating: bool) -> None:
        self._healthy(finished)
        began = time.monotonic()
        self.store.share_buffers()
        self.validation = self._validate() if validating else {}
        # The row comes first: if the save never ends, resuming takes the row back.
        self._log({f"validation/{name}": value for name, value in self.validation.items()})
        progress = {"step": self.engine.step, "seconds": self.seconds, "samples": self.samples}
        ranks_used = self.engine.accelerator.num_processes
        state = {"data": self.stream.state_dict(), "validation": self.validation, "processes": ranks_used}
        self.store.save({**progress, **state, **self.notes})
        self.timer.saved(*ranks.largest(time.monotonic() - self.started, time.monotonic() - began))

    def _validate(self) -> dict[str, float]:
        if self.validate is None:
            return {}
        modules = {"online/": self.engine.module} if self.engine.average else {}
        metrics: dict[str, float] = {}
        for prefix, module in (modules | {"": self.engine.averaged}).items():
            # The same noise each time, so that the losses of different steps and weights compare.
            seed = seed_from(self.seed, self.engine.accelerator.process_index)
            with seeded(seed, self.engine.device), evaluating(module):
                metrics |= {prefix + name: float(value) for name, value in self.validate(module).items()}
        return metrics

    def _log(self, validation: dict[str, float]) -> None:
        metrics = {
            prefix + name: value
            for prefix, engine in self.store.engines.items()
            for name, value in engine.statistics().items()
        }
        losses = [f"{prefix}loss" for prefix in self.store.engines]
        own = self.unlogged_samples
        samples, *sums = ranks.total(own, *(metrics[name] * own for name in losses))
        metrics |= {name: value / samples for name, value in zip(losses, sums, strict=True)}
        self.samples += int(samples)
        metrics |= {
            "samples": self.samples,
            "samples_per_second": samples / max(self.seconds - self.logged_at, 1e-9),
            "seconds": self.seconds,
            "seconds_left": self._seconds_left(),
            "progress": self.budget.spent(self.engine.step, self.seconds),
        }
        self.tracker.log(self.name, self.engine.step, metrics | validation)
        self.logged_at, self.unlogged_samples = self.seconds, 0

    def _seconds_left(self) -> float:
        limits = [] if self.budget.seconds is None else [self.budget.seconds - self.seconds]
        if self.budget.steps is not None:
            pace = (self.seconds - self.first_seconds) / (self.engine.step - self.first_step)
            limits.append((self.budget.steps - self.engine.step) * pace)
        return max(min(limits), 0.0)
