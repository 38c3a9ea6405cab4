"""From the predecessor's `tracker` section to our trackers and the places of our checkpoints."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from dalle2_data.files.names import as_url
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError

from ...engine.checkpoints import remote
from ...stages.spec import Settings
from ..configs.models import no_effect, notice
from ..configs.training import LogSection, SaveSection, TrackerSection

_WANDB_KEYS = {
    "wandb_project": "project",
    "wandb_entity": "entity",
    "wandb_run_name": "name",
    "wandb_run_id": "id",
}
_LOAD_KEYS = ("file_path", "url", "wandb_file_path", "wandb_run_path", "only_auto_resume")
_SERVICE_KEYS = {"huggingface": "huggingface_repo", "wandb": "wandb_run_path"}


def tracker_settings(tracker: TrackerSection) -> Settings:
    log = tracker.log
    trackers: Settings = {"console": log.log_type != "dummy"}
    if log.log_type == "wandb":
        trackers["wandb"] = {ours: getattr(log, key) or None for key, ours in _WANDB_KEYS.items()}
    else:
        _unused(log, "tracker.log", _WANDB_KEYS, f"log_type is {log.log_type}")
    places = [place for save in tracker.save for place in _places(save, log)]
    checkpoints: Settings = {"copy_to": list(dict.fromkeys(places))}
    if any(save.save_all for save in tracker.save):
        checkpoints["keep_last"] = None
    return {"tracker": trackers, "checkpoints": checkpoints}


def file_to_load(tracker: TrackerSection) -> str | None:
    load = tracker.load
    used = {load.place_key}
    if load.load_from:
        used.add("only_auto_resume")
    if load.load_from == "wandb":
        used.add("wandb_run_path")
    unused = [key for key in _LOAD_KEYS if key not in used]
    _unused(load, "tracker.load", unused, f"load_from is {load.load_from or 'null'}")
    if load.place_key is None:
        return None
    if load.only_auto_resume:
        reason = "a run resumes from its own folder; to start from that file, turn off only_auto_resume"
        no_effect(f"tracker.load.{load.place_key}", reason)
        return None
    if load.load_from != "wandb":
        return as_url(getattr(load, load.place_key))
    entity, project, run = _run_path(load.wandb_run_path, tracker.log, "load", parts=3)
    return f"wandb://{entity}/{project}/runs/{run}/{load.wandb_file_path}"


def _places(save: SaveSection, log: LogSection) -> list[str]:
    unused = [key for service, key in _SERVICE_KEYS.items() if service != save.save_to]
    paths = {key: path for key in ("save_latest_to", "save_best_to") if (path := getattr(save, key))}
    _unused(save, "tracker.save", unused, f"save_to is {save.save_to}")
    if not paths and save.save_to != "local":
        no_effect(f"tracker.save.save_to {save.save_to}", "save_latest_to and save_best_to are unset")
    places = []
    for key, path in paths.items():
        place = _place(path, save, log)
        label = key.split("_")[1]
        notice(f"tracker.save.{key} is {path}; here that file is {remote.address(place, 'STAGE', label)}.")
        places.append(place)
    return places


def _place(path: str, save: SaveSection, log: LogSection) -> str:
    """Our files are named by stage, so of a path only the folder before any {field} can be kept."""
    fixed = path.replace("\\", "/").partition("{")[0]
    folder = PurePosixPath(fixed) if fixed.endswith("/") else PurePosixPath(fixed).parent
    if save.save_to == "local":
        return as_url(str(folder if folder.name == "checkpoints" else folder / "checkpoints"))
    if save.save_to == "huggingface":
        return f"hf://{PurePosixPath(save.huggingface_repo or '', str(folder).lstrip('/'))}"
    return "wandb://" + "/".join(_run_path(save.wandb_run_path, log, "save", parts=2))


def _run_path(given: str | None, log: LogSection, section: str, parts: int) -> list[str]:
    logged = [log.wandb_entity or "", log.wandb_project or "", log.wandb_run_id or ""]
    path = given.split("/") if given else logged
    if len(path) < parts or not all(path[:parts]):
        raise ConfigError(f"tracker.{section} names no W&B run. Give wandb_run_path as entity/project/run.")
    return path[:parts]


def _unused(section: Config, path: str, keys: Iterable[str], reason: str) -> None:
    for key in keys:
        if getattr(section, key):
            no_effect(f"{path}.{key}", reason)
