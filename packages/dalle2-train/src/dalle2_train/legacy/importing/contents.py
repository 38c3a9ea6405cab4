"""What one of the predecessor's checkpoints holds, in whichever form it was saved."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusion_core.errors import CheckpointError

from .pickles import Inert, StoredTensor

Tensors = dict[str, StoredTensor]
OLD, LAST = "1.1.0", "1.15.6"

# What DistributedDataParallel and torch.compile put into names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


class Contents:
    def __init__(self, saved: Any, path: Path) -> None:
        """From a trainer's save, the tracker's model-only form or a bare state dict."""
        saved = saved if isinstance(saved, dict) else {}
        ema = _tensors(saved.get("ema"))
        self.ema_steps = {name: tensor for name, tensor in ema.items() if re.fullmatch(r"(\d+\.)?step", name)}
        # These are named as the online weights are. A decoder's EMA has only the Unets.
        self.ema_weights = _tensors(saved.get("ema_model")) or under("ema_model.", ema)
        for name, tensor in ema.items():
            if found := re.fullmatch(r"(\d+)\.ema_model\.(.+)", name):
                self.ema_weights[f"unets.{found[1]}.{found[2]}"] = tensor
        self.online = _tensors(saved.get("model")) or self.ema_weights or _tensors(saved)
        if not under("unets.0.", self.online) and not under("net.", self.online):
            names = ", ".join(f"{name!s:.40}" for name in list(self.online or saved)[:3]) or "no tensors"
            raise CheckpointError(
                f"{path} holds neither a decoder nor a prior of dalle2-pytorch, but {names}. "
                "Give a trainer's save, or the state_dict() of a whole Decoder or DiffusionPrior."
            )
        self.kind = "prior" if under("net.", self.online) else "decoder"
        self.config = saved.get("config")
        self.stated_version = _version(saved.get("version"))

    @property
    def version(self) -> str:
        """The version whose layers the tensors have."""
        if self.kind == "decoder":
            old = any(".cross_attn.fn." in name for name in self.online)
        else:
            old = "net.null_text_encodings" not in self.online
        return OLD if old else LAST

    def tensors(self, use_ema: bool) -> Tensors:
        """One set of weights. A network in the EMA comes only from there, so a missing tensor is noticed."""
        if not use_ema:
            return self.online
        replaced = {_network(name) for name in self.ema_weights}
        rest = {name: x for name, x in self.online.items() if _network(name) not in replaced}
        return rest | self.ema_weights


def under(prefix: str, tensors: Mapping[str, StoredTensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def misfit(name: str, stored: object, needed: object) -> CheckpointError:
    return CheckpointError(
        f"The config does not fit the tensors: {name} is {stored} in the file and {needed} by the config. "
        "Give the config that it was trained with."
    )


def _network(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[: 2 if name.startswith("unets.") else 1])


def _tensors(state: Any) -> Tensors:
    items = state.items() if isinstance(state, dict) else ()
    return {_WRAPPERS.sub("", str(name)): value for name, value in items if isinstance(value, StoredTensor)}


def _version(value: Any, depth: int = 5) -> str | None:
    """A string, or the release numbers inside a `packaging` object, whose state differs between releases."""
    if isinstance(value, str):
        return value if re.fullmatch(r"\d+\.\d+[\w.+]{0,20}", value) else None
    if isinstance(value, tuple) and len(value) == 3 and all(type(number) is int for number in value):
        return ".".join(map(str, value))
    if isinstance(value, Inert):
        value = (value.arguments, value.state)
    if isinstance(value, dict):
        value = tuple(value.values())
    if not (isinstance(value, tuple) and depth):
        return None
    return next(filter(None, (_version(part, depth - 1) for part in value[:8])), None)
