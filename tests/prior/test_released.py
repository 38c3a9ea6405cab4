"""A released prior against diffusers, with every tensor random."""

import copy

import diffusers
import peft
import pytest
import torch
from torch.testing import assert_close

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior, _kernels
from dalle2_prior.config import DiffusersPriorConfig
from dalle2_prior.pretrained import released_prior
from diffusion_core.errors import ConfigError
from diffusion_core.released_scheduler import scheduler_options
from diffusion_core.sampling import ddpm

from ..clip.towers import POSITIONS, WIDTH, randomised, write_towers

TEXTS = ["a red dog!", "sky", ""]
SCHEDULER = {"_class_name": "UnCLIPScheduler", "prediction_type": "sample", "clip_sample_range": 1.5}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return load_clip(write_towers(tmp_path_factory.mktemp("towers"), image=False))


@pytest.fixture
def theirs():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 3}
    module = randomised(diffusers.PriorTransformer(**sizes, embedding_dim=WIDTH, num_embeddings=POSITIONS))
    module.clip_std.data = module.clip_std.abs() + 0.5
    return module


@pytest.fixture
def prior(theirs, clip):
    return released_prior(copy.deepcopy(theirs), clip, **scheduler_options(SCHEDULER), sample_timesteps=7)


def predict(module, clip, texts, noisy, times):
    embed, encodings = clip.embed_text(texts)
    present = encodings.any(-1)
    encodings = encodings.where(present[..., None], torch.randn_like(encodings))  # Their padding is not zero.
    return module(noisy, times, embed, encodings, present).predicted_image_embedding


@pytest.mark.parametrize("negative", [None, "a cat"])
@torch.no_grad()
def test_sampling_follows_their_pipeline_given_its_noise(prior, theirs, clip, negative):
    steps = []
    noise = torch.Generator().manual_seed(1)

    def with_their_noise(step):
        steps.append(step)
        return ddpm(step._replace(noise=lambda: torch.randn(3, WIDTH, generator=noise)))

    ours = prior.sample(TEXTS, 1, cond_scale=4, negative_text=negative, sampler=with_their_noise)
    assert any(step.clean.abs().max() == 1.5 for step in steps)

    scheduler = diffusers.UnCLIPScheduler.from_config(SCHEDULER)
    # In fp32, its own 1 - alpha is off by 4e-4 at the last step.
    scheduler.alphas_cumprod = (1 - scheduler.betas.double()).cumprod(0)
    scheduler.set_timesteps(7)
    x, times = steps[0].noisy, scheduler.timesteps
    noise.manual_seed(1)
    for t, following in zip(times, [*times[1:], None], strict=True):
        away, toward = (predict(theirs, clip, texts, x, t) for texts in ([negative or ""] * 3, TEXTS))
        x = scheduler.step(away + 4 * (toward - away), t, x, following, noise).prev_sample
    assert_close(ours, theirs.post_process_latents(x), atol=1e-4, rtol=0)


def test_a_step_computes_three_tokens_and_padding_none(prior):
    shapes = []
    block = prior.net.module.transformer_blocks[0]
    block.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    prior.sample(["sky", "a"], 3, cond_scale=4)
    assert shapes == [(2 + 1, 5 + 1), *[(2 * 2 * 3, 3)] * 7]


@pytest.mark.parametrize("dropped", [False, True])
def test_the_loss_and_gradients_are_those_of_their_forward_pass(prior, theirs, clip, dropped):
    prior.config = prior.config.replace(cond_drop_prob=float(dropped))
    (image_embed, noise), times = torch.randn(2, 3, WIDTH), torch.tensor([0, 400, 999])
    ours = prior(TEXTS, image_embed=image_embed, times=times, noise=noise)
    clean = ((image_embed - theirs.clip_mean) / theirs.clip_std).detach()
    noisy = prior.noise_scheduler.q_sample(clean, times, noise)
    expected = (predict(theirs, clip, [""] * 3 if dropped else TEXTS, noisy, times) - clean).square().mean()
    assert_close(ours, expected)
    (ours + expected).backward()
    gradients = [{name: x.grad for name, x in net.named_parameters()} for net in (prior.net.module, theirs)]
    assert_close(*gradients)


@pytest.mark.parametrize("lora", [False, True])
def test_it_learns_and_samples_what_it_learned(prior, lora):
    if lora:
        layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=layers), prior.net.module)
    texts, targets = ["dog", "sky"] * 8, prior.scaling.undo(torch.randn(2, WIDTH).clamp(-1, 1))
    embed, encodings = prior.clip.embed_text(texts)

    def error():
        return (prior.sample(texts[:2], 1, cond_scale=1.01) - targets).square().mean()

    before, optimizer = error(), torch.optim.Adam([x for x in prior.parameters() if x.requires_grad], 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        prior(text_embed=embed, text_encodings=encodings, image_embed=targets.repeat(8, 1)).backward()
        optimizer.step()
    assert error() < before / 4


def test_it_is_guided_without_its_clip_after_saving(prior, clip, tmp_path):
    prior.save_pretrained(tmp_path)
    text = clip.embed_text(TEXTS)._asdict()
    first, second = (
        each.sample(**text, cond_scale=4, generator=torch.Generator().manual_seed(0))
        for each in (prior, DiffusionPrior.from_pretrained(tmp_path))
    )
    assert_close(first, second)


def test_the_module_still_works_by_itself(prior, theirs, clip):
    inputs = clip, TEXTS, torch.randn(3, WIDTH), 500
    assert_close(predict(prior.net.module, *inputs), predict(theirs, *inputs))


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5), (9, 5)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_the_layer_for_few_rows_is_a_linear_layer(shape, bias, monkeypatch):
    monkeypatch.setattr(_kernels, "_MOST_ROWS", 8)
    layer, x = _kernels.FewRowsLinear(5, 7, bias), torch.randn(shape)
    assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


def test_other_models_of_that_class_are_refused():
    with pytest.raises(ConfigError, match="added_emb_type=None, so it is no unCLIP prior"):
        DiffusersPriorConfig(architecture={"added_emb_type": None})
    with pytest.raises(ConfigError, match="image_embed_dim is 512, but the architecture needs 768"):
        DiffusersPriorConfig(architecture={}, image_embed_dim=512)
