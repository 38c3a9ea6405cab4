"""A run's folder: its layout, its record and its lock. Nothing in it depends on where it lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dalle2_data.files.names import as_url, is_local
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike, read_json, write_json
from diffusion_core.versions import check_stamp, stamp

from ..checkpoints.folder import remove_drafts
from .config import RunConfig

FORMAT_VERSION = 1
_LOCK = ".lock"
_LITTER = (_LOCK, ".partial-", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.clip = self.path / "clip"
        self.embeddings = self.path / "embeddings"
        self.prior = self.path / "prior"
        self.vqgan = self.path / "vqgan"
        self.decoder = self.path / "decoder"
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"

    @property
    def exists(self) -> bool:
        return self.record_file.is_file()

    @property
    def record(self) -> dict[str, Any]:
        if not self.exists:
            raise CheckpointError(f"{self.path} holds no run.json. Give the --out folder of a training run.")
        record = read_json(self.record_file)
        check_stamp(record, FORMAT_VERSION, self.record_file)
        for key in sorted({"config", "data", "data_fingerprint", "finished"} - record.keys()):
            raise CheckpointError(f"{self.record_file} lacks its {key}. Restore it, or give a new --out.")
        return record

    @property
    def config(self) -> RunConfig:
        return RunConfig.model_validate(self.record["config"])

    @property
    def data(self) -> str:
        """Where the data was when the run last trained. Data inside the folder moves with it."""
        place = self.record["data"]
        return str(self.path / place) if is_local(place) else place

    @property
    def finished(self) -> dict[str, dict[str, float]]:
        """The `steps` and `seconds` of each stage whose model is saved."""
        return self.record["finished"] if self.exists else {}

    def has_checkpoint(self, stage: str) -> bool:
        return any((self.checkpoints / stage).glob("step-*"))

    @property
    def begun(self) -> set[str]:
        """The stages that have left something to go on from, `embed` among them."""
        if not self.exists:
            return set()
        stages = {*self.finished, *filter(self.has_checkpoint, self.config.stages)}
        return stages | ({"embed"} if self.embeddings.exists() else set())

    def check_usable(self, beside: str = "") -> None:
        """Refuse a place that holds anything but a run, and an entry called `beside`."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a new folder.")
        if self.path.is_dir() and not self.exists:
            for entry in self.path.iterdir():
                if entry.name != beside and not entry.name.startswith(_LITTER):
                    raise InputError(
                        f"{self.path} holds something other than a run, such as {entry.name}. "
                        "Give --out a new or empty folder."
                    )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when its process dies."""
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or give another --out."
            ) from None
        except NotImplementedError:
            raise InputError(
                f"The file system of {self.path} has no locks. Mount it with flock, or give another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Give another --out.") from error
        try:
            self._remove_drafts()
            yield
        finally:
            lock.release()

    def write(self, config: RunConfig, data: str, fingerprint: str) -> None:
        if is_local(as_url(data)):
            place, home = Path(as_url(data)).resolve(), self.path.resolve()
            data = str(place.relative_to(home) if place.is_relative_to(home) else place)
        settings = config.model_dump(mode="json")
        self._save(
            {"data": data, "data_fingerprint": fingerprint, "finished": self.finished, "config": settings}
        )

    def finish(self, stage: str, steps: int, seconds: float) -> None:
        self._save(self.record | {"finished": self.finished | {stage: {"steps": steps, "seconds": seconds}}})

    def model_files(self) -> list[Path]:
        """Of the saved models, and of a cascade that waits among the checkpoints."""
        parts = self.clip, self.prior, self.vqgan, self.decoder, self.checkpoints / "decoder"
        return [path for part in parts for path in part.glob("[!.]*")]

    def _remove_drafts(self) -> None:
        """Only in the run's own folders: the data may lie here too."""
        remove_drafts(self.path)
        models = self.clip, self.prior, self.vqgan, self.decoder
        for part in *models, self.embeddings, self.checkpoints, self.samples:
            remove_drafts(part, deep=True)

    def _save(self, record: dict[str, Any]) -> None:
        write_json(self.record_file, record | stamp(FORMAT_VERSION))
