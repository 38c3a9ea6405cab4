"""Loading a CLIP by any way of naming it, and saving any CLIP."""

import inspect
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffusion_core.bases import Refer
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path, write_json
from diffusion_core.hub import Origin
from diffusion_core.model_folder import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE, locate
from diffusion_core.options import checked_classes
from diffusion_core.pretrained import load_weights, read_tensors, write_tensors
from diffusion_core.versions import read_stamped, stamp

from .adapters.coca import CoCaAdapter
from .adapters.open_clip import OPEN_CLIP_CONFIG, OpenClipAdapter, by_name
from .adapters.released import ReleasedClipAdapter, holds_towers
from .adapters.transformers import TransformersClipAdapter
from .adapters.x_clip import XClipAdapter
from .base import ClipModel
from .trainable.model import CLIP

HOMEMADE = "UserClip"
_OURS = (CLIP, OpenClipAdapter, TransformersClipAdapter, ReleasedClipAdapter, XClipAdapter, CoCaAdapter)
_PASS_CLIP = "build it yourself, and pass it as clip= to from_pretrained"


def save_clip(clip: Clip, folder: PathLike, *, refer: Refer = "none") -> None:
    """Save one of our CLIPs, or any object that meets the `Clip` protocol, for `load_clip`.

    Of your own object, the weights are saved if it is a module, and so is `config` if that is a dict of
    its constructor's keywords. A warning says what to pass on loading if that cannot rebuild it.

    `refer` is as in `save_pretrained`: the CLIP of a released model can name its files, and not copy them.
    """
    if isinstance(clip, ReleasedClipAdapter):
        clip.save_pretrained(folder, refer=refer)
        return
    if isinstance(clip, ClipModel):
        clip.save_pretrained(folder)
        return
    name, config = type(clip).__name__, getattr(clip, "config", None)
    options: Any = dict(config) if isinstance(config, Mapping) else {}
    try:
        inspect.signature(type(clip)).bind(**json.loads(json.dumps(options)))
    except TypeError:
        options = None
        warnings.warn(
            f"{name} has no config, a dict of its constructor's keywords that JSON can hold, so it cannot be "
            f"rebuilt from {folder}. On loading, {_PASS_CLIP}.",
            stacklevel=2,
        )
    record = {"model": HOMEMADE, "kind": name, "config": options, "identity": getattr(clip, "identity", None)}
    with atomic_path(Path(folder, WEIGHTS_FILE)) as draft:
        write_tensors(draft, clip.state_dict() if isinstance(clip, nn.Module) else {})
        write_json(Path(folder, CONFIG_FILE), stamp(FORMAT_VERSION, "dalle2_clip_adapters") | record)


def load_clip(source: PathLike, *, classes: Sequence[type] = ()) -> Any:
    """A CLIP in eval mode, from any of:

    - a folder, or a Hub id, that holds a saved `CLIP`, a saved adapter, an open_clip model, or a CLIP or
      SigLIP in the format of transformers, or a released model with its CLIP's towers;
    - an architecture of open_clip, with or without a tag: `ViT-B-32`, `ViT-B-32/laion2b_s34b_b79k`;
    - open_clip's `hf-hub:ID` or `local-dir:FOLDER`.

    A CLIP of your own that `save_clip` wrote needs its class in `classes`, where it is found by name.
    """
    classes = checked_classes(classes)
    if isinstance(source, str) and not Path(source).is_dir() and (named := by_name(source)) is not None:
        return named
    origin = Origin.of(source)  # These two kinds fetch only some of a repository's files.
    record = origin.read_json(CONFIG_FILE) if origin.has(CONFIG_FILE) else {}
    if not record and holds_towers(origin):
        return ReleasedClipAdapter(origin)
    if "model_type" in record and not origin.has(OPEN_CLIP_CONFIG):
        return TransformersClipAdapter(source)
    folder = locate(source)
    if (folder / OPEN_CLIP_CONFIG).is_file():
        return OpenClipAdapter(folder)
    if record.get("model") == HOMEMADE:
        return _load_homemade(folder, classes)
    for model in (*classes, *_OURS):
        if issubclass(model, ClipModel) and record.get("model") == model._model_name():
            return model.from_pretrained(folder)
    raise CheckpointError(
        f"{folder} holds no CLIP. Give a folder that a CLIP's save_pretrained wrote, such as a run's clip "
        "folder, or a model of open_clip or transformers. For a class of your own, pass classes=[YourClass]."
    )


def _load_homemade(folder: Path, classes: Sequence[type]) -> Any:
    record = read_stamped(folder / CONFIG_FILE, FORMAT_VERSION)
    name, options = record.get("kind"), record.get("config")
    cls = next((each for each in classes if each.__name__ == name), None)
    if cls is None or not isinstance(options, dict):
        by_class = f"pass classes=[{name}], or " if isinstance(options, dict) else ""
        raise CheckpointError(
            f"{folder} holds a {name}, a CLIP of your own. In Python, {by_class}{_PASS_CLIP}."
        )
    with torch.random.fork_rng(devices=[]):
        clip = cls(**options)
    if isinstance(clip, nn.Module):
        load_weights(clip.eval(), read_tensors(folder / WEIGHTS_FILE), folder)
    rebuilt = getattr(clip, "identity", None)
    check_same_clip(**{f"the saved {name}": record.get("identity"), "the rebuilt one": rebuilt})
    return clip
