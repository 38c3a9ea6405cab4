"""All of a run's trackers behind one object. A failing tracker never stops training."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_core.files import PathLike

from .config import TrackerConfig
from .jsonl import JsonlSink
from .sink import ConsoleSink, Sink, TensorBoardSink
from .wandb import WandbSink

if TYPE_CHECKING:
    from ..runtime import Runtime

log = logging.getLogger(__name__)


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


def open_tracker(config: TrackerConfig, run_folder: PathLike, runtime: "Runtime | None" = None) -> Tracker:
    """The trackers that `config` asks for. Only the main process writes; use the result in `with`."""
    folder = Path(run_folder)
    sinks: list[Sink] = [JsonlSink(folder)]
    if config.console:
        sinks.append(ConsoleSink())
    if config.tensorboard:
        sinks.append(TensorBoardSink(folder))
    if config.wandb:
        sinks.append(WandbSink(folder, config.wandb))
    # Sinks write nothing until they are called, so every process has now reported a missing extra.
    return Tracker(sinks if runtime is None or runtime.is_main_process else (), config.every_steps)
