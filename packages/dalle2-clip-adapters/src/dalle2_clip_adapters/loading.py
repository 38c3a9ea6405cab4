"""One entry for every way of naming a CLIP."""

from pathlib import Path

from diffusion_core.errors import CheckpointError, InputError, unknown_name
from diffusion_core.files import PathLike, read_json
from diffusion_core.model_folder import CONFIG_FILE, locate

from .adapters.coca import CoCaAdapter
from .adapters.open_clip import (
    DEFAULT_WEIGHTS,
    HUB,
    LOCAL,
    OPEN_CLIP_CONFIG,
    OpenClipAdapter,
    architecture_name,
)
from .adapters.x_clip import XClipAdapter
from .base import ClipModel
from .trainable.model import CLIP


def load_clip(source: PathLike) -> ClipModel:
    """A CLIP in eval mode, from any of:

    - a folder, or a Hub id, that holds a saved `CLIP`, a saved adapter or an open_clip model;
    - an architecture of open_clip, with or without a tag: `ViT-B-32`, `ViT-B-32/laion2b_s34b_b79k`;
    - open_clip's `hf-hub:ID` or `local-dir:FOLDER`.
    """
    if not isinstance(source, str) or Path(source).is_dir():
        return _from_folder(locate(source))
    if source.startswith((HUB, LOCAL)):
        return OpenClipAdapter(source)

    import open_clip

    architectures = open_clip.list_models()
    if architecture_name(source) in architectures:
        tags = open_clip.list_pretrained_tags_by_model(architecture_name(source))
        return OpenClipAdapter(source, DEFAULT_WEIGHTS if DEFAULT_WEIGHTS in tags else next(iter(tags), None))
    name, _, tag = source.rpartition("/")
    if architecture_name(name) in architectures:
        return OpenClipAdapter(name, tag)
    if not name:
        raise InputError(
            f"{source} is not a folder, and is an " + unknown_name("CLIP", source, architectures)
        )
    return _from_folder(locate(source))


def _from_folder(folder: Path) -> ClipModel:
    if (folder / OPEN_CLIP_CONFIG).is_file():
        return OpenClipAdapter(folder)
    kind = read_json(folder / CONFIG_FILE).get("model") if (folder / CONFIG_FILE).is_file() else None
    for model in (CLIP, OpenClipAdapter, XClipAdapter, CoCaAdapter):
        if kind == model.__name__:
            return model.from_pretrained(folder)
    raise CheckpointError(
        f"{folder} holds no CLIP. Give a folder that a CLIP's save_pretrained wrote, such as a run's clip "
        f"folder, or one with {OPEN_CLIP_CONFIG}."
    )
