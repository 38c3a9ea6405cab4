"""Wide kernels that are not kept are transformed by slices."""

import pytest
import torch
from torch import nn

from dalle2_unet._kernels import winograd
from dalle2_unet._kernels.convolution import convolve
from diffusion_core._kernels.kept import fixed_kernels


@pytest.mark.parametrize(("shape", "side"), [((2, 260, 16, 20), 4), ((2, 520, 8, 8), 2)])
@torch.no_grad()
def test_a_streamed_kernel_gives_the_convolution(shape, side):
    layer, x = nn.Conv2d(shape[1], shape[1] + 30, 3, padding=1), torch.randn(shape)
    assert winograd.streaming_side(layer, x) == side
    with fixed_kernels(layer, limit=0):
        found = convolve(layer, x.contiguous(memory_format=torch.channels_last), lambda weight: weight)
    torch.testing.assert_close(found, layer(x), atol=5e-5, rtol=0)
