"""A run's folder: its record, its lock and its data. The folder can be moved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import field_validator
from typing_extensions import TypedDict

from dalle2_data import Source
from dalle2_data.files.names import as_url, is_local, is_pipe
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike, write_json
from diffusion_core.versions import stamp

from .. import layout
from ..engine.checkpoints.folder import remove_drafts
from ..stages import SPECS
from ..stages.data import DataOpening, open_data
from ..stages.spec import Settings
from .config import RunConfig, merged

FORMAT_VERSION = 1


class Trained(TypedDict):
    steps: int
    seconds: float


class RunRecord(Config):
    """The content of `run.json`."""

    data: str | None  # None for data from Python.
    data_fingerprint: str
    finished: dict[str, Trained]
    config: RunConfig
    inherited: tuple[str, ...] | None = None  # The stages that start from the weights of --from.

    @field_validator("config", mode="before")
    @classmethod
    def _keep_the_first_rules(cls, config: Any) -> Any:
        """Version 0.1 read data in its own way, and stored no word of that."""
        return merged({"data": {"rules": 1}}, config) if isinstance(config, dict) else config


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.record_file = self.path / layout.RUN_FILE
        self.clip = self.path / layout.CLIP
        self.embeddings = self.path / layout.EMBEDDINGS
        self.checkpoints = self.path / layout.CHECKPOINTS

    @property
    def exists(self) -> bool:
        return self.record_file.is_file()

    @cached_property
    def record(self) -> RunRecord:
        """Read on first use, and again once the folder is locked."""
        if not self.exists:
            raise CheckpointError(f"{self.path} holds no run.json. Give the --out folder of a training run.")
        remedy = "Restore it, or give a new --out."
        return layout.read_record(self.record_file, FORMAT_VERSION, RunRecord, remedy)

    @property
    def config(self) -> RunConfig:
        return self.record.config

    @property
    def data(self) -> str | None:
        """Where the data was when the run last trained. Data inside the folder moves with it."""
        place = self.record.data
        return str(self.path / place) if place and is_local(place) else place

    @property
    def finished(self) -> dict[str, Trained]:
        """The stages whose model is saved."""
        return self.record.finished if self.exists else {}

    @property
    def inherited(self) -> tuple[str, ...]:
        if self.record.inherited is not None:
            return self.record.inherited
        return tuple(self.config.stages) if self.config.init_from else ()  # As version 0.1 had it.

    @property
    def begun(self) -> set[str]:
        """The stages that have left something to resume from, and `embeddings` if there are any."""
        if not self.exists:
            return set()
        stages = {*self.finished, *filter(self.has_checkpoint, self.config.stages)}
        return stages | {layout.EMBEDDINGS} if self.embeddings.exists() else stages

    def has_checkpoint(self, stage: str) -> bool:
        return any((self.checkpoints / stage).glob("step-*"))

    def models(self) -> list[Path]:
        """The folders of the saved models. One that is not yet whole waits among the checkpoints."""
        places = self.path, self.checkpoints
        return [place / name for place in places for name in SPECS if layout.holds(place, name)]

    def check_usable(self, beside: str = "") -> None:
        """Refuse a place that holds anything but a run, and an entry called `beside`."""
        if not self.exists:
            layout.check_out(self.path, "a run", lambda name: name == beside)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or give another --out."
            ) from None
        except NotImplementedError:
            raise InputError(
                f"The file system of {self.path} has no locks. Mount it with flock, or give another --out."
            ) from None
        with held:
            vars(self).pop("record", None)
            remove_drafts(self.path)
            # Deeper only in the run's own folders: the data may lie here too.
            for name in *SPECS, layout.EMBEDDINGS, layout.LATENTS, layout.CHECKPOINTS, layout.SAMPLES:
                remove_drafts(self.path / name, deep=True)
            yield

    def write(self, config: RunConfig, data: str | None, fingerprint: str, inherited: Sequence[str]) -> None:
        if data and is_local(as_url(data)):
            place, home = Path(as_url(data)).resolve(), self.path.resolve()
            data = str(place.relative_to(home) if place.is_relative_to(home) else place)
        self._save(
            RunRecord(
                data=data,
                data_fingerprint=fingerprint,
                finished=self.finished,
                config=config,
                inherited=tuple(inherited),
            )
        )

    def finish(self, stage: str, progress: Trained) -> None:
        self._save(self.record.replace(finished=self.finished | {stage: progress}))

    def unfinish(self, stages: Sequence[str]) -> None:
        finished = {stage: done for stage, done in self.finished.items() if stage not in stages}
        self._save(self.record.replace(finished=finished))

    def _save(self, record: RunRecord) -> None:
        write_json(self.record_file, record.model_dump(mode="json") | stamp(FORMAT_VERSION))
        self.record = record


def check_same_data(folder: RunFolder, source: Source, place: str | None) -> None:
    """`place` is where `source` lies, or None for data from Python."""
    if source.fingerprint == folder.record.data_fingerprint:
        return
    cause = "its images or captions differ. Give the same data"
    if place and folder.data is None:
        cause = "that came from Python. Resume by calling dalle2_train.train(data, out=...) again"
    raise InputError(
        f"{place or 'This'} is not the data that {folder.path} was trained on: {cause}, "
        f"or fine-tune on the new data with --from {folder.path} and a new --out."
    )


def reopen(folder: RunFolder) -> tuple[Source, Source]:
    """The training and held-out splits of a run's own data."""
    if not folder.exists:
        raise InputError(f"{folder.path} does not record its data.")
    if folder.data is None:
        raise InputError(f"The data of {folder.path} came from Python, and has no path.")
    if is_pipe(folder.data):
        raise InputError(
            f"{folder.path} records a command, which runs only when you type it: {folder.data!r}"
        )
    source = open_data(folder.data, folder.config.data)
    check_same_data(folder, source, folder.data)
    return folder.config.data.splits(source)


def data_to_distill(teacher: RunFolder, student: RunFolder, given: str | None) -> tuple[str, Settings]:
    """The data of a distillation, by default its teacher's, and the options with which that run read it."""
    known = student if student.begun else teacher
    if not (given or (known.exists and known.data and not is_pipe(known.data))):
        raise InputError(
            f"{known.path} is no run that records the path of its data. Add --data DATA, with images like "
            "those that it is to generate."
        )
    reading: Settings = {}
    if known is teacher and teacher.exists:
        kept = {"fit"} if given else {*DataOpening.model_fields, "max_samples", "held_out"}
        reading = teacher.config.data.model_dump(mode="json", include=kept)
    return given or str(known.data), reading


def evaluation_splits(folder: RunFolder, data: Any) -> tuple[Source | None, Source]:
    """The run's own splits, wherever its data now lies. Other `data` is all held out."""
    if data is not None:
        source = open_data(data, folder.config.data if folder.exists else DataOpening())
        if folder.exists and source.fingerprint == folder.record.data_fingerprint:
            return folder.config.data.splits(source)
        return None, source
    try:
        return reopen(folder)
    except InputError as error:
        remedy = "Give some with --data (in Python, data=)."
        raise InputError(f"Cannot reopen the run's data. {remedy} ({error})") from error
