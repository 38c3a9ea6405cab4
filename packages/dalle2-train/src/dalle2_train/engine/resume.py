"""Saving a stage's engines, and bringing them back on every rank."""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike

from ..checkpoints import remote
from ..checkpoints.config import CheckpointConfig
from ..checkpoints.copier import Copier
from ..checkpoints.file import Checkpoint, check_fit, write_checkpoint
from ..checkpoints.folder import CheckpointFolder, remove_drafts
from ..checkpoints.record import SUFFIX, DamagedCheckpoint, Record
from . import ranks
from .engine import Engine
from .errors import Diverged

log = logging.getLogger(__name__)


@dataclass
class StageStore:
    """The checkpoints of one stage. Only the main process touches the disk; every rank makes each call."""

    name: str
    engines: Mapping[str, Engine]
    """By the prefix of their tensors' names; the stage's own engine has none."""
    path: PathLike
    config: CheckpointConfig
    must_match: dict[str, Any]

    def __post_init__(self) -> None:
        self.folder = CheckpointFolder(self.path)
        self.engine = self.engines[""]
        self.must_match = json.loads(json.dumps(self.must_match))
        self.copier = Copier(self.config.copy_to)

    def restore(self) -> Record | None:
        """Loads the latest checkpoint, if there is one, and returns its record."""
        record = ranks.on_main(self._load)
        if record:
            for engine in self.engines.values():
                state = engine.state_dict()
                ranks.copy_from_main(state.values(), engine.device)
                engine.load_state_dict(state)
        return record

    def share_buffers(self) -> None:
        """Each rank's batch-norm statistics follow its own batches; the main rank's are the ones kept."""
        for engine in self.engines.values():
            ranks.copy_from_main(chain(engine.module.buffers(), engine.averaged.buffers()), engine.device)

    def save(self, record: Record) -> None:
        ranks.on_main(lambda: self._write(record))

    def _tensors(self) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, engine in self.engines.items()
            for name, tensor in engine.state_dict().items()
        }

    def _write(self, record: Record) -> None:
        if not all(
            p.isfinite().all() for engine in self.engines.values() for p in engine.module.parameters()
        ):
            raise Diverged(
                f"The weights of {self.name} are not finite at step {self.engine.step}. Checkpoints saved "
                "before are intact. Lower the learning rate, then start again."
            )
        path = self.folder.path_of(self.engine.step)
        settings = {"engine": self.engine.config.model_dump(mode="json"), "must_match": self.must_match}
        write_checkpoint(path, self._tensors(), {"stage": self.name, **record, **settings})
        self.copier.send(self.name, self.folder)
        self.folder.prune(self.config.keep_last, self.copier.in_use())

    def _load(self) -> Record | None:
        remove_drafts(self.folder.path)
        if checkpoint := self.folder.open_to_resume():
            return self._take(checkpoint, checkpoint.path)
        if (source := self.config.load_from) is None:
            return None
        one_file = source.partition("?")[0].endswith((SUFFIX, ".pt", ".pth"))
        url = source if one_file else remote.address(source, self.name, "latest")
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder.path) as scratch:
            try:
                checkpoint = Checkpoint(remote.download(url, Path(scratch)))
            except remote.NothingThere:
                if one_file:
                    raise
                log.warning("There is no checkpoint at %s, so %s starts from its first step.", url, self.name)
                return None
            if (stage := checkpoint.record.get("stage", self.name)) != self.name:
                log.warning("%s is of %s, so %s starts from its first step.", url, stage, self.name)
                return None
            record = self._take(checkpoint, url)
            write_checkpoint(self.folder.path_of(self.engine.step), self._tensors(), record)
            if not one_file:
                self._fetch_best(remote.address(source, self.name, "best"), Path(scratch, "best"))
        return record

    def _fetch_best(self, url: str, scratch: Path) -> None:
        """Without it, the next checkpoint would pass for the best and be copied over a better one."""
        scratch.mkdir()
        try:
            best = Checkpoint(remote.download(url, scratch))
        except remote.NothingThere:
            return
        except DamagedCheckpoint as error:
            log.warning("%s is damaged (%s), and is left out.", url, error.cause)
            return
        same_run = not any(_changes(best.record["must_match"], self.must_match))
        if same_run and best.record["step"] < self.engine.step:
            write_checkpoint(self.folder.path_of(best.record["step"]), best, best.record)

    def _take(self, checkpoint: Checkpoint, source: object) -> Record:
        record = checkpoint.record
        if "must_match" not in record:
            raise CheckpointError(f"{source} was saved by a trainer. Read it with that trainer's `load`.")
        for change in _changes(record["must_match"], self.must_match):
            raise CheckpointError(
                f"{source} cannot be resumed: {change}. Restore that, or train into a new folder."
            )
        check_fit(checkpoint, self._tensors(), source)
        for change in _changes(record["engine"], self.engine.config.model_dump(mode="json")):
            log.warning("%s goes on with a changed setting: %s.", self.name, change)
        for prefix, engine in self.engines.items():
            engine.load_state_dict(checkpoint.part(prefix))
        return record


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], path: str = "") -> Iterator[str]:
    """Keys that only one side has are passed over: releases add options."""
    for key, old in then.items():
        new = now.get(key, old)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{path}{key}.")
        elif old != new:
            yield f"{path}{key} was {old!r} and is now {new!r}"
