"""A stage's checkpoints. Latest and best are worked out from the files, so no index can go stale."""

import logging
import math
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike

from .file import SUFFIX, Checkpoint, DamagedCheckpoint, read_record

log = logging.getLogger(__name__)


class CheckpointFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._losses: dict[Path, float] = {}

    def path_of(self, step: int) -> Path:
        return self.path / f"step-{step:09d}{SUFFIX}"

    def paths(self) -> list[Path]:
        """The checkpoints, oldest first."""
        return sorted(p for p in self.path.glob(f"step-*{SUFFIX}") if re.fullmatch(r"step-\d{9}", p.stem))

    def latest(self) -> Path | None:
        return max(self.paths(), default=None)

    def best(self) -> Path | None:
        """The one with the lowest validation loss, if any was validated."""
        self._losses = {path: self._loss(path) for path in self.paths()}
        validated = [path for path, loss in self._losses.items() if math.isfinite(loss)]
        return min(reversed(validated), key=self._losses.__getitem__, default=None)

    def newest_whole(self) -> Checkpoint | None:
        """Warns of newer ones that are damaged. It changes nothing, since the run may be training."""
        for path in reversed(self.paths()):
            try:
                return Checkpoint(path)
            except DamagedCheckpoint as error:
                log.warning("%s is damaged (%s), and is skipped.", path, error.cause)
        return None

    def open_to_resume(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are set aside, never deleted."""
        paths, checkpoint = self.paths(), self.newest_whole()
        if checkpoint is not None:
            for damaged in paths[paths.index(Path(checkpoint.path)) + 1 :]:
                damaged.replace(f"{damaged}.damaged")
        elif paths:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged. "
                "Restore one from a copy, or move the folder away to train anew."
            )
        return checkpoint

    def prune(self, keep_last: int | None, in_use: Collection[Path] = ()) -> None:
        if keep_last is not None:
            kept = {self.best(), *in_use}
            for path in self.paths()[:-keep_last]:
                if path not in kept:
                    path.unlink()

    def _loss(self, path: Path) -> float:
        if path in self._losses:
            return self._losses[path]
        try:
            return read_record(path).get("validation", {}).get("loss", math.inf)
        except DamagedCheckpoint:
            return math.inf


def remove_drafts(folder: Path, deep: bool = False) -> None:
    """Removes what a process that was killed while writing left behind: ours, and safetensors' own."""
    for pattern in ".partial-*", ".tmp??????":
        for draft in list(folder.rglob(pattern) if deep else folder.glob(pattern)):
            if draft.is_dir():
                shutil.rmtree(draft)
            draft.unlink(missing_ok=True)
