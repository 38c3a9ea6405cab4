"""The `tracker` section of the predecessor's configs, and its older layout."""

from typing import Any, Literal

from pydantic import model_validator

from diffusion_core.config import Config
from diffusion_core.errors import ConfigError

from .models import without_nulls


class LogSection(Config):
    log_type: Literal["console", "wandb", "dummy"] = "console"
    resume: bool = False
    wandb_resume: bool = False
    auto_resume: bool = False
    verbose: bool = False
    wandb_entity: str | None = None
    wandb_project: str | None = None
    wandb_run_id: str | None = None
    wandb_run_name: str | None = None


class LoadSection(Config):
    load_from: Literal["local", "url", "wandb"] | None = None
    only_auto_resume: bool = False
    resume: bool = False
    file_path: str | None = None
    url: str | None = None
    wandb_file_path: str | None = None
    wandb_run_path: str | None = None

    @property
    def place_key(self) -> str | None:
        """The key that says where the file is."""
        return {"local": "file_path", "url": "url", "wandb": "wandb_file_path"}.get(self.load_from or "")

    @model_validator(mode="after")
    def _names_a_file(self) -> "LoadSection":
        if self.place_key and not getattr(self, self.place_key):
            raise ValueError(f"load_from is {self.load_from!r}, which needs {self.place_key}")
        return self


class SaveSection(Config):
    save_to: Literal["local", "wandb", "huggingface"] = "local"
    save_latest_to: str | None = None
    save_best_to: str | None = None
    save_meta_to: str | None = None
    save_type: Literal["checkpoint", "model"] = "checkpoint"
    save_all: bool = False
    save_latest: bool = True
    save_best: bool = True
    wandb_run_path: str | None = None
    huggingface_repo: str | None = None
    token_path: str | None = None

    @model_validator(mode="after")
    def _names_a_repository(self) -> "SaveSection":
        if self.save_to == "huggingface" and not self.huggingface_repo:
            raise ValueError("save_to is 'huggingface', which needs huggingface_repo")
        return self


class TrackerSection(Config):
    data_path: str = ".tracker_data"
    overwrite_data_path: bool = False
    log: LogSection = LogSection()
    load: LoadSection = LoadSection()
    save: tuple[SaveSection, ...] = ()


_FLAT_LOG = {"tracker_type": "log_type"} | {key: key for key in ("wandb_entity", "wandb_project", "verbose")}
_SAVING = ("save_all", "save_latest", "save_best")


def with_nested_tracker(file: dict[str, Any]) -> dict[str, Any]:
    """Older layouts have a flat tracker, `load` at the top, and what to save under `train`."""
    file, tracker, train = dict(file), file.get("tracker") or {}, file.get("train") or {}
    if not (isinstance(tracker, dict) and isinstance(train, dict)):
        return file
    tracker = without_nulls(tracker)
    if isinstance(tracker.get("save"), dict):
        tracker["save"] = [tracker["save"]]
    saving = {key: train[key] for key in _SAVING if key in train}
    older = {
        "log": {new: tracker.pop(key) for key, new in _FLAT_LOG.items() if key in tracker},
        "load": _load_section(file.pop("load", None)),
        "save": [saving] if saving else None,
    }
    older = {name: section for name, section in older.items() if section}
    if both := older.keys() & tracker.keys():
        raise ConfigError(
            f"The config has tracker.{min(both)}, and the older keys that it replaces. Keep one."
        )
    tracker |= older
    return file | {"tracker": tracker, "train": {key: train[key] for key in train if key not in _SAVING}}


def _load_section(old: Any) -> Any:
    if not isinstance(old, dict):
        return old
    names = {"source": "load_from", "run_path": "wandb_run_path"}
    if old.get("source") == "wandb":
        names["file_path"] = "wandb_file_path"
    return {names.get(key, key): value for key, value in old.items() if value != ""}
