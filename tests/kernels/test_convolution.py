"""Each fast convolution against torch's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dalle2_unet._kernels import convolution
from dalle2_unet._kernels.winograd import tile_side
from dalle2_unet.blocks import Conv2d, padded_conv, standardized_conv
from diffusion_core._kernels.kept import fixed_kernels

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


def standardized(weight):
    return F.layer_norm(weight, weight.shape[1:])


@pytest.fixture
def preparations(monkeypatch):
    calls, prepare = [], convolution._prepare
    monkeypatch.setattr(convolution, "_prepare", lambda *args: calls.append(args) or prepare(*args))
    return calls


@pytest.mark.parametrize(("width", "kernel", "stride"), [(1, 3, 1), (8, 1, 1), (8, 2, 2), (8, 4, 2)])
def test_fixed_kernels_give_the_same_and_follow_the_weights(width, kernel, stride):
    conv = padded_conv(width, 4, kernel, stride).requires_grad_(False)
    for _ in range(2):
        conv.weight.data.normal_()
        inputs = [torch.randn(batch, width, 6, 4).to(memory_format=torch.channels_last) for batch in (2, 1)]
        with torch.no_grad(), fixed_kernels(conv):
            fixed = [conv(x, standardized) for x in inputs]
        assert_close(fixed, [conv(x, standardized) for x in inputs], atol=1e-4, rtol=1e-4)


@needs_onednn
def test_a_kernel_is_prepared_once_and_again_when_its_weights_change(preparations):
    conv, other, x = padded_conv(4, 4, 3), padded_conv(4, 4, 3), torch.randn(1, 4, 4, 4)
    with torch.no_grad(), fixed_kernels(conv):
        assert torch.equal(conv(x), conv(x))
        assert len(preparations) == 1
        assert_close(torch.func.functional_call(conv, dict(other.named_parameters()), x), other(x))
        conv(x)
        conv.load_state_dict(other.state_dict())
        assert_close(conv(x), other(x))


def test_a_model_made_in_inference_mode_samples():
    with torch.inference_mode():
        conv, x = padded_conv(4, 4, 3), torch.randn(1, 4, 4, 4)
        expected = conv(x)
        with fixed_kernels(conv):
            assert_close(conv(x), expected)


@needs_onednn
def test_a_pass_survives_the_end_of_another_threads_sampling(preparations):
    conv, x = padded_conv(4, 4, 3), torch.randn(1, 4, 4, 4)

    def sample():
        with torch.no_grad(), fixed_kernels(conv):
            return conv(x)

    with torch.no_grad(), fixed_kernels(conv), ThreadPoolExecutor(1) as pool:
        assert_close([conv(x), pool.submit(sample).result(), conv(x)], [conv(x)] * 3)
    assert len(preparations) == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": 0},
        {"padding": (2, 0)},
        {"padding": "same"},
        {"stride": (2, 1)},
        {"dilation": 2},
        {"groups": 2},
        {"bias": False},
        {"padding_mode": "circular"},
        {"dtype": torch.float64},
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_layer_takes_all_of_torchs_options(kernels_at_any_size, options, batch):
    ours, torchs = (kind(4, 6, 3, **{"padding": 1} | options) for kind in (Conv2d, nn.Conv2d))
    torchs.load_state_dict(ours.state_dict())
    x = torch.randn(*batch, 4, 8, 8, dtype=ours.weight.dtype)
    assert_close(ours(x), torchs(x))
    with torch.no_grad(), fixed_kernels(ours):
        assert_close(ours(x), torchs(x))


@pytest.mark.parametrize(
    ("shape", "side"),
    [((8, 128, 16, 20), 4), ((2, 128, 26, 36), 2), ((1, 128, 128, 128), 4), ((1, 128, 4, 4), None)],
)
def test_winograd_is_the_plain_convolution(shape, side):
    conv, x = padded_conv(128, 136, 3), torch.randn(shape).to(memory_format=torch.channels_last)
    assert tile_side(conv, x) == side
    with torch.no_grad(), fixed_kernels(conv):
        assert_close(conv(x), F.conv2d(x, conv.weight, conv.bias, padding=1), atol=1e-4, rtol=0)


@needs_onednn
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(130, 64, 4, 4), (12, 72, 32, 48), (1, 64, 384, 64), (2, 12, 512, 64)])
def test_winograd_has_the_plain_gradients(shape, layout, standardize):
    conv = padded_conv(shape[1], 80, 3)
    x = torch.randn(shape).to(memory_format=layout).requires_grad_()
    fast = standardized_conv(conv, x) if standardize else conv(x)
    plain = F.conv2d(x, standardized(conv.weight) if standardize else conv.weight, conv.bias, padding=1)
    assert fast.grad_fn.name() == "WinogradConvolutionBackward"
    leaves, grad = [x, *conv.parameters()], torch.randn_like(plain)
    results = [(y, *torch.autograd.grad(y.add_(1), leaves, grad)) for y in (fast, plain)]
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, atol=1e-4 * expected.std().item(), rtol=0)


@needs_onednn
@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_winograd_gives_the_gradients_that_are_wanted(frozen):
    conv, x = padded_conv(12, 32, 3), torch.randn(64, 12, 16, 16, requires_grad=frozen != "x")
    conv.weight.requires_grad_(frozen != "weight")
    fast, plain = conv(x), F.conv2d(x, conv.weight, conv.bias, padding=1)
    assert fast.grad_fn.name() == "WinogradConvolutionBackward"
    leaves, grad = [each for each in (x, *conv.parameters()) if each.requires_grad], torch.randn_like(plain)
    for found, expected in zip(*(torch.autograd.grad(y, leaves, grad) for y in (fast, plain)), strict=True):
        assert_close(found, expected, atol=1e-4 * expected.std().item(), rtol=0)


def test_winograd_keeps_the_precision_of_its_forward_pass_under_a_later_autocast():
    conv, x = padded_conv(64, 64, 3), torch.randn(8, 64, 16, 16, requires_grad=True)
    loss = conv(x).square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(loss, x), expected)


def test_few_tiles_pay_for_winograd_only_if_the_kernel_is_kept():
    conv, small, large = padded_conv(128, 128, 3), torch.empty(4, 128, 8, 8), torch.empty(4, 128, 64, 64)
    assert [tile_side(conv, small, kept) for kept in (False, True)] == [None, 2]
    assert tile_side(conv, large, kept=False) == 4


def test_a_flop_counter_sees_every_product():
    conv, x = padded_conv(128, 128, 3), torch.randn(1, 128, 32, 32)
    with torch.no_grad(), fixed_kernels(conv), FlopCounterMode(display=False) as counter:
        conv(x)
    assert counter.get_total_flops() == 2 * conv.weight.numel() * 32 * 32


def test_with_onednn_switched_off_torchs_convolution_runs(monkeypatch):
    conv, x = padded_conv(128, 128, 3), torch.randn(2, 128, 32, 32)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.no_grad(), fixed_kernels(conv):
        assert torch.equal(conv(x), F.conv2d(x, conv.weight, conv.bias, padding=1))
