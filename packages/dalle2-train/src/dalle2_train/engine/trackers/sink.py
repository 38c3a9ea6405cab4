"""What a tracker is told, and the two trackers that keep no file of ours: the console and TensorBoard."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from diffusion_core.errors import import_extra

from .bar import Bar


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
