"""Saving a stage's engines from every rank while training goes on, and bringing them back on every rank."""

import json
import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path

from . import launcher, ranks
from .checkpoints import remote
from .checkpoints.file import (
    FORMAT_VERSION,
    Checkpoint,
    DamagedCheckpoint,
    Record,
    Trainable,
    clip_identity,
    contents_of,
    first_format_of,
    load_checkpoint,
)
from .checkpoints.folder import CheckpointFolder, remove_drafts
from .checkpoints.remote import Copier
from .checkpoints.writing import Snapshot, StagingBuffer
from .config import CheckpointConfig
from .engine import Engine
from .errors import Diverged
from .memory import host_memory
from .shards import total_norm

log = logging.getLogger(__name__)

# The share of a machine's memory that may be kept for writing checkpoints in the background.
_COPY_SHARE = 1 / 8


class StageStore:
    """The checkpoints of one stage. One that differs in `must_match` is refused."""

    def __init__(
        self, trainer: Trainable, path: PathLike, config: CheckpointConfig, must_match: dict[str, Any]
    ) -> None:
        self.trainer, self.engines, self.config = trainer, trainer.engines, config
        self.folder = CheckpointFolder(path)
        self.name, self.engine = next(iter(self.engines.items()))
        own = self.engine.config.model_dump(include={"optimizer", "use_ema"})
        own["clip_identity"] = clip_identity(trainer)
        self.must_match = json.loads(json.dumps(own | must_match))  # Tuples become lists, as in a file.
        self.copier, self.first_format = Copier(config.copy_to), FORMAT_VERSION
        self.failure: BaseException | None = None  # Of the last write, until `wait` raises it.
        self._writer: threading.Thread | None = None
        self._staging = StagingBuffer()

    def restore(self) -> Record | None:
        """Every rank gets the latest checkpoint, if there is one, and its record. The main one checks it."""
        if record := ranks.on_main(self._load):
            self.first_format = first_format_of(record)
        if record and self.engine.runtime.shards > 1:
            path = self.folder.path_of(record["step"])
            ranks.see_files(self.folder.path, [path])
            read = partial(_load_checked, path, self.engines)
            ranks.results_of(None if self.engine.runtime.is_main_process else read)
        elif record:
            for engine in self.engines.values():
                state = engine.state_dict()
                ranks.copy_from_main(state.values(), engine.device)
                engine.load_state_dict(state)
        return record

    def prepare(self) -> None:
        """Gets the memory for `save` ready beside training. Call it once the optimizers have their state."""
        snapshot = Snapshot(contents_of(self.trainer)[0], together=True)
        if _fits_on_host(snapshot):
            self._start(self._staging.touch, snapshot.own_size)

    def save(self, progress: Record, background: bool = False) -> None:
        """Every rank calls this. In the `background`, it takes only as long as copying the rank's part."""
        self.wait()
        weights = chain.from_iterable(engine.module.parameters() for engine in self.engines.values())
        if not total_norm(weights).isfinite():
            raise Diverged(f"The weights of {self.name} are not finite at step {self.engine.step:,}.")
        tensors, record = contents_of(self.trainer)
        processes = self.engine.runtime.num_processes
        record |= {"stage": self.name, "processes": processes, "must_match": self.must_match, **progress}
        record["first_format"] = self.first_format
        snapshot = Snapshot(tensors, together=True)
        if background := background and _fits_on_host(snapshot):
            snapshot.freeze(self._staging)
        else:
            self._staging = StagingBuffer()
        self._start(self._write, snapshot, deepcopy(record))
        if not background:
            self.wait()

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises on every rank if it could not be written."""
        if self._writer:
            self._writer.join()
        failure, self.failure, self._writer = self.failure, None, None
        if failure:
            raise failure

    def _start(self, job: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                job(*arguments)
            except BaseException as error:
                self.failure = error

        self._writer = threading.Thread(target=run, daemon=True)
        self._writer.start()

    def _write(self, snapshot: Snapshot, record: Record) -> None:
        def tidy() -> None:
            self.copier.send(self.name, self.folder)
            self.folder.prune(self.config.keep_last, self.copier.in_use())

        snapshot.write(self.folder.path_of(record["step"]), record)
        ranks.results_of(tidy if self.engine.runtime.is_main_process else None, background=True)

    def _load(self) -> Record | None:
        remove_drafts(self.folder.path)
        for place in self.config.copy_to:
            remote.warn_if_public(place)
        if checkpoint := self.folder.open_to_resume():
            return self._take(checkpoint, checkpoint.path)
        if (source := self.config.load_from) is None:
            return None
        if remote.names_one_file(source):
            return self._take_copy(source)
        latest = remote.address(source, self.name, "latest")
        try:
            record = self._take_copy(latest)
        except remote.NothingThere:
            log.warning("There is no checkpoint at %s, so %s starts from its first step.", latest, self.name)
            return None
        self._fetch_best(remote.address(source, self.name, "best"))
        return record

    @contextmanager
    def _fetched(self, url: str) -> Iterator[Checkpoint]:
        """Downloads to the checkpoints' own disk, which has room for such a file."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with remote.fetched(url, self.folder.path) as checkpoint:
            yield checkpoint

    def _take_copy(self, url: str) -> Record | None:
        with self._fetched(url) as checkpoint:
            if (stage := checkpoint.record.get("stage", self.name)) != self.name:
                log.warning("%s is of %s, so %s starts from its first step.", url, stage, self.name)
                return None
            record = self._take(checkpoint, url)
            self._keep(checkpoint)
            return record

    def _fetch_best(self, url: str) -> None:
        """Without it, the next checkpoint would pass for the best and be copied over a better one."""
        try:
            with self._fetched(url) as best:
                same_run = not any(_changes(best.record["must_match"], self.must_match))
                if same_run and best.record["step"] < self.engine.step:
                    self._keep(best)
        except remote.NothingThere:
            pass
        except DamagedCheckpoint as error:
            log.warning("%s is damaged (%s), and is left out.", url, error.cause)

    def _keep(self, checkpoint: Checkpoint) -> None:
        with atomic_path(self.folder.path_of(checkpoint.record["step"])) as draft:
            shutil.copyfile(checkpoint.path, draft)

    def _take(self, checkpoint: Checkpoint, source: object) -> Record:
        record = checkpoint.record
        if "must_match" not in record:
            raise CheckpointError(f"{source} was saved by a trainer. Read it with that trainer's `load`.")
        if change := next(_changes(record["must_match"], self.must_match), None):
            raise CheckpointError(
                f"{source} cannot be resumed: {change}. Restore that, or train into a new folder."
            )
        load_checkpoint(checkpoint, self.engines, source)
        options = record["engines"][self.name] | ({"max_batch_size": None} if record.get("fitted") else {})
        for change in _changes(options, self.engine.config.model_dump(mode="json")):
            log.warning("%s resumes with a changed setting: %s.", self.name, change)
        return record


def _fits_on_host(snapshot: Snapshot) -> bool:
    return snapshot.own_size * launcher.neighbours() <= _COPY_SHARE * host_memory()


def _load_checked(path: Path, engines: Mapping[str, Engine]) -> None:
    load_checkpoint(Checkpoint(path, checked=True), engines, path)


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], path: str = "") -> Iterator[str]:
    """Keys that only one side has are ignored, because releases add options."""
    for key, old in then.items():
        new = now.get(key, old)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{path}{key}.")
        elif old != new:
            yield f"{path}{key} was {old!r} and is now {new!r}"
