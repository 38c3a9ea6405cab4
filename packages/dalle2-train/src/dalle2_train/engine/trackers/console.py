"""The console's view of a stage: its loss, its speed and the time left."""

from collections.abc import Mapping
from datetime import timedelta

from .bar import Bar
from .sink import Sink


class ConsoleSink(Sink):
    def __init__(self) -> None:
        self.bar = Bar()

    def begin(self, stage: str, step: int) -> None:
        self.bar.say(f"{stage}: resuming from step {step:,}" if step else f"{stage}: training")

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        progress, text = metrics["progress"], _describe(stage, step, metrics)
        if progress >= 1 or "validation/loss" in metrics:
            self.bar.say(text)
        else:
            self.bar.show(progress, text)

    def end(self, stage: str) -> None:
        self.bar.close()


def _describe(stage: str, step: int, metrics: Mapping[str, float]) -> str:
    parts = [f"{stage}: step {step:,}", f"loss {metrics['loss']:.4f}"]
    if "validation/loss" in metrics:
        parts.append(f"held out {metrics['validation/loss']:.4f}")
    parts.append(f"{metrics['samples_per_second']:,.0f} samples/s")
    if metrics.get("skipped_steps"):
        parts.append(f"{metrics['skipped_steps']:,.0f} skipped")
    if metrics["progress"] >= 1:
        return ", ".join([*parts, f"done in {timedelta(seconds=round(metrics['seconds']))}"])
    return ", ".join([*parts, f"{timedelta(seconds=round(metrics['seconds_left']))} left"])
