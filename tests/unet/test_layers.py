"""Each fast form of a layer against its plain definition."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dalle2_unet.blocks import CrossAttention, LinearAttention, NormAct, _cubic_weights
from dalle2_unet.config import UnetConfig
from dalle2_unet.images import blur, random_crop, resize, resize_mask

from .tiny import SMALL, pictures


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("shape", [(3, 6, 4, 5), (1, 6, 1, 1)])
def test_fused_norm_and_its_gradients(modulated, shape):
    layer = NormAct(2, 6).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, modulation = (torch.randn(s, dtype=torch.double, requires_grad=True) for s in (shape, (shape[0], 12)))
    scale, shift = (modulation * modulated)[..., None, None].chunk(2, dim=1)
    plain = F.silu(F.group_norm(x, 2, layer.weight, layer.bias) * (1 + scale) + shift)
    fused = layer(x, modulation if modulated else None)
    assert_close(fused, plain)
    leaves, grad = [x, *layer.parameters(), *[modulation] * modulated], torch.randn_like(x)
    assert_close(torch.autograd.grad(fused, leaves, grad), torch.autograd.grad(plain, leaves, grad))
    with torch.no_grad():
        assert_close(layer(x, modulation if modulated else None), plain)


def test_folded_cross_attention_is_the_plain_one_and_is_used_for_few_tokens():
    layer = CrossAttention(UnetConfig(**SMALL), 8)
    normed, (keys, values) = torch.randn(2, 9, 8), torch.randn(2, 2, 7, 8, 64)
    assert_close(layer._folded(normed, keys, values), layer._plain(normed, keys, values))
    assert layer._folding_pays(positions=256, width=128, tokens=7)
    assert not layer._folding_pays(positions=64, width=1024, tokens=263)


def test_linear_attention_by_its_definition():
    layer, x = LinearAttention(UnetConfig(**SMALL | {"attn_heads": 1}), 8), torch.randn(1, 8, 2, 3)
    tokens = x[0].flatten(1).T
    q, k, v = layer.to_qkv(layer.norm(tokens)).chunk(3, dim=1)
    mixed = (q.softmax(1) / 2) @ k.softmax(0).T @ F.normalize(v) / 6
    assert_close(
        layer(x)[0].flatten(1).T, tokens + layer.out_norm(layer.to_out(F.gelu(mixed))), atol=1e-4, rtol=0
    )


def test_the_cubic_kernel_is_keys_with_zeros_outside():
    weights = _cubic_weights(torch.zeros(()), 4, 8)
    assert_close(weights[[0, 3]] * 128, torch.tensor([[111.0, -9, 0, 0], [-9, 111, 29, -3]]))


def test_shrinking_antialiases_and_crops_instead_of_squashing():
    stripes = (torch.arange(32) % 2).float().expand(1, 1, 32, 32)
    assert (resize(stripes, (8, 8)) - 0.5).abs().max() < 0.05
    wide = pictures(size=(8, 24))
    assert_close(resize(wide, (8, 8)), wide[..., 8:16])
    edge = (torch.arange(32) > 13).float().expand(1, 1, 32, 32)
    assert resize(edge, (8, 8)).aminmax() == (0, 1)


def test_a_shrunk_mask_keeps_only_what_is_wholly_kept():
    keep = (torch.arange(8) < 5).expand(1, 1, 8, 8)
    assert resize_mask(keep, (4, 4))[0, 0, 0].tolist() == [True, True, False, False]


def test_blur_spreads_a_point_into_each_pictures_gaussian():
    point, sigmas = F.pad(torch.ones(2, 1, 1, 1), (3,) * 4), torch.tensor([0.6, 2.0])
    for blurred, sigma in zip(blur(point, sigmas, 5), sigmas, strict=True):
        taps = torch.exp(-(torch.arange(-2, 3) ** 2) / (2 * sigma**2))
        assert_close(blurred[0, 1:-1, 1:-1], taps.outer(taps) / taps.sum() ** 2)


def test_crops_are_whole_squares_from_every_place():
    grid = torch.arange(20.0).view(4, 5)
    crops = random_crop(grid.expand(200, 2, 4, 5), 3)
    assert_close(crops - crops[..., :1, :1], grid[:3, :3].expand_as(crops))
    assert set(crops[:, 0, 0, 0].tolist()) == {0, 1, 2, 5, 6, 7}
