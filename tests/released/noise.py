"""The same noise, and the same tables of noise levels, for diffusers and for us."""

import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from diffusers.utils.torch_utils import randn_tensor

from diffusion_core.seeds import randn


def exact(scheduler):
    """In fp32, diffusers' 1 - alpha at t = 0 is off by a two-thousandth, which scales its result."""
    scheduler.alphas = 1 - scheduler.betas.double()
    scheduler.alphas_cumprod = scheduler.alphas.cumprod(0)
    return scheduler


@contextmanager
def shared_noise(constant=False):
    """Within the block, the n-th draw of each shape is the same, whichever library makes it.

    If `constant`, so are all draws and all items, for calls that the two libraries batch differently.
    """
    streams = defaultdict(lambda: torch.Generator().manual_seed(1))

    def draw(shape, *_, **__):
        if constant:
            return (
                torch.randn(tuple(shape[1:]), generator=torch.Generator().manual_seed(1))
                .expand(*shape)
                .clone()
            )
        return torch.randn(tuple(shape), generator=streams[tuple(shape)])

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith(("diffusers.", "diffusion_core.", "dalle2_")):
                for function in (randn, randn_tensor):
                    if vars(module).get(function.__name__) is function:
                        patches.enter_context(patch.object(module, function.__name__, draw))
        yield
