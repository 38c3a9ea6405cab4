"""Saving and loading a user's own CLIP, which knows nothing of our files."""

import inspect
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import CheckpointError
from diffusion_core.files import atomic_path, write_json
from diffusion_core.model_folder import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE
from diffusion_core.pretrained import load_weights, read_tensors, write_tensors
from diffusion_core.versions import read_stamped, stamp

HOMEMADE = "UserClip"
_PASS_CLIP = "build it yourself, and pass it as clip= to from_pretrained"


def save_homemade(clip: Clip, folder: Path) -> None:
    name, config = type(clip).__name__, getattr(clip, "config", None)
    options: Any = dict(config) if isinstance(config, Mapping) else {}
    try:
        inspect.signature(type(clip)).bind(**json.loads(json.dumps(options)))
    except TypeError:
        options = None
        warnings.warn(
            f"{name} has no config, a dict of its constructor's keywords that JSON can hold, so it cannot be "
            f"rebuilt from {folder}. On loading, {_PASS_CLIP}.",
            stacklevel=3,
        )
    record = {"model": HOMEMADE, "kind": name, "config": options, "identity": getattr(clip, "identity", None)}
    with atomic_path(folder / WEIGHTS_FILE) as draft:
        write_tensors(draft, clip.state_dict() if isinstance(clip, nn.Module) else {})
        write_json(folder / CONFIG_FILE, stamp(FORMAT_VERSION, "dalle2_clip_adapters") | record)


def load_homemade(folder: Path, classes: Sequence[type]) -> Any:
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
    check_same_clip(
        **{f"the saved {name}": record.get("identity"), "the rebuilt one": getattr(clip, "identity", None)}
    )
    return clip
