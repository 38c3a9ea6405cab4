"""diffusers' models with our kernels, against the same models as diffusers runs them."""

import copy

import pytest
import torch
from diffusers import UNet2DConditionModel, UNet2DModel
from peft import LoraConfig, inject_adapter_in_model
from torch.testing import assert_close

from dalle2_unet._kernels import convolution
from dalle2_unet.blocks import padded_conv
from dalle2_unet.pretrained.layers import speed_up
from diffusion_core._kernels.kept import fixed_kernels

from ..unet.outside import DDPM, SMALL, randomized

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")

UPSAMPLER = SMALL | {
    "down_block_types": ["ResnetDownsampleBlock2D"] * 2,
    "up_block_types": ["ResnetUpsampleBlock2D"] * 2,
    "add_attention": False,
}
NETWORKS = {
    "ddpm": DDPM,
    "upsampler": UPSAMPLER,
    "scale_shift": DDPM | {"resnet_time_scale_shift": "scale_shift", "mid_block_scale_factor": 2},
    "heads_and_mish": DDPM | {"attention_head_dim": 4, "act_fn": "mish"},
}


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


def pair(cls, **options):
    theirs = randomized(cls(**options))
    return speed_up(copy.deepcopy(theirs)), theirs


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_and_gradients_equal_those_of_diffusers(name):
    ours, theirs = pair(UNet2DModel, **NETWORKS[name])
    x, times = torch.randn(3, 3, 8, 16), torch.tensor([0, 400, 999])
    before, expected = x.clone(), theirs(x, times).sample
    with torch.no_grad(), fixed_kernels(ours):
        close([ours(x, times).sample for _ in range(2)], [expected] * 2)
    gradients = [
        torch.autograd.grad(net(x, times).sample.square().mean(), net.parameters()) for net in (ours, theirs)
    ]
    close(*gradients)
    assert torch.equal(x, before)
    assert ours.state_dict().keys() == theirs.state_dict().keys()


def test_a_conditional_unet_keeps_its_own_attention():
    blocks = {
        "down_block_types": ["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"],
        "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
        "up_block_types": ["SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"],
    }
    options = {"cross_attention_dim": 6, "attention_head_dim": 4, "resnet_time_scale_shift": "scale_shift"}
    ours, theirs = pair(UNet2DConditionModel, **SMALL, **blocks, **options)
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 700]), torch.randn(2, 5, 6)
    with torch.no_grad(), fixed_kernels(ours):
        close(ours(*inputs).sample, theirs(*inputs).sample)


def test_lora_layers_take_effect_and_get_their_gradients():
    lora = LoraConfig(
        r=2, target_modules=["conv1", "to_q", "to_out.0", "time_emb_proj"], init_lora_weights=False
    )
    ours, theirs = (inject_adapter_in_model(lora, net) for net in pair(UNet2DModel, **DDPM))
    ours.load_state_dict(theirs.state_dict())
    x, times = torch.randn(2, 3, 8, 8), torch.tensor([3, 700])
    with torch.no_grad(), fixed_kernels(ours):
        close(ours(x, times).sample, theirs(x, times).sample)
    for net in (ours, theirs):
        net(x, times).sample.square().mean().backward()
    close(*([weight.grad for weight in net.parameters() if weight.requires_grad] for net in (ours, theirs)))


def test_other_devices_and_autocast_work():
    ours, theirs = pair(UNet2DModel, **DDPM)
    x, times = torch.randn(2, 3, 8, 8), torch.tensor([3, 700])
    with torch.autocast("cpu", torch.bfloat16):
        rough = ours(x, times).sample
    assert_close(rough.float(), theirs(x, times).sample, atol=0.1, rtol=0.1)
    assert ours.to("meta")(x.to("meta"), times.to("meta")).sample.shape == x.shape


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("kept", [0, 2, 3])
def test_kernels_past_the_limit_are_prepared_for_each_pass(kept, monkeypatch):
    calls, prepare = [], convolution._prepare
    monkeypatch.setattr(convolution, "_prepare", lambda *args: calls.append(args) or prepare(*args))
    net, x = torch.nn.Sequential(*(padded_conv(4, 4, 3) for _ in range(3))), torch.randn(1, 4, 8, 8)
    expected = net(x)
    with torch.no_grad(), fixed_kernels(net, limit=kept * 4 * net[0].weight.nbytes):
        close([net(x) for _ in range(5)], [expected] * 5)
        assert len(calls) == kept + 5 * (3 - kept)
        calls.clear()
        for _ in range(2):  # Another shape takes the room that the first one leaves.
            net(x.repeat(2, 1, 1, 1))
        assert len(calls) == kept + 2 * (3 - kept)
