"""LoRA on every convolution and linear layer trains, reaches the samples, and merges to the same output."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core import InputError
from diffusion_core._kernels.kept import fixed_kernels

from ..prior.fakes import make_prior, texts
from ..unet.tiny import decoder, embeds, encodings, seed, unet
from ..vqgan.models import pictures, tiny_vae
from .networks import UNETS, assert_agree, build, plain

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")


def on_every_layer(model, **options):
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return LoraConfig(r=2, target_modules="|".join(map(re.escape, names)), **options)


def adapters(model):
    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


@torch.no_grad()
def as_if_trained(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02)
    return model


def assert_differ(a, b):
    assert (a - b).abs().max() > 0.01 * b.abs().max()


@pytest.mark.parametrize("name", [*UNETS, "prior", "vqgan"])
def test_every_adapter_trains_and_the_merge_gives_the_same(name):
    model, x = build(name)
    before = model(x).detach()
    model = get_peft_model(model, on_every_layer(model))
    assert_agree(model(x), before)

    trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    optimizer, target, losses = torch.optim.Adam(trained.values(), 1e-3), before.flip(-1), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append((model(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert [key for key, weight in trained.items() if weight.grad is None or not weight.grad.any()] == []

    after = as_if_trained(model)(x)
    assert_differ(after, before)
    with plain():
        assert_agree(after, model(x))
    with model.disable_adapter():
        assert_agree(model(x), before)
    assert_agree(model.merge_and_unload()(x), after)


def test_dora_merges_under_weight_standardization():
    model, x = build("standardized")
    model = as_if_trained(get_peft_model(model, on_every_layer(model, use_dora=True)))
    unmerged = model(x)
    assert_agree(model.merge_and_unload()(x), unmerged)


@pytest.mark.parametrize("name", ["classic", "lean", "standardized", "prior"])
def test_adapters_reach_the_samples_before_and_after_a_merge(name):
    model = make_prior(cond_drop_prob=0.1) if name == "prior" else decoder(each=UNETS[name])

    def sample():
        if name == "prior":
            return model.p_sample_loop((3, 16), text_cond=texts(), cond_scale=2.0, generator=seed(0))
        text = {} if name == "lean" else {"text_encodings": encodings()}
        return model.sample(image_embed=embeds(), **text, cond_scale=2.0, generator=seed(0))

    network, before = model.net if name == "prior" else model.unets[0], sample()
    as_if_trained(inject_adapter_in_model(on_every_layer(network), network))
    after = sample()
    assert_differ(after, before)
    with plain():
        assert_agree(after, sample())
    for adapter in adapters(network):
        adapter.merge()
    assert_agree(sample(), after)
    for adapter in adapters(network):
        adapter.enable_adapters(False)
    assert_agree(sample(), before)


def test_a_merge_in_the_middle_of_sampling_meets_no_stale_kernel():
    model, x = build("classic")
    as_if_trained(inject_adapter_in_model(on_every_layer(model), model))
    with torch.no_grad(), fixed_kernels(model):
        unmerged = model(x)
        for adapter in adapters(model):
            adapter.merge()
        assert_agree(model(x), unmerged)


def test_a_vqgan_trains_its_adapters_against_the_discriminator():
    vae = tiny_vae()
    inject_adapter_in_model(on_every_layer(vae.autoencoder), vae.autoencoder)
    vae(pictures(), return_loss=True).backward()
    gradients = [layer.lora_B["default"].weight.grad for layer in adapters(vae)]
    assert all(gradient.any() and gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", ["decoder", "prior"])
def test_a_peft_model_is_taken_as_a_backbone_and_is_saved_once_merged(name, tmp_path):
    network = unet() if name == "decoder" else make_prior().net
    wrapper = as_if_trained(get_peft_model(network, LoraConfig(r=2, target_modules=["to_q"])))
    if name == "decoder":
        model = Decoder(wrapper, image_size=8, timesteps=4)
        model(torch.rand(2, 3, 8, 8), image_embed=embeds(), text_encodings=encodings()).backward()
    else:
        model = DiffusionPrior(wrapper, timesteps=4)
        model(image_embed=torch.randn(3, 16), **texts()).backward()
    assert adapters(model) == adapters(wrapper)
    assert all(layer.lora_B["default"].weight.grad is not None for layer in adapters(model))

    for unmerged in (model, network):
        with pytest.raises(InputError, match="merge_and_unload"):
            unmerged.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []
    wrapper.save_pretrained(tmp_path / "adapters")
    wrapper.merge_and_unload()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
