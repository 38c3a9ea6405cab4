"""Progress and time left: a bar on a terminal, and an occasional line in a log file."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from .tracker import Sink

_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 20


class ConsoleSink(Sink):
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._shown_at = -math.inf

    def begin(self, stage: str, step: int) -> None:
        self.console.print(f"{stage}: resuming from step {step:,}" if step else f"{stage}: training")
        self._shown_at = time.monotonic()
        if self.console.is_terminal:
            columns = (BarColumn(12), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=self.console, auto_refresh=False, transient=True)
            self._bar.add_task(stage, total=1)
            self._bar.start()

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        progress = metrics.get("progress")
        waited = time.monotonic() - self._shown_at
        if progress is None or progress >= 1 or "validation/loss" in metrics:
            self.console.print(_describe(stage, step, metrics))
        elif self._bar and waited >= _SECONDS_BETWEEN_REDRAWS:
            text = _describe(stage, step, metrics)
            self._bar.update(self._bar.task_ids[0], completed=progress, description=text, refresh=True)
        elif waited >= _SECONDS_BETWEEN_LINES:
            self.console.print(_describe(stage, step, metrics))
        else:
            return
        self._shown_at = time.monotonic()

    def end(self, stage: str) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _describe(stage: str, step: int, metrics: Mapping[str, float]) -> str:
    if "progress" not in metrics:
        return ", ".join([f"{stage}: step {step:,}", *(f"{name} {v:.4g}" for name, v in metrics.items())])
    parts = [f"{stage}: step {step:,}", f"loss {metrics['loss']:.4f}"]
    if "validation/loss" in metrics:
        parts.append(f"held out {metrics['validation/loss']:.4f}")
    parts.append(f"{metrics['samples_per_second']:,.0f} samples/s")
    if metrics.get("skipped_steps"):
        parts.append(f"{metrics['skipped_steps']:,.0f} skipped")
    if metrics["progress"] >= 1:
        return ", ".join([*parts, f"done in {timedelta(seconds=round(metrics['seconds']))}"])
    return ", ".join([*parts, f"{timedelta(seconds=round(metrics['seconds_left']))} left"])
