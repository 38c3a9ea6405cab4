"""Naming and fetching files that lie in a folder or on the Hugging Face Hub. It imports no torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .config import Config
from .errors import CheckpointError
from .files import PathLike, read_json

CARD_FILE = "README.md"
INDEX = ".index.json"  # Added to a weights file's name, it names the list of that file's shards.
# Best first.
WEIGHTS_FILES = (
    *("diffusion_pytorch_model.safetensors", "model.safetensors"),
    *("diffusion_pytorch_model.bin", "pytorch_model.bin"),
)
# Taken only where there is nothing else, as in a copy that was downloaded with variant="fp16".
HALF_FILES = tuple(name.replace(".", ".fp16.") for name in WEIGHTS_FILES)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?")
_CACHED = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?(.*)")


class Origin(Config):
    """Where a pretrained part lies. `Origin.of` makes one that always names the same files."""

    name: str
    """A Hub id, or a folder."""
    subfolder: str = ""
    """The part's folder inside it."""
    revision: str | None = None
    """The commit on the Hub. A folder has none."""

    @classmethod
    def of(cls, source: PathLike, subfolder: str = "", revision: str | None = None) -> "Origin":
        """Pin a folder to its absolute path, and a Hub id, with or without `@REVISION`, to a commit."""
        if not Path(source).is_dir():
            name, stated = hub_id(source)
            return cls(name=name, subfolder=subfolder, revision=_listing(name, revision or stated).commit)
        folder = Path(source).resolve()
        found = _CACHED.search(folder.as_posix())
        if found and folder.is_relative_to(_cache().resolve()):  # A download is still known by its id.
            return cls(name=f"{found[1]}/{found[2]}", subfolder=found[4], revision=found[3]) / subfolder
        return cls(name=str(folder), subfolder=subfolder)

    def __truediv__(self, subfolder: str) -> "Origin":
        return self.replace(subfolder=self._inside(subfolder).strip("/"))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.name, self.subfolder)))

    @property
    def is_local(self) -> bool:
        return self.revision is None and (Path(self.name).is_absolute() or Path(self.name).is_dir())

    def files(self) -> list[str]:
        """The paths of the files under the subfolder, relative to it. Nothing is downloaded."""
        if self.is_local:
            return _files_in(self._folder())
        prefix, files = self._inside(""), _listing(self.name, self.revision).files
        return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]

    def has(self, file: str) -> bool:
        return (self._folder() / file).is_file() if self.is_local else file in self.files()

    def read_json(self, file: str) -> dict[str, Any]:
        if not self.has(file):
            raise self._lacks(file)
        return read_json(self.fetch(file) / file)

    def fetch(self, *patterns: str) -> Path:
        """The subfolder on this machine, with the files that match. A `*` stays within one folder."""
        if self.is_local:
            return self._folder()
        commit = _listing(self.name, self.revision).commit
        for file in self.files():
            if any(fnmatchcase(file, each) and file.count("/") == each.count("/") for each in patterns):
                _download(self.name, self._inside(file), commit)
        return _repository(self.name) / "snapshots" / commit / self.subfolder

    def weights_files(self) -> list[Path]:
        """Fetch the best set of weights, which is one file or its shards."""
        for name in (*WEIGHTS_FILES, *HALF_FILES):
            if self.has(name):
                return [self.fetch(name) / name]
            if self.has(name + INDEX):
                shards = sorted(set(map(str, self.read_json(name + INDEX).get("weight_map", {}).values())))
                for shard in shards:
                    if PurePosixPath(shard).name != shard or not self.has(shard):
                        raise self._lacks(shard)
                return [self.fetch(shard) / shard for shard in shards]
        raise self._lacks(f"weights ({', '.join(WEIGHTS_FILES)}, or their shards)")

    def fetch_weights(self) -> Path:
        """The subfolder on this machine, with its config and its best set of weights."""
        self.weights_files()
        return self.fetch("config.json")

    def licence(self) -> str | None:
        """The licence that the repository's model card states."""
        from huggingface_hub.repocard import metadata_load

        card = self.replace(subfolder="").fetch(CARD_FILE) / CARD_FILE
        try:
            facts = metadata_load(card) or {}
        except Exception:  # A card that is absent or malformed states nothing.
            return None
        licence = facts.get("license_name") or facts.get("license")
        return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)

    def _inside(self, file: str) -> str:
        return f"{self.subfolder}/{file}" if self.subfolder else file

    def _folder(self) -> Path:
        if not Path(self.name).is_dir():
            raise CheckpointError(f"The folder {self.name} is not there. Put it back, or check the path.")
        return Path(self.name, self.subfolder)

    def _lacks(self, what: str) -> CheckpointError:
        if not self.is_local and (failure := _listing(self.name, self.revision).failure):
            return CheckpointError(f"The cached copy of {self} has no {what}. {failure}")
        return CheckpointError(f"{self} has no {what}. Check the name, and that the copy is whole.")


def hub_id(source: PathLike) -> tuple[str, str | None]:
    """The id and the revision in a source that is no folder."""
    found = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # "runs/typo" beside a folder "runs" is a mistyped path, and should not be sent to the Hub.
    if not found or Path(found[1]).parent.is_dir():
        raise CheckpointError(f"{source} is not a folder. Give a saved model's folder, or a Hub id.")
    return found[1], found[2]


@contextmanager
def explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client's errors differ between its HTTP back ends.
        raise CheckpointError(
            f"{name} is not a folder, and the Hub did not serve it. {_cause(name, error)}"
        ) from error


def _cause(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"It is gated: accept its terms at https://huggingface.co/{name}, and run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such revision. Check the branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return "It does not exist, or it is private. Check the name, or run `hf auth login`."
    if status in (401, 403):
        return f"Access was refused (status {status}). Check your token, or renew it with `hf auth login`."
    if status:
        return f"The Hub answered with status {status}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it for one download."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot write {error.filename}: {error.strerror}. Free some space, or set HF_HOME."
    return f"The Hub cannot be reached ({type(error).__name__}). Check your connection and any proxy."


class _Listing(NamedTuple):
    commit: str
    files: list[str]
    failure: str | None = None  # Why these are only the files in the cache.


_listings: dict[tuple[Path, str | None], _Listing] = {}  # By commit, since a branch may move.


def _listing(name: str, revision: str | None) -> _Listing:
    from huggingface_hub import HfApi, constants

    repository = _repository(name)
    if known := _listings.get((repository, revision)):
        return known
    try:
        with explaining_hub_errors(name):
            info = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except CheckpointError as error:
        branch = repository / "refs" / (revision or "main")
        commit = branch.read_text().strip() if branch.is_file() else str(revision)
        if not (files := _files_in(repository / "snapshots" / commit)):
            raise
        listing = _Listing(commit, files, _cause(name, error.__cause__ or error))
    else:
        listing = _Listing(str(info.sha), sorted(each.rfilename for each in info.siblings or ()))
        # The cache learns a branch's commit only from a download, and needs it when offline.
        small = [file for file in listing.files if file == CARD_FILE or file.endswith(".json")]
        if small and revision != listing.commit:
            _download(name, CARD_FILE if CARD_FILE in small else small[0], revision)
    _listings[repository, listing.commit] = listing
    return listing


def _download(name: str, file: str, revision: str | None) -> None:
    """The client shows progress, resumes, and asks nothing about a commit's file that it has."""
    from huggingface_hub import hf_hub_download

    with explaining_hub_errors(name):
        hf_hub_download(name, file, revision=revision)


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def _repository(name: str) -> Path:
    return _cache() / f"models--{name.replace('/', '--')}"


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
