"""Weights & Biases: one of its runs per run folder, with a step axis for each stage."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusion_core.errors import import_extra
from diffusion_core.files import write_json
from diffusion_core.versions import read_stamped

from .config import WandbConfig
from .sink import Sink

FORMAT_VERSION = 1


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
        run, self._run = self._run, None
        if run is not None:
            run.finish()

    def _start(self) -> None:
        self._state = {
            "format_version": FORMAT_VERSION,
            "id": self.config.id or secrets.token_hex(4),
            "sent": {},
        }
        if self.path.exists():
            stored = read_stamped(self.path, FORMAT_VERSION)
            if self.config.id in (None, stored["id"]):
                self._state = stored
        write_json(self.path, self._state)
        options = self.config.model_dump() | {"id": self._state["id"]}
        # It would otherwise take over stderr, and record every redraw of the progress bar.
        settings = self.wandb.Settings(console="off")
        self._run = self.wandb.init(**options, dir=str(self.path.parent), resume="allow", settings=settings)
