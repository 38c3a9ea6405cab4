"""Prepared weights outlive a call of `sample`, but never the weights that they were made from."""

import copy
import gc
import pickle
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dalle2_unet.blocks import padded_conv
from diffusion_core._kernels import kept
from diffusion_core.layers import Linear
from diffusion_core.lora import add_lora, merge_lora

from ..prior.fakes import make_prior, texts
from ..unet.tiny import decoder, embeds, seed
from .networks import assert_agree, plain

pytestmark = [
    pytest.mark.usefixtures("kernels_at_any_size"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN"),
]
LAYERS = {
    "winograd": lambda: padded_conv(8, 8, 3),
    "packed": lambda: padded_conv(8, 8, 2, 2),
    "linear": lambda: Linear(8, 8),
}


@pytest.fixture(autouse=True)
def nothing_kept():
    kept._idle.clear()


@pytest.fixture
def preparations():
    with patch.object(kept, "_Form", wraps=kept._Form) as made:
        yield made


def image(batch=1):
    return torch.randn(batch, 8, 4, 8, generator=seed(1))


def sampled(layer, batch=1, **options):
    with torch.no_grad(), kept.fixed_kernels(layer, **options):
        return layer(image(batch))


def other_weights(layer):
    return {name: torch.randn_like(weight) for name, weight in layer.state_dict().items()}


def optimizer_step(layer):
    layer(image()).square().sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "an optimizer": optimizer_step,
    "an EMA": lambda layer: layer.weight.data.lerp_(torch.randn_like(layer.weight), 1e-3),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
    "one number through NumPy": lambda layer: layer.weight.detach().numpy().put(37, 5.0),
    "the order of the inputs": lambda layer: layer.weight.data.copy_(layer.weight.flip(1)),
    "the order of the outputs": lambda layer: layer.weight.data.copy_(layer.weight.flip(0)),
    "the bias": lambda layer: layer.bias.data.add_(1),
    "a state dict": lambda layer: layer.load_state_dict(other_weights(layer)),
    "an assigned state dict": lambda layer: layer.load_state_dict(other_weights(layer), assign=True),
    "a cast and back": lambda layer: layer.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_form_serves_until_the_weights_change(kind, change, preparations):
    layer = LAYERS[kind]()
    before = sampled(layer)
    assert sampled(layer).equal(before) and preparations.call_count == 1
    CHANGES[change](layer)
    assert_close(sampled(layer), layer(image()), atol=1e-4, rtol=1e-4)
    assert preparations.call_count == 2


@pytest.mark.parametrize("kind", LAYERS)
def test_a_copy_shares_nothing_and_a_deleted_layer_leaves_nothing(kind):
    layer = LAYERS[kind]()
    before = sampled(layer)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        nn.init.zeros_(twin.weight.data), nn.init.zeros_(twin.bias.data)
        assert not sampled(twin).any()
    assert sampled(layer).equal(before) and kept._idle
    del layer, twin
    gc.collect()
    assert not kept._idle


@pytest.mark.parametrize("kind", LAYERS)
def test_a_form_from_inference_mode_serves_outside_it(kind):
    layer = LAYERS[kind]()
    with torch.inference_mode():
        before = sampled(layer)
    assert sampled(layer).equal(before)
    optimizer_step(layer)
    assert_close(sampled(layer, batch=2), layer(image(2)), atol=1e-4, rtol=1e-4)


def test_all_networks_share_the_limit_and_the_oldest_gives_way():
    first, second, third = (Linear(8, 8) for _ in range(3))
    for layer in (first, second, first, third):
        sampled(layer, limit=2 * layer.weight.nbytes)
    assert list(kept._idle) == [first, third]


def test_a_huge_network_keeps_nothing(monkeypatch):
    monkeypatch.setattr(kept, "_LARGEST_NETWORK", 100)
    sampled(layer := padded_conv(8, 8, 3))
    assert layer not in kept._idle


@pytest.mark.parametrize("kind", ["decoder", "prior"])
def test_samples_follow_lora_and_do_not_depend_on_earlier_calls(kind, preparations):
    model, inputs = (decoder(), {"image_embed": embeds()}) if kind == "decoder" else (make_prior(), texts())

    def sample():
        return model.sample(**inputs, timesteps=2, generator=seed(0))

    first, prepared = sample(), preparations.call_count
    assert sample().equal(first) and preparations.call_count == prepared > 0
    add_lora(model, 2)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.3)
    with plain():
        adapted = sample()
    assert not torch.allclose(adapted, first, atol=1e-3)
    assert_agree(sample(), adapted)
    merge_lora(model)
    assert_agree(sample(), adapted)
