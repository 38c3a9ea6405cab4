"""TensorBoard, with one of its runs per stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusion_core.errors import import_extra

from .sink import Sink


class TensorBoardSink(Sink):
    def __init__(self, run_folder: Path) -> None:
        import_extra("tensorboard", "dalle2-train", "tensorboard")
        self.folder = run_folder / "tensorboard"
        self._writers: dict[str, Any] = {}

    def begin(self, stage: str, step: int) -> None:
        self.end(stage)
        self._open(stage, purge_step=step + 1)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        writer = self._writers.get(stage) or self._open(stage, purge_step=None)
        for name, value in metrics.items():
            writer.add_scalar(f"{stage}/{name}", value, step)
        writer.flush()

    def end(self, stage: str) -> None:
        if writer := self._writers.pop(stage, None):
            writer.close()

    def close(self) -> None:
        for stage in list(self._writers):
            self.end(stage)

    def _open(self, stage: str, purge_step: int | None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        self._writers[stage] = SummaryWriter(str(self.folder / stage), purge_step=purge_step)
        return self._writers[stage]
