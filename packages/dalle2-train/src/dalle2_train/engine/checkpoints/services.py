"""The three kinds of place that checkpoints are copied to: fsspec, the Hugging Face Hub and W&B."""

import logging
import secrets
import shutil
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import fsspec

from diffusion_core.errors import InputError, import_extra

from .file import SUFFIX

log = logging.getLogger(__name__)


class Upload(NamedTuple):
    arrived: bool = True  # If not, the service only noted it for later.
    version: str | None = None  # Its id, at a service that keeps what an upload replaces.


def service_of(url: str) -> "Service":
    if url.startswith("hf://"):
        return Hub()
    return Wandb() if url.startswith("wandb://") else Fsspec()


class Service:
    def check(self, place: str) -> None:
        """Makes no request."""
        _split(place)

    def warn_if_public(self, url: str) -> None:
        pass

    def upload(self, path: Path, url: str) -> Upload:
        raise NotImplementedError

    def drop(self, url: str, versions: Collection[str]) -> None:
        """Deletes those of `versions` that are still stored, unless somebody has marked them."""

    def download(self, url: str, folder: Path) -> Path:
        """Raises `FileNotFoundError` only if the service accepted the login and has no such file."""
        raise NotImplementedError


class Fsspec(Service):
    def check(self, place: str) -> None:
        try:
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(place))
        except (ValueError, ImportError) as error:
            raise InputError(
                f"Cannot use {place}: {error}. Check the URL and the installed extras."
            ) from error

    def upload(self, path: Path, url: str) -> Upload:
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
        return Upload()

    def download(self, url: str, folder: Path) -> Path:
        from dalle2_data.files import storage

        target = folder / f"download{SUFFIX}"
        if fsspec.utils.get_protocol(url) == "file":
            return Path(shutil.copyfile(fsspec.url_to_fs(url)[1], target))
        try:
            with target.open("wb") as file:
                storage.download(url, file)
        except storage.Missing as error:
            raise FileNotFoundError(url) from error
        return target


class Hub(Service):
    def warn_if_public(self, url: str) -> None:
        _warn_if_public(_split(url)[0])

    def upload(self, path: Path, url: str) -> Upload:
        from huggingface_hub import HfApi
        from huggingface_hub.utils.sha import sha_fileobj

        repository, name = _split(url)
        hub = HfApi()
        hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_file(path_or_fileobj=str(path), path_in_repo=name, repo_id=repository)
        with path.open("rb") as file:
            return Upload(version=sha_fileobj(file).hex())

    def drop(self, url: str, versions: Collection[str]) -> None:
        """A file that a branch, a tag or a pull request shows, under any name, stays."""
        from huggingface_hub import HfApi

        repository, hub = _split(url)[0], HfApi()
        stored = [file for file in hub.list_lfs_files(repository) if file.file_oid in versions]
        refs = hub.list_repo_refs(repository, include_pull_requests=True)
        shown = {
            lfs.sha256
            for ref in (*refs.branches, *refs.tags, *(refs.pull_requests or ()))
            for entry in hub.list_repo_tree(repository, revision=ref.target_commit, recursive=True)
            if (lfs := getattr(entry, "lfs", None))
        }
        if shown and (old := [file for file in stored if file.file_oid not in shown]):
            hub.permanently_delete_lfs_files(repository, old, rewrite_history=False)

    def download(self, url: str, folder: Path) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(*_split(url), local_dir=folder))
        except errors.LocalEntryNotFoundError as error:  # It is a FileNotFoundError.
            raise ConnectionError(f"the Hub did not serve it ({error.__cause__ or error})") from error
        except errors.RepositoryNotFoundError as error:
            # The client raises this for a missing or refused token too.
            if (status := error.response.status_code) != 404:
                raise PermissionError(f"the Hub refused your token, or needs one (HTTP {status})") from error
            raise FileNotFoundError(url) from error
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(url) from error


@cache
def _warn_if_public(repository: str) -> None:
    from huggingface_hub import HfApi

    with suppress(Exception):  # It may not exist yet. Any other fault shows when a copy fails.
        if HfApi().repo_info(repository, timeout=10).private is False:
            log.warning(
                "hf://%s is public, so anyone can download the checkpoints that are copied there. "
                "To prevent that, stop now and make it private, or give a new name.",
                repository,
            )


class Wandb(Service):
    """A copy is an artifact. The predecessor's are files of a run: wandb://entity/project/runs/ID/FILE."""

    def __init__(self) -> None:
        self.wandb = import_extra("wandb", "dalle2-train", "wandb")

    def upload(self, path: Path, url: str) -> Upload:
        place, name = _split(url)
        entity, project = place.split("/")
        artifact = self.wandb.Artifact(_artifact_name(name), type="model")
        # By default the client would keep two more copies of the file on this disk.
        artifact.add_file(str(path), name=Path(name).name, policy="immutable", skip_cache=True)
        with ExitStack() as stack:
            run = self.wandb.run
            if run is None or (run.entity, run.project) != (entity, project):
                options = {"entity": entity, "project": project, "job_type": "checkpoint"}
                run = stack.enter_context(self.wandb.init(**options, reinit="create_new"))
            run.log_artifact(artifact)
            if run.offline or run.disabled:
                return Upload(arrived=False)
            artifact.wait()
        return Upload(version=artifact.digest)

    def drop(self, url: str, versions: Collection[str]) -> None:
        """A version that somebody gave an alias or a tag stays. The newest has the alias `latest`."""
        place, name = _split(url)
        for version in list(self.wandb.Api().artifacts("model", f"{place}/{_artifact_name(name)}")):
            if version.digest in versions and not (version.aliases or version.tags):
                version.delete()

    def download(self, url: str, folder: Path) -> Path:
        place, name = _split(url)
        api = self.wandb.Api()
        if name.startswith("runs/"):
            _, run_id, name = name.split("/", 2)
            api.run(f"{place}/{run_id}").file(name).download(str(folder), replace=True).close()
            return folder / name
        # `artifact_exists` would answer no to a refused key and to a failing server as well.
        try:
            artifact = api.artifact(f"{place}/{_artifact_name(name)}:latest")
        except self.wandb.errors.CommError as error:
            if not (isinstance(error.exc, ValueError) and "not found" in str(error)):
                raise
            # A project that the key may not see is "not found" too.
            entity = place.partition("/")[0]
            if str(error).startswith("project") and entity not in (api.viewer.entity, *api.viewer.teams):
                raise PermissionError(f"your W&B key has no access to {entity}") from error
            raise FileNotFoundError(url) from error
        return Path(artifact.download(str(folder), skip_cache=True)) / Path(name).name


def _artifact_name(name: str) -> str:
    return name.removesuffix(SUFFIX).replace("/", "-")


def _split(url: str) -> tuple[str, str]:
    """The repository or project, and the path inside it."""
    parts = url.partition("://")[2].split("/")
    if len(parts) < 2 or not all(parts[:2]):
        raise InputError(f"{url} is incomplete. Write hf://owner/repository or wandb://entity/project.")
    return "/".join(parts[:2]), "/".join(parts[2:])
