"""Saved models that name the pretrained parts which they began as, and store only what differs."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from .config import Config
from .errors import CheckpointError, ConfigError, InputError, unknown_name
from .hub import Origin
from .lora import is_adapter
from .weights import Weights, checksum, origins_of

Refer = Literal["none", "hub", "any"]


class Base(Config):
    """An entry of `bases` in a saved model's config file. A tensor comes from the first base that has it."""

    path: str
    """The module that began as this base; empty for the whole model."""
    origin: Origin
    used: bool = False
    """Whether loading takes tensors from it. If not, they were copied, and the base may be gone."""
    fingerprint: int | None = None
    """Of all the weights of a base in a folder, which unlike a commit can change."""

    def keys(self, weights: Weights, names: Iterable[str]) -> dict[str, str]:
        """What the base calls those of the model's tensors that it has."""
        prefix = f"{self.path}." if self.path else ""
        inside = (name for name in names if name.startswith(prefix))
        return {name: key for name in inside if (key := weights.key_of(name.removeprefix(prefix)))}

    def open(self, names: Iterable[str], folder: Path) -> tuple[Weights, dict[str, str]]:
        """Its weights, and their keys for `names`. `folder` holds the model that needs them."""
        need = f"{folder} stores only what differs from its base, {self.origin}"
        remedy = "Put the base back as it was, or name it as the model and give this one as --adapter."
        try:
            weights = Weights(self.origin.weights_files())
        except CheckpointError as error:
            cause = (
                f"which is not there. {remedy}" if self.origin.is_local else f"which is out of reach. {error}"
            )
            raise CheckpointError(f"{need}, {cause}") from error
        if self.fingerprint is not None and self.fingerprint != _fingerprint(weights):
            raise CheckpointError(f"{need}, whose weights have changed since. {remedy}")
        return weights, self.keys(weights, names)


def read_bases(record: Mapping[str, Any], folder: Path, only: str = "") -> list[Base]:
    """The bases of a saved model that bear on the tensors whose names start with `only`."""
    try:
        bases = [Base.model_validate(each) for each in record.get("bases", ())]
    except (ConfigError, TypeError) as error:
        raise CheckpointError(f"The bases of {folder} are damaged ({error}). Copy it again.") from None
    return [b for b in bases if not b.path or f"{b.path}.".startswith(only) or only.startswith(f"{b.path}.")]


def differences(
    model: nn.Module, tensors: Mapping[str, Tensor], refer: Refer, folder: Path
) -> tuple[dict[str, Tensor], list[Base]]:
    """The tensors to store in `folder`, and the bases that hold the rest."""
    if refer not in get_args(Refer):
        raise InputError(f"refer has an {unknown_name('value', refer, get_args(Refer))}")
    stored, bases = dict(tensors), []
    unclaimed = {name for name in tensors if not is_adapter(name)}
    for path, origin in () if refer == "none" else origins_of(model):
        base = Base(path=path, origin=origin)
        is_target = origin.is_local and Path(origin.name, origin.subfolder).resolve() == folder.resolve()
        if not is_target and (refer == "any" or not origin.is_local) and (weights := _weights_of(origin)):
            keys = base.keys(weights, sorted(unclaimed))
            same = [
                name
                for batch in weights.batches(keys)
                for name in batch
                if torch.equal(tensors[name].cpu(), batch[name].to(tensors[name].dtype))
            ]
            if same:
                base = base.replace(used=True, fingerprint=_fingerprint(weights) if origin.is_local else None)
                unclaimed -= keys.keys()
                for name in same:
                    del stored[name]
        bases.append(base)
    return stored, bases


def _weights_of(origin: Origin) -> Weights | None:
    """A base that has gone must not cost the trained model, which is then stored whole."""
    try:
        return Weights(origin.weights_files())
    except CheckpointError:
        return None


def _fingerprint(weights: Weights) -> int:
    batches = weights.batches({key: key for key in sorted(weights.shapes)})
    return zlib.crc32(" ".join(str(checksum(batch[key])) for batch in batches for key in batch).encode())
