"""Checks on the tensors that users pass."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from .errors import InputError, unknown_name

_warned: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
_seen_on_device: WeakSet[object] = WeakSet()


def check_tensor(name: str, value: object, shape: Sequence[int | str], kind: str = "float") -> Tensor:
    """Return `value` if it is a tensor of that shape and kind ("float", "integer" or "bool").

    A string in `shape` names an axis of any length.
    """
    if not isinstance(value, Tensor):
        found = "missing" if value is None else f"a {type(value).__name__}"
    else:
        fits = (isinstance(want, str) or want == have for want, have in zip(shape, value.shape, strict=True))
        if _kind(value) == kind and value.ndim == len(shape) and all(fits):
            return value
        found = f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    axes = ", ".join(map(str, shape))
    article = "an" if kind == "integer" else "a"
    raise InputError(f"{name} is {found}, but should be {article} {kind} tensor of shape ({axes}).")


def _kind(tensor: Tensor) -> str:
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "complex" if tensor.is_complex() else "integer"


def warn_once(owner: object, message: str) -> None:
    """Give each warning only once for each `owner`."""
    said = _warned.setdefault(owner, set())
    if message not in said:
        said.add(message)
        warnings.warn(message, stacklevel=3)


def check_pixel_range(owner: object, name: str, images: Tensor) -> None:
    """Warn once of values outside [0, 1]. On a GPU this syncs, so only the first batch is checked."""
    if torch.compiler.is_compiling() or images.is_meta or not images.numel():
        return
    if not images.is_cpu:
        if owner in _seen_on_device:
            return
        _seen_on_device.add(owner)
    if not 0 <= images.min() <= images.max() <= 1:
        warn_once(owner, f"{name} has values outside [0, 1]. Scale pictures to that range.")


def check_text_length(owner: object, name: str, encodings: Tensor, positions: int) -> None:
    """Warn once if text is cut off. On a GPU, to avoid a sync, padding counts as text."""
    excess = encodings[:, positions:]
    if excess.numel() and not torch.compiler.is_compiling() and (not excess.is_cpu or excess.any()):
        warn_once(owner, f"{name} has more positions than max_text_len, and is cut to {positions}.")


def refuse_unknown(keywords: Iterable[str], function: Callable[..., object]) -> None:
    """Raise for the first of the unknown `keywords`, and suggest the nearest that `function` takes."""
    for keyword in keywords:
        parameters = inspect.signature(function).parameters.values()
        raise InputError(
            unknown_name("keyword", keyword, (p.name for p in parameters if p.kind != p.VAR_KEYWORD))
        )
