"""Where a run's metrics go: its own JSONL file, the console, TensorBoard and Weights & Biases."""

import json
import logging
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_core.errors import import_extra
from diffusion_core.files import PathLike, atomic_path, write_json
from diffusion_core.versions import check_stamp, read_stamped

from ..layout import SAMPLES, preview_name
from .bar import Bar
from .config import TrackerConfig, WandbConfig

if TYPE_CHECKING:
    from .runtime import Runtime

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Of metrics.jsonl and wandb.json.
FILE_NAME = "metrics.jsonl"


class Sink:
    """One destination for metrics. It overrides what it needs."""

    def begin(self, stage: str, step: int) -> None:
        """The stage continues after `step`. Any rows beyond it come from work that was lost."""

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        """Takes one row of the stage that has begun."""

    def end(self, stage: str) -> None:
        """The stage has stopped, finished or not."""

    def close(self) -> None:
        """The run has stopped."""


class Tracker(AbstractContextManager["Tracker"]):
    """Hands each call to every sink. A sink that fails gets one warning, and is tried again each time."""

    def __init__(self, sinks: Iterable[Sink] = (), every_steps: int = 20) -> None:
        self.sinks = list(sinks)
        self.every_steps = every_steps
        self._failed: set[Sink] = set()

    def begin(self, stage: str, step: int) -> None:
        self._tell("begin", stage, step)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self._tell("log", stage, step, metrics)

    def end(self, stage: str) -> None:
        self._tell("end", stage)

    def __exit__(self, *_: object) -> None:
        self._tell("close")

    def _tell(self, method: str, *arguments: Any) -> None:
        for sink in self.sinks:
            try:
                getattr(sink, method)(*arguments)
            except Exception as error:
                if sink not in self._failed:
                    log.warning("%s failed: %s. Training goes on.", type(sink).__name__, error)
                self._failed.add(sink)


def open_tracker(
    config: TrackerConfig, run_folder: PathLike, runtime: "Runtime | None" = None, held_out: bool = True
) -> Tracker:
    """The trackers that `config` asks for. Only the main process writes; use the result in `with`.

    Without `held_out`, validation uses the training data.
    """
    folder = Path(run_folder)
    sinks: list[Sink] = [JsonlSink(folder)]
    if config.console:
        sinks.append(ConsoleSink(folder, held_out))
    if config.tensorboard:
        sinks.append(TensorBoardSink(folder))
    if config.wandb:
        sinks.append(WandbSink(folder, config.wandb))
    # Sinks write nothing until they are called, so every process has now reported a missing extra.
    return Tracker(sinks if runtime is None or runtime.is_main_process else (), config.every_steps)


def iter_metrics(run_folder: PathLike) -> Iterator[dict[str, Any]]:
    """The rows in order, each with `stage`, `step` and its metrics. A line that was cut short is left out."""
    path = Path(run_folder) / FILE_NAME
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and {"stage", "step"} <= row.keys():
                check_stamp(row, FORMAT_VERSION, path)
                yield row


def read_metrics(run_folder: PathLike) -> list[dict[str, Any]]:
    return list(iter_metrics(run_folder))


class JsonlSink(Sink):
    """The run's own log, with one JSON object per line."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / FILE_NAME

    def begin(self, stage: str, step: int) -> None:
        kept = (row for row in iter_metrics(self.path.parent) if row["stage"] != stage or row["step"] <= step)
        with atomic_path(self.path) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in kept)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN, and strict readers refuse the whole line for one.
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        row = {"format_version": FORMAT_VERSION, "stage": stage, "step": step, **finite}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")


class ConsoleSink(Sink):
    def __init__(self, run_folder: Path, held_out: bool) -> None:
        self.folder, self.held_out, self.bar = run_folder, held_out, Bar()

    def begin(self, stage: str, step: int) -> None:
        self.bar.say(f"{stage}: resuming from step {step:,}" if step else f"{stage}: training")

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        progress = metrics["progress"]
        parts = [f"{stage}: step {step:,}", f"loss {metrics['loss']:.4f}"]
        if self.held_out and "validation/loss" in metrics:
            parts.append(f"held out {metrics['validation/loss']:.4f}")
        parts.append(f"{metrics['samples_per_second']:,.0f} samples/s")
        if metrics.get("skipped_steps"):
            parts.append(f"{metrics['skipped_steps']:,.0f} skipped")
        time = timedelta(seconds=round(metrics["seconds" if progress >= 1 else "seconds_left"]))
        text = ", ".join([*parts, f"done in {time}" if progress >= 1 else f"{time} left"])
        if progress >= 1 or "validation/loss" in metrics:
            self.bar.say(text)
            if (preview := self.folder / SAMPLES / stage / preview_name(step)).is_file():
                self.bar.say(f"{stage}: sample images in {preview}")
        else:
            self.bar.show(progress, text)

    def end(self, stage: str) -> None:
        self.bar.close()


class TensorBoardSink(Sink):
    """Writes one TensorBoard run per stage."""

    def __init__(self, run_folder: Path) -> None:
        import_extra("tensorboard", "dalle2-train", "tensorboard")
        self.folder = run_folder / "tensorboard"
        self._writer: Any = None

    def begin(self, stage: str, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self.folder / stage), purge_step=step + 1)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(f"{stage}/{name}", value, step)
        self._writer.flush()

    def end(self, stage: str) -> None:
        self._writer.close()


class WandbSink(Sink):
    """Rows cannot be taken back there, so `wandb.json` notes the last step sent, and none is sent twice."""

    def __init__(self, run_folder: Path, config: WandbConfig) -> None:
        self.wandb = import_extra("wandb", "dalle2-train", "wandb")
        self.config = config
        self.path = run_folder / "wandb.json"
        self._state: dict[str, Any] = {}
        self._run: Any = None

    def begin(self, stage: str, step: int) -> None:
        if self._run is None:
            self._start()
        self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        # Connecting can take a minute to fail, so only a new stage tries again.
        if self._run is None or step <= self._state["sent"].get(stage, 0):
            return
        self._state["sent"][stage] = step
        write_json(self.path, self._state)
        self._run.log({f"{stage}/{name}": value for name, value in {**metrics, "step": step}.items()})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()

    def _start(self) -> None:
        run_id = self.config.id or secrets.token_hex(4)
        self._state = {"format_version": FORMAT_VERSION, "id": run_id, "sent": {}}
        if self.path.exists():
            stored = read_stamped(self.path, FORMAT_VERSION)
            if self.config.id in (None, stored["id"]):
                self._state = stored
        write_json(self.path, self._state)
        options = self.config.model_dump() | {"id": self._state["id"]}
        # It would otherwise take over stderr, and record every redraw of the progress bar.
        settings = self.wandb.Settings(console="off")
        self._run = self.wandb.init(**options, dir=str(self.path.parent), resume="allow", settings=settings)
