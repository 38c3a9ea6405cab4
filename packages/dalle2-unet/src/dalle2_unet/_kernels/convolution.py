"""Choosing how to compute a convolution."""

from torch import Tensor, nn

from diffusion_core._kernels import TensorMap, onednn_applies, packed
from diffusion_core._kernels.kept import Kept, keeper_of

from . import winograd

_STANDARD = 1, (1, 1), "zeros", tuple  # Groups, dilation, and padding by numbers and not by name.


def convolve(layer: nn.Conv2d, x: Tensor, to_kernel: TensorMap) -> Tensor:
    """What `layer` would give if its weight were `to_kernel(layer.weight)`, up to rounding."""
    weight, bias = layer.weight, layer.bias
    standard = (layer.groups, layer.dilation, layer.padding_mode, type(layer.padding)) == _STANDARD
    if standard and bias is not None and onednn_applies(x, weight, bias) and x.ndim == 4:
        if (kept := keeper_of(layer)) and (form := _for_sampling(kept, layer, bias, x, to_kernel)):
            return form(x)
        if winograd.pays_in_one_pass(layer, x):
            return winograd.WinogradConvolution.apply(x, to_kernel(weight), bias)
    return layer._conv_forward(x, to_kernel(weight), bias)


def _for_sampling(
    kept: Kept, layer: nn.Conv2d, bias: Tensor, x: Tensor, to_kernel: TensorMap
) -> TensorMap | None:
    """The convolution by a kept kernel or, past the limit, by one that is prepared for this pass alone."""
    weight, side = layer.weight, winograd.tile_side(layer, x)
    if not side and winograd.pays_in_one_pass(layer, x):
        return None

    def prepare() -> TensorMap:
        return _prepare(layer, to_kernel(weight), bias, x, side, kept.scratch)

    size = weight.nbytes * (side + 2) ** 2 // 9 if side else weight.nbytes
    if form := kept.form(layer, (x.shape, side, layer.padding, layer.stride), size, prepare):
        return form
    if streamed := winograd.streaming_side(layer, x):
        return lambda x: winograd.streamed(to_kernel(weight), bias, x, streamed, kept.scratch)
    side = winograd.tile_side(layer, x, kept=False)
    return prepare() if side else None


def _prepare(
    layer: nn.Conv2d, kernel: Tensor, bias: Tensor, x: Tensor, side: int | None, scratch: Tensor
) -> TensorMap:
    if side:
        return winograd.prepared(kernel, bias, x.shape, side, scratch)
    return packed(kernel, bias, x.shape, layer.padding, layer.stride, layer.dilation, layer.groups)
