"""What callers store beside a trainer, as JSON and tensors: nothing is pickled."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from diffusion_core.errors import InputError


def pack(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """`value` as JSON; the tensors in it are added to `tensors`. Containers are tagged with their kind."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    elif isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        key = f"extra/{len(tensors)}"
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {
            "dict": [[pack(key, tensors, name), pack(item, tensors, name)] for key, item in value.items()]
        }
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [pack(item, tensors, name) for item in value]}
    raise InputError(
        f"{name} holds a {type(value).__name__}, which cannot be saved. "
        "Give numbers, strings, tensors, configs, or lists and dicts of them."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "dict":
        return {unpack(key, tensors): unpack(item, tensors) for key, item in content}
    items = [unpack(item, tensors) for item in content]
    return items if kind == "list" else tuple(items)
