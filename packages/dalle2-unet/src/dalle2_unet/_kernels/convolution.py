"""Choosing how to compute a convolution, and keeping its prepared kernel while a model samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_core._kernels import onednn_applies

from . import TensorMap, packed, winograd

_STANDARD = 1, (1, 1), "zeros", tuple  # Groups, dilation, and padding by numbers and not by name.
KEPT_BYTES = 768 * 2**20


@dataclass
class _Kept:
    passes: int
    room: int  # In bytes.
    layers: dict[nn.Module, Any]  # Each layer's prepared form, with what it was prepared for and its bytes.


_fixed: ContextVar[_Kept | None] = ContextVar("fixed_kernels", default=None)


@contextmanager
def fixed_kernels(module: nn.Module, passes: int, limit: int = KEPT_BYTES) -> Iterator[None]:
    """In this thread, keep each kernel of `module` in the form that is fastest for that many passes.

    Torch otherwise repacks a kernel at every call, which for wide layers takes longer than convolving.
    Once `limit` bytes are kept, the remaining kernels are prepared anew for each pass.
    """
    # peft merges an adapter into its base layer through `.data`, which leaves no trace on the weight.
    layers = (layer for name, layer in module.named_modules() if not name.endswith("base_layer"))
    token = _fixed.set(_Kept(passes, limit, dict.fromkeys(layers, (None, None, 0))))
    try:
        yield
    finally:
        _fixed.reset(token)


def convolve(layer: nn.Conv2d, x: Tensor, to_kernel: TensorMap) -> Tensor:
    """What `layer` would give if its weight were `to_kernel(layer.weight)`, up to rounding."""
    weight, bias = layer.weight, layer.bias
    standard = (layer.groups, layer.dilation, layer.padding_mode, type(layer.padding)) == _STANDARD
    if standard and bias is not None and onednn_applies(x, weight, bias) and x.ndim == 4:
        kept = _fixed.get()
        if kept and layer in kept.layers and not torch.is_grad_enabled() and type(weight) is nn.Parameter:
            # Tensors made in inference mode have no version.
            versions = weight.is_inference() or weight._version, bias.is_inference() or bias._version
            if kept.layers[layer][0] != (state := (x.shape, id(weight), id(bias), versions)):
                kept.room += kept.layers.pop(layer)[2]
                side = winograd.tile_side(layer, x, kept.passes)
                size = weight.nbytes * (side + 2) ** 2 // 9 if side else weight.nbytes
                fits = size <= kept.room
                form = _prepare(layer, to_kernel(weight), bias, x, side) if fits else None
                kept.layers[layer] = state, form, size * fits
                kept.room -= size * fits
            if form := kept.layers[layer][1]:
                return form(x)
            if side := winograd.streaming_side(layer, x):
                return winograd.streamed(to_kernel(weight), bias, x, side)
            if side := winograd.tile_side(layer, x, passes=1):
                return _prepare(layer, to_kernel(weight), bias, x, side)(x)
        if winograd.pays_in_one_pass(layer, x):
            return winograd.WinogradConvolution.apply(x, to_kernel(weight), bias)
    return layer._conv_forward(x, to_kernel(weight), bias)


def _prepare(layer: nn.Conv2d, kernel: Tensor, bias: Tensor, x: Tensor, side: int | None) -> TensorMap:
    if side:
        return winograd.prepared(kernel, bias, x.shape, side)
    return packed(kernel, bias, x.shape, layer.padding, layer.stride, layer.dilation, layer.groups)
