"""Loading a CLIP by any way of naming it, and saving any CLIP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusion_core.clip import Clip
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
from .homemade import HOMEMADE, load_homemade, save_homemade
from .trainable.model import CLIP


def save_clip(clip: Clip, folder: PathLike) -> None:
    """Save one of our CLIPs, or any object that meets the `Clip` protocol, for `load_clip`.

    Of your own object, the weights are saved if it is a module, and so is `config` if that is a dict of
    its constructor's keywords. A warning says what to pass on loading if that cannot rebuild it.
    """
    if isinstance(clip, ClipModel):
        clip.save_pretrained(folder)
    else:
        save_homemade(clip, Path(folder))


def load_clip(source: PathLike, *, classes: Sequence[type] = ()) -> Any:
    """A CLIP in eval mode, from any of:

    - a folder, or a Hub id, that holds a saved `CLIP`, a saved adapter or an open_clip model;
    - an architecture of open_clip, with or without a tag: `ViT-B-32`, `ViT-B-32/laion2b_s34b_b79k`;
    - open_clip's `hf-hub:ID` or `local-dir:FOLDER`.

    A CLIP of your own that `save_clip` wrote needs its class in `classes`, where it is found by name.
    """
    if not isinstance(source, str) or Path(source).is_dir():
        return _from_folder(locate(source), classes)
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
    return _from_folder(locate(source), classes)


def _from_folder(folder: Path, classes: Sequence[type]) -> Any:
    if (folder / OPEN_CLIP_CONFIG).is_file():
        return OpenClipAdapter(folder)
    record = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    if record.get("model") == HOMEMADE:
        return load_homemade(folder, classes)
    for model in (*classes, CLIP, OpenClipAdapter, XClipAdapter, CoCaAdapter):
        if issubclass(model, ClipModel) and record.get("model") == model._model_name():
            return model.from_pretrained(folder)
    raise CheckpointError(
        f"{folder} holds no CLIP. Give a folder that a CLIP's save_pretrained wrote, such as a run's clip "
        f"folder, or one with {OPEN_CLIP_CONFIG}. For a class of your own, pass classes=[YourClass]."
    )
