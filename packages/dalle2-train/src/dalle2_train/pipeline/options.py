"""The sampling options that every method of the pipeline takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.sampling import Callback, Sampler
from diffusion_core.seeds import Generators, item_generators

from .config import DALLE2Config

HOST = torch.device("cpu")


class Options(TypedDict, total=False):
    """Each is as in `Decoder.sample`. One that is left out or `None` takes the model's default.

    `sampler` and `timesteps` are for the decoder alone, and `callback` sees the steps of every model.
    """

    cond_scale: float | Sequence[float] | None
    guidance_rescale: float | None
    generator: Generators
    sampler: Sampler | None
    timesteps: int | Sequence[int | None] | None
    max_batch_size: int | None
    one_unet_in_gpu_at_time: bool
    progress: bool
    callback: Callback | None


def resolve(
    given: Mapping[str, Any], config: DALLE2Config, batch: int, method: Callable[..., Any]
) -> dict[str, Any]:
    """Turn the options given to `method` into keywords for `Decoder.sample`, with a generator per image."""
    if unknown := given.keys() - Options.__annotations__:
        known = {*Options.__annotations__, *inspect.signature(method).parameters} - {"options"}
        raise InputError(unknown_name("keyword", min(unknown), known))
    options = {name: value for name, value in given.items() if value is not None}
    options.setdefault("cond_scale", config.cond_scale)
    options.setdefault("guidance_rescale", config.guidance_rescale if is_guided(options) else 0.0)
    return options | {"generator": item_generators(options.get("generator"), batch, HOST)}


def is_guided(options: Mapping[str, Any]) -> bool:
    scale = options["cond_scale"]
    return any(each != 1 for each in (scale if isinstance(scale, Sequence) else [scale]))


def shared(options: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """The options that the prior and the inversion share with the decoder. The callback is told `stage`."""
    keywords = {name: options[name] for name in ("max_batch_size", "progress") if name in options}
    if callable(callback := options.get("callback")):
        keywords["callback"] = lambda progress: callback(progress._replace(stage=stage))
    return keywords
