"""The same noise for diffusers and for us."""

import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from diffusers.utils.torch_utils import randn_tensor

from diffusion_core.seeds import randn


@contextmanager
def shared_noise():
    """Within the block, the n-th draw of each shape is the same, whichever library makes it."""
    streams = defaultdict(lambda: torch.Generator().manual_seed(1))

    def draw(shape, *_, **__):
        return torch.randn(tuple(shape), generator=streams[tuple(shape)])

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith(("diffusers.", "diffusion_core.", "dalle2_")):
                for function in (randn, randn_tensor):
                    if vars(module).get(function.__name__) is function:
                        patches.enter_context(patch.object(module, function.__name__, draw))
        yield
