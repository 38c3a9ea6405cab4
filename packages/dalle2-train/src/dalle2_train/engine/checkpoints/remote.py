"""Checkpoints elsewhere: at an fsspec URL, on the Hugging Face Hub or in Weights & Biases.

An address is PLACE/STAGE/latest.safetensors or PLACE/STAGE/best.safetensors, whatever the service.
"""

import hashlib
import logging
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path

import fsspec

from diffusion_core.errors import CheckpointError, InputError, import_extra

from .file import SUFFIX, read_record
from .folder import CheckpointFolder

log = logging.getLogger(__name__)

# Schedulers kill a job about 30 s after SIGTERM; a finished stage can wait, but not for a dead link.
PATIENCE_AFTER_SIGNAL, PATIENCE = 20, 1500


class NothingThere(CheckpointError):
    """The service answered, and has no such file."""


def address(place: str, stage: str, label: str) -> str:
    return f"{place.rstrip('/')}/{stage}/{label}{SUFFIX}"


def check_place(place: str) -> None:
    """Refuses, without any request, a place that could never work."""
    if not isinstance(_service(place), _Fsspec):
        _split(place)
        return
    try:
        fsspec.get_filesystem_class(fsspec.utils.get_protocol(place))
    except (ValueError, ImportError) as error:
        raise InputError(f"Cannot use {place}: {error}. Check the URL and the installed extras.") from error


def upload(path: Path, url: str) -> None:
    _service(url).upload(path, url)


def download(url: str, folder: Path) -> Path:
    """Brings the file at `url` into `folder`, and returns its path. A local file stays where it is."""
    if "://" not in url:
        if not Path(url).expanduser().is_file():
            raise NothingThere(f"There is no checkpoint file at {url}. Check the path.")
        return Path(url).expanduser()
    check_place(url)
    try:
        return _service(url).download(url, folder)
    except FileNotFoundError as error:
        raise NothingThere(f"There is no checkpoint at {url}. Check the address and your login.") from error
    except Exception as error:  # Each service has errors of its own.
        raise CheckpointError(f"Cannot fetch {url}: {error}. Check the address and your login.") from error


def _service(url: str) -> "_Fsspec | _Hub | _Wandb":
    if url.startswith("hf://"):
        return _Hub()
    return _Wandb() if url.startswith("wandb://") else _Fsspec()


class _Fsspec:
    def upload(self, path: Path, url: str) -> None:
        filesystem, target = fsspec.url_to_fs(url)
        folder = target.rpartition("/")[0]
        draft = f"{folder}/.partial-{secrets.token_hex(4)}"
        filesystem.makedirs(folder, exist_ok=True)
        try:
            filesystem.put_file(str(path), draft)
            filesystem.mv(draft, target)
        finally:
            if filesystem.exists(draft):
                filesystem.rm_file(draft)

    def download(self, url: str, folder: Path) -> Path:
        filesystem, source = fsspec.url_to_fs(url)
        target = folder / f"download{SUFFIX}"
        filesystem.get_file(source, str(target))
        return target


class _Hub:
    def upload(self, path: Path, url: str) -> None:
        from huggingface_hub import HfApi

        repository, name = _split(url)
        hub = HfApi()
        hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_file(path_or_fileobj=str(path), path_in_repo=name, repo_id=repository)

    def download(self, url: str, folder: Path) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(*_split(url), local_dir=folder))
        except errors.LocalEntryNotFoundError as error:
            raise ConnectionError("the Hub cannot be reached") from error
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError) as error:
            raise FileNotFoundError(url) from error


class _Wandb:
    """A copy is an artifact. The predecessor's are files of a run: wandb://entity/project/runs/ID/FILE."""

    def __init__(self) -> None:
        self.wandb = import_extra("wandb", "dalle2-train", "wandb")

    def upload(self, path: Path, url: str) -> None:
        project, name = _split(url)
        entity, project = project.split("/")
        artifact = self.wandb.Artifact(self._artifact_name(name), type="model")
        artifact.add_file(str(path), name=Path(name).name)
        if self.wandb.run is not None and self.wandb.run.project == project:
            self.wandb.run.log_artifact(artifact)
            return
        with self.wandb.init(
            entity=entity, project=project, job_type="checkpoint", reinit="create_new"
        ) as run:
            run.log_artifact(artifact)

    def download(self, url: str, folder: Path) -> Path:
        project, name = _split(url)
        api = self.wandb.Api()
        if name.startswith("runs/"):
            _, run_id, name = name.split("/", 2)
            api.run(f"{project}/{run_id}").file(name).download(str(folder), replace=True).close()
            return folder / name
        artifact = f"{project}/{self._artifact_name(name)}:latest"
        if not api.artifact_exists(artifact):
            raise FileNotFoundError(url)
        return Path(api.artifact(artifact).download(str(folder))) / Path(name).name

    def _artifact_name(self, name: str) -> str:
        return name.removesuffix(SUFFIX).replace("/", "-")


def _split(url: str) -> tuple[str, str]:
    """The repository or project, and the path inside it."""
    parts = url.partition("://")[2].split("/")
    if len(parts) < 2 or not all(parts[:2]):
        raise InputError(f"{url} is incomplete. Write hf://owner/repository or wandb://entity/project.")
    return "/".join(parts[:2]), "/".join(parts[2:])


class Copier:
    """Uploads one file at a time beside training, which it can never stop.

    A newer file for an address takes the place of one that still waits.
    """

    def __init__(self, places: Iterable[str]) -> None:
        self.places = tuple(places)
        for place in self.places:
            check_place(place)
        self._jobs: dict[str, Path] = {}
        self._current: tuple[str, Path] | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def send(self, stage: str, folder: CheckpointFolder) -> None:
        """Starts copying the latest and the best checkpoint to each place that lacks them."""
        if not self.places:
            return
        wanted = {"latest": folder.latest(), "best": folder.best()}
        for place in self.places:
            for label, path in wanted.items():
                url = address(place, stage, label)
                if path and not _has_arrived(path, url):
                    self._submit(path, url)

    def in_use(self) -> set[Path]:
        with self._lock:
            waiting = set(self._jobs.values())
            return waiting | {self._current[1]} if self._current else waiting

    def wait(self, seconds: float = PATIENCE) -> None:
        if thread := self._thread:
            thread.join(seconds)
            if thread.is_alive():
                log.warning("A checkpoint is still being copied after %.0f s. Not waiting for it.", seconds)

    def _submit(self, path: Path, url: str) -> None:
        with self._lock:
            if self._current != (url, path):
                self._jobs[url] = path
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = self._current = None
                    return
                url = next(iter(self._jobs))
                path = self._jobs.pop(url)
                self._current = url, path
            try:
                upload(path, url)
                _receipt(path, url).write_text(_signature(path))
            except Exception as error:
                log.warning("Could not copy %s to %s: %s. It is tried again later.", path, url, error)


def _receipt(path: Path, url: str) -> Path:
    """Names the file that last reached `url`. Losing it costs only another upload."""
    return path.with_name(f".copied-{hashlib.sha256(url.encode()).hexdigest()[:12]}")


def _signature(path: Path) -> str:
    return f"{path.name} {read_record(path)['tensors_crc32']}"


def _has_arrived(path: Path, url: str) -> bool:
    try:
        return _receipt(path, url).read_text(errors="replace") == _signature(path)
    except OSError:
        return False
    except CheckpointError:
        return True  # A damaged file must not take the place of a whole copy.
