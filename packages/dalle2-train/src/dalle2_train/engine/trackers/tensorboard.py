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
