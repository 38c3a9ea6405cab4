"""The one layout of a checkpoint, for the command and the trainers alike.

Each engine is a part with a name, such as `prior` or `unet2`. Its tensors are stored as `PART/KIND/NAME`,
where the kind is `model`, `ema`, `optimizer` or `counters`.
"""

import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike
from diffusion_core.weights import check_fit

from ..engine import Engine
from .file import Checkpoint, write_checkpoint
from .record import Record


class Trainable(Protocol):
    """What the loop and the checkpoints need of a trainer."""

    model: Any
    engines: dict[str, Engine]


def clip_identity(trainer: Trainable) -> str | None:
    return getattr(getattr(trainer.model, "config", None), "clip_identity", None)


def save_checkpoint(
    path: PathLike, trainer: Trainable, record: Record, extra: Mapping[str, Tensor] | None = None
) -> None:
    """Writes the state of every engine, along with the caller's own `record` and `extra` tensors."""
    engines, config = trainer.engines, getattr(trainer.model, "config", None)
    tensors = {
        f"{part}/{name}": tensor
        for part, engine in engines.items()
        for name, tensor in engine.state_dict(optimizer=engine.step > 0).items()
    }
    common = {
        "step": max(engine.step for engine in engines.values()),
        "engines": {part: engine.config.model_dump(mode="json") for part, engine in engines.items()},
        "clip_identity": clip_identity(trainer),
        "metadata": {
            "model": type(trainer.model).__name__,
            "config": config.model_dump(mode="json") if config else None,
        },
    }
    write_checkpoint(path, {**tensors, **(extra or {})}, common | record)


def load_checkpoint(
    checkpoint: Checkpoint,
    engines: Mapping[str, Engine],
    source: object,
    only_model: bool = False,
    strict: bool = True,
) -> None:
    """Checks every part before it changes any. `source` names the file in messages."""
    states = []
    for part, engine in engines.items():
        stored, wanted = _stored_and_wanted(checkpoint, part, engine, only_model)
        try:
            check_fit(stored, wanted, f"The {part} of {source}")
        except CheckpointError as error:
            if strict:
                raise
            warnings.warn(f"{error} The tensors that do fit are loaded.", stacklevel=4)
        fitting = [name for name in stored if name in wanted and stored[name].shape == wanted[name].shape]
        states.append({name: stored[name] for name in fitting})
    for engine, state in zip(engines.values(), states, strict=True):
        engine.load_state_dict(state)


def _stored_and_wanted(
    checkpoint: Checkpoint, part: str, engine: Engine, only_model: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    kinds = {"model": checkpoint.weights(part, ema=False)}
    if engine.ema:
        kinds["ema"] = checkpoint.weights(part)
    if not only_model:
        kinds |= {kind: checkpoint.under(f"{part}/{kind}/") for kind in ("counters", "optimizer")}
    stored = {f"{kind}/{name}": tensor for kind, named in kinds.items() for name, tensor in named.items()}
    own = engine.state_dict(optimizer=bool(kinds.get("optimizer")))
    return stored, {name: tensor for name, tensor in own.items() if name.partition("/")[0] in kinds}
