"""A Unet that corrects a sketch."""

import pytest
import torch
from torch.testing import assert_close

from dalle2_unet import Decoder, Unet

SMALL = {"dim_mults": (1, 2), "cross_attn": False, "attend_at_middle": False, "image_embed_dim": 4}


def sketching(size=8, learned_variance=False, **options):
    torch.manual_seed(0)
    unet = Unet(8, sketch_size=4, sketch_dim=32, layout="lean", **SMALL, **options)
    return Decoder(unet, image_sizes=[size], predict_x_start=True, learned_variance=learned_variance)


@pytest.mark.parametrize("options", [{}, {"learned_variance": True, "self_cond": True}, {"size": (8, 12)}])
def test_every_weight_learns_and_is_saved(options, tmp_path):
    decoder, embed = sketching(**options), torch.eye(4)
    decoder(torch.rand(4, 3, 8, 12), image_embed=embed).backward()
    assert all(weight.grad is not None for weight in decoder.parameters())
    torch.optim.Adam(decoder.parameters(), 0.01).step()
    decoder.save_pretrained(tmp_path)
    both = decoder, Decoder.from_pretrained(tmp_path)
    assert_close(*(each.sample(embed, cond_scale=2, timesteps=2, generator=seed()) for each in both))


def seed():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(("batch", "denoised"), [(8, 8), (31, 31), (32, 16), (96, 32)])
def test_the_sketch_learns_from_more_images_than_the_unet(batch, denoised):
    decoder, seen = sketching(sketch_ratio=3), []
    for layer in decoder.unets[0].conditioner.sketcher, decoder.unets[0].stem:
        layer.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    decoder(torch.rand(batch, 3, 8, 8), image_embed=torch.randn(batch, 4))
    assert seen == [batch, denoised]


def test_the_sketch_alone_learns_where_things_are():
    decoder, embed = sketching(), torch.eye(4)
    cells = torch.rand(4, 3, 2, 2)
    images = torch.nn.functional.interpolate(cells, 8, mode="bilinear")
    optimizer = torch.optim.Adam(decoder.unets[0].conditioner.sketcher.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        decoder(images, image_embed=embed).backward()
        optimizer.step()
    assert (decoder.sample(embed, timesteps=1) - images).std() < 0.3 * images.std()
