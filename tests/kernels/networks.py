"""Each network as one function of one tensor, and the same computation without any of our kernels."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import nn
from torch.testing import assert_close

from ..prior.fakes import make_network, texts, unit_vectors
from ..unet.tiny import LEAN, WITH_TEXT, inputs_for, unet
from ..vqgan.models import pictures, tiny_vae

FULL = WITH_TEXT | {"cond_on_image_embeds": True}
UNETS = {
    "classic": FULL,
    "lean": LEAN | {"cond_on_image_embeds": True, "zero_init_residual": False},
    "standardized": FULL | {"resnet_weight_standardization": True},
    "upsampler": {
        "lowres_cond": True,
        "lowres_noise_cond": True,
        "self_cond": True,
        "memory_efficient": True,
        "combine_upsample_fmaps": True,
        "cross_embed_downsample": True,
        "pixel_shuffle_upsample": False,
        "self_attn": (False, True),
        "sparse_attn": True,
        "cosine_sim_cross_attn": True,
    },
}


class Applied(nn.Module):
    def __init__(self, network, **others):
        super().__init__()
        self.network, self.others = network, others

    def forward(self, x):
        return self.network(x, **self.others)


def build(name):
    """The function and an input for it."""
    if name == "prior":
        return Applied(make_network(), diffusion_timesteps=torch.arange(3), **texts()), unit_vectors(3)
    if name == "vqgan":  # Without the codebook, which has no derivative.
        autoencoder = tiny_vae().autoencoder
        return nn.Sequential(autoencoder.encoder, autoencoder.decoder), pictures(2)
    network = unet(**UNETS[name])
    inputs = inputs_for(network.config)
    x = inputs.pop("x")
    return Applied(network, **inputs), x


@contextmanager
def plain():
    with ExitStack() as stack:
        for target in (
            "diffusion_core._kernels.kernels_apply",
            "dalle2_unet._kernels.norm.kernels_apply",
            "dalle2_unet.blocks._is_bare",
        ):
            stack.enter_context(patch(target, lambda *_: False))
        yield


def assert_agree(found, expected):
    """Within a small share of the largest expected value."""
    found, expected = (
        torch.cat([x.flatten() for x in ([tensors] if torch.is_tensor(tensors) else tensors)])
        for tensors in (found, expected)
    )
    assert expected.any()
    assert_close(found, expected, atol=5e-4 * expected.abs().max().item(), rtol=0)
