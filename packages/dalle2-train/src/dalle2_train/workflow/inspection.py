"""What a stored model, checkpoint or run holds, read from headers alone and without torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from diffusion_core.errors import CheckpointError
from diffusion_core.files import read_json
from diffusion_core.model_folder import CONFIG_FILE, WEIGHTS_FILE
from diffusion_core.model_folder import FORMAT_VERSION as MODEL_FORMAT
from diffusion_core.versions import check_stamp

from .. import layout
from ..engine.checkpoints.file import FORMAT_VERSION as CHECKPOINT_FORMAT
from ..engine.checkpoints.file import read_record
from ..engine.checkpoints.folder import CheckpointFolder
from ..pipeline.config import FORMAT_VERSION as PIPELINE_FORMAT
from ..pipeline.config import PIPELINE_FILE
from .folder import FORMAT_VERSION as RUN_FORMAT
from .folder import RunFolder

Facts = dict[str, Any]


def describe(path: Path) -> Iterator[str]:
    """Lines for the user. In a folder, anything damaged or too new is named, and the rest is shown."""
    if path.name == WEIGHTS_FILE and (path.parent / CONFIG_FILE).is_file():
        path = path.parent
    if path.is_file():
        yield from _section(path, _checkpoint(path))
        return
    if not path.is_dir():
        raise CheckpointError(f"There is nothing at {path}. Give a run, a model's folder or a checkpoint.")
    if not (readers := list(_readers(path))):
        raise CheckpointError(f"{path} holds no run, model or checkpoint. Check the path.")
    for place, read in readers:
        try:
            facts = read(place)
        except CheckpointError as error:
            facts = {"problem": error}
        yield from _section(place, facts)


def _readers(path: Path) -> Iterator[tuple[Path, Callable[[Path], Facts]]]:
    """Each run, model and checkpoint folder in `path`, with the function that reads it."""
    if layout.is_run(path):
        yield path, _run
    if (path / PIPELINE_FILE).is_file():
        yield path / PIPELINE_FILE, _pipeline
    folders = path, *sorted(path.glob("*")), *sorted(path.glob(f"{layout.CHECKPOINTS}/*"))
    for folder in folders:
        if (folder / CONFIG_FILE).is_file():
            yield folder, _model
        elif CheckpointFolder(folder).paths():
            yield folder, _stage


def _section(place: Path, facts: Facts) -> Iterator[str]:
    yield str(place)
    for name, value in facts.items():
        if isinstance(value, Mapping):
            value = ", ".join(
                f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in value.items()
            )
        if value not in (None, ""):
            yield f"  {name:<16}{value}"


def _run(folder: Path) -> Facts:
    state = "ready to generate" if layout.holds(folder, layout.DECODER) else "no finished decoder yet"
    file = folder / layout.RUN_FILE
    versions = _versions(read_json(file), folder, RUN_FORMAT) if file.exists() else {}
    unfinished = "; ".join(_unfinished(RunFolder(folder))) if versions and "problem" not in versions else None
    return {"holds": f"a run, {state}", "unfinished": unfinished, **versions}


def _unfinished(run: RunFolder) -> Iterator[str]:
    for stage in run.config.stages:
        checkpoints = CheckpointFolder(run.checkpoints / stage)
        if (done := run.finished.get(stage)) is None:
            yield stage
        elif (latest := checkpoints.latest()) and latest > checkpoints.path_of(done["steps"]):
            yield f"{stage}, whose model stays that of step {done['steps']:,} until its training ends"


def _pipeline(file: Path) -> Facts:
    record = read_json(file)
    return {"defaults": record.get("config"), **_versions(record, file, PIPELINE_FORMAT)}


def _model(folder: Path) -> Facts:
    record = read_json(folder / CONFIG_FILE)
    versions = _versions(record, folder, MODEL_FORMAT)
    file = folder / WEIGHTS_FILE
    if "identity" in record:  # A pretrained CLIP's weights lie in a subfolder, which its own library reads.
        file = next(folder.glob("*/*.safetensors"), file)
    if towers := record.get("towers"):  # A released CLIP that is named, not copied.
        bases = ", ".join(dict.fromkeys(map(_base, towers.values())))
        return {"holds": record.get("model"), "bases": bases, "CLIP identity": record["identity"], **versions}
    try:
        with safe_open(file, "numpy") as tensors:
            count = sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{file} is missing or damaged ({error}). Copy it again.") from error
    options = record.get("config") or {}
    sizes = options.get("image_sizes") or [options.get("image_size")]
    return {
        "holds": record.get("model"),
        "values": f"{count:,}",
        "bases": ", ".join(
            dict.fromkeys(_base(each["origin"]) for each in record.get("bases", ()) if each["used"])
        ),
        "LoRA rank": ", ".join(str(rank) for rank in sorted(set(record.get("lora", {}).values()))),
        "image sizes": ", ".join(str(size) for size in sizes if size),
        "CLIP identity": options.get("clip_identity") or record.get("identity"),
        **versions,
    }


def _base(origin: Mapping[str, Any]) -> str:
    return "@".join(filter(None, (origin["name"], origin["revision"])))


def _stage(path: Path) -> Facts:
    folder = CheckpointFolder(path)
    paths = folder.paths()
    facts = {"checkpoints": ", ".join(each.name for each in paths), **_checkpoint(paths[-1])}
    best = None if "problem" in facts else folder.best()
    return facts | {"holds": None, "best": best and best.name}


def _checkpoint(file: Path) -> Facts:
    record = read_record(file, check_versions=False)
    return {
        "holds": f"a checkpoint of {record.get('stage', 'a trainer')}",
        "step": record.get("step"),
        "samples seen": record.get("samples"),
        "minutes": round(record["seconds"] / 60, 1) if "seconds" in record else None,
        "validation": {k: v for k, v in record.get("validation", {}).items() if not k.startswith("online/")},
        "CLIP identity": record.get("clip_identity"),
        **_versions(record, file, CHECKPOINT_FORMAT),
    }


def _versions(record: Mapping[str, Any], source: Path, readable: int) -> Facts:
    facts = {"format version": record.get("format_version"), "written by": record.get("packages")}
    try:
        check_stamp(record, readable, source)
    except CheckpointError as error:
        return facts | {"problem": error}
    return facts
