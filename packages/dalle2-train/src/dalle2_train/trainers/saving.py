"""A trainer's file: the state of each of its engines, under that engine's name."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffusion_core.clip import check_same_clip
from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike
from diffusion_core.pretrained import Pretrained
from diffusion_core.weights import check_fit

from ..engine.checkpoints.file import Checkpoint, write_checkpoint
from ..engine.checkpoints.record import Record
from ..engine.checkpoints.remote import download
from ..engine.engine import Engine
from .extras import pack, unpack


def save_engines(
    path: PathLike, model: Pretrained, engines: Mapping[str, Engine], extra: Mapping[str, Any]
) -> None:
    tensors = {
        f"{part}/{name}": tensor
        for part, engine in engines.items()
        for name, tensor in engine.state_dict(optimizer=engine.step > 0).items()
    }
    record = {
        "step": max(engine.step for engine in engines.values()),
        "engines": {part: engine.config.model_dump(mode="json") for part, engine in engines.items()},
        "clip_identity": _clip_identity(model),
        "metadata": {"model": type(model).__name__, "config": model.config.model_dump(mode="json")},
        "extra": {name: pack(value, tensors, name) for name, value in extra.items()},
    }
    write_checkpoint(path, tensors, record)


def load_engines(
    path: PathLike, model: Pretrained, engines: Mapping[str, Engine], only_model: bool, strict: bool
) -> tuple[dict[str, Any], Record]:
    """Returns the file's extras and its record. All is checked before anything is changed."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Checkpoint(download(str(path), Path(scratch)))
        record = checkpoint.record
        check_same_clip(**{str(path): record["clip_identity"], "the model's CLIP": _clip_identity(model)})
        states = []
        for part, engine in engines.items():
            stored, wanted = _stored_and_wanted(checkpoint, part, engine, only_model)
            try:
                check_fit(stored, wanted, f"The {part} of {path}")
            except CheckpointError as error:
                if strict:
                    raise
                warnings.warn(f"{error} What does fit is loaded.", stacklevel=3)
            fitting = [name for name in stored if name in wanted and stored[name].shape == wanted[name].shape]
            states.append({name: stored[name] for name in fitting})
        for engine, state in zip(engines.values(), states, strict=True):
            # A file from a run that diverged gets a fresh chance.
            engine.load_state_dict(state | {"counters/skipped_in_a_row": torch.tensor(0)})
        return {name: unpack(value, checkpoint) for name, value in record.get("extra", {}).items()}, record


def _stored_and_wanted(
    checkpoint: Checkpoint, part: str, engine: Engine, only_model: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    # A checkpoint of `fit` holds one stage, whose tensors have no prefix.
    prefix = "" if checkpoint.record.get("stage") == part else f"{part}/"
    kinds = {"model": checkpoint.weights(prefix, ema=False)}
    if engine.average:
        kinds["ema"] = checkpoint.weights(prefix)
    if not only_model:
        kinds |= {kind: checkpoint.part(f"{prefix}{kind}/") for kind in ("counters", "optimizer")}
    stored = {f"{kind}/{name}": tensor for kind, named in kinds.items() for name, tensor in named.items()}
    own = engine.state_dict(optimizer=bool(kinds.get("optimizer")))
    return stored, {name: tensor for name, tensor in own.items() if name.partition("/")[0] in kinds}


def _clip_identity(model: Pretrained) -> str | None:
    return getattr(model.config, "clip_identity", None)
