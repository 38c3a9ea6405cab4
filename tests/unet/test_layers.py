"""Each fast form of a layer against its plain definition."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dalle2_unet.attention import CrossAttention, LinearAttention
from dalle2_unet.blocks import _cubic_weights
from dalle2_unet.config import UnetConfig
from dalle2_unet.convolution import Conv, fixed_kernels
from dalle2_unet.images import random_crop, resize, resize_mask
from dalle2_unet.lowres import blur
from dalle2_unet.norm import NormAct
from dalle2_unet.winograd import training
from dalle2_unet.winograd.sampling import tile_side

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


@pytest.mark.parametrize(("width", "kernel", "stride"), [(1, 3, 1), (8, 1, 1), (8, 2, 2), (8, 4, 2)])
def test_fixed_kernels_give_the_same_and_are_forgotten(width, kernel, stride):
    conv = Conv(width, 4, kernel, stride, standardize=True).requires_grad_(False)
    for _ in range(2):
        conv.weight.normal_()
        inputs = [torch.randn(batch, width, 6, 4).to(memory_format=torch.channels_last) for batch in (2, 1)]
        with torch.no_grad(), fixed_kernels(conv, 2):
            fixed = [conv(x) for x in inputs]
        assert_close(fixed, [conv(x) for x in inputs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "side"),
    [((8, 128, 16, 20), 4), ((2, 128, 26, 36), 2), ((2, 128, 40, 64), 4), ((1, 128, 4, 4), None)],
)
def test_winograd_is_the_plain_convolution(shape, side):
    conv, x = Conv(128, 136, 3), torch.randn(shape).to(memory_format=torch.channels_last)
    assert tile_side(x, conv.weight, passes=25) == side
    with torch.no_grad():
        with fixed_kernels(conv, 25):
            fast = conv(x)
        assert_close(fast, conv(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(130, 64, 4, 4), (12, 72, 32, 48), (1, 64, 384, 64)])
def test_winograd_has_the_plain_gradients(monkeypatch, shape, layout, standardize):
    monkeypatch.setattr(training, "_PROCESSOR_GAINS", True)
    conv = Conv(shape[1], 80, 3, standardize=standardize)
    x = torch.randn(shape).to(memory_format=layout).requires_grad_()
    fast, plain = conv(x), F.conv2d(x, conv._kernel(), conv.bias, padding=1)
    assert "Winograd" in fast.grad_fn.name() or not torch.backends.mkldnn.is_available()
    leaves, grad = [x, *conv.parameters()], torch.randn_like(plain)
    results = [(y, *torch.autograd.grad(y, leaves, grad)) for y in (fast, plain)]
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, atol=1e-4 * expected.std().item(), rtol=0)


def test_winograd_keeps_the_precision_of_its_forward_pass_under_a_later_autocast(monkeypatch):
    monkeypatch.setattr(training, "_PROCESSOR_GAINS", True)
    conv, x = Conv(64, 64, 3), torch.randn(8, 64, 16, 16, requires_grad=True)
    loss = conv(x).square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(loss, x), expected)


def test_a_pass_survives_the_end_of_another_threads_sampling(monkeypatch):
    conv, x = Conv(4, 4, 3), torch.randn(1, 4, 4, 4)
    expected = conv(x)

    def kernel_while_the_other_ends():
        with fixed_kernels(conv, 2):
            return conv.weight

    monkeypatch.setattr(conv, "_kernel", kernel_while_the_other_ends)
    with torch.no_grad(), fixed_kernels(conv, 2):
        assert_close(conv(x), expected)


def test_few_passes_over_few_tiles_do_not_pay_for_winograd():
    kernel, small, large = torch.empty(128, 128, 3, 3), torch.empty(4, 128, 8, 8), torch.empty(4, 128, 64, 64)
    assert [tile_side(small, kernel, passes) for passes in (4, 25)] == [None, 2]
    assert tile_side(large, kernel, 4) == 4


def test_with_onednn_switched_off_every_product_can_be_counted(monkeypatch):
    conv, x = Conv(128, 128, 3), torch.randn(1, 128, 32, 32)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.no_grad(), fixed_kernels(conv, 1000), FlopCounterMode(display=False) as counter:
        conv(x)
    assert counter.get_total_flops() == 2 * conv.weight.numel() * 32 * 32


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
