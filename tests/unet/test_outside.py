"""diffusers' pixel Unets as backbones, and its autoencoders."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, AutoencoderTiny, UNet2DModel, VQModel
from torch.testing import assert_close

from dalle2_unet import Decoder, Unet
from dalle2_unet.pretrained.autoencoder import DiffusersAutoencoder
from dalle2_unet.pretrained.unet2d import DiffusersUnet2D, plain_config
from diffusion_core.backbone import Condition, drop, join
from diffusion_core.errors import CheckpointError, ConfigError
from diffusion_core.hub import Origin

from .outside import DDPM, SMALL, randomized

SIDE = {"dim": 16, "dim_mults": [1], "layout": "lean", "cross_attn": False, "attend_at_middle": False}
SIDE |= {"num_resnet_blocks": 1, "init_cross_embed": False, "init_conv_kernel_size": 3}
LEVELS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def saved(module, folder):
    randomized(module).save_pretrained(folder)
    return Origin.of(folder)


def conditional(side=None, network=DDPM, **options):
    theirs = randomized(UNet2DModel(**network))
    side = None if side is None else {"unet": SIDE, **side}
    net = DiffusersUnet2D(copy.deepcopy(theirs), network=plain_config(theirs), image_embed_dim=2, side=side)
    return Decoder(net, image_size=8, beta_schedule="linear", **options), theirs


def predict(net, x, times, embed, dropped=False):
    return net(x, times, condition=net.prepare(drop(Condition(len(x), embed), float(dropped))))


def test_an_upsampler_stacks_the_small_image_after_the_noisy_one(tmp_path):
    theirs = UNet2DModel(**DDPM, in_channels=6)
    net = DiffusersUnet2D.load(saved(theirs, tmp_path), lowres_cond=True)
    x, lowres, times = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.tensor([5, 900])
    ours = net(x, times, condition=net.prepare(Condition(2, lowres_image=lowres)))
    assert_close(ours, theirs(torch.cat((x, lowres), 1), times).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", [None, {}])
def test_conditioning_starts_at_zero(side):
    decoder, theirs = conditional(side)
    x, times = torch.randn(3, 3, 8, 8), torch.tensor([0, 400, 999])
    ours = predict(decoder.unets[0], x, times, torch.randn(3, 2))
    assert_close(ours, theirs(x, times).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("objective", [{}, {"predict_v": True}, {"predict_x_start": True}])
def test_the_classifier_adds_the_gradient_of_its_belief_to_the_score(objective):
    decoder, theirs = conditional({"classifier_scale": 2}, DDPM | {"out_channels": 6}, **objective)
    net = decoder.eval().unets[0]
    classifier = randomized(net.classifier)
    x, times, embed = torch.randn(3, 3, 8, 8), torch.tensor([300, 600, 999]), torch.randn(3, 2)
    classifier.remember(torch.randn(5, 2), torch.ones(5, dtype=torch.bool))
    passes = [drop(Condition(3, embed), image_prob=p) for p in (0, 1)]
    with torch.inference_mode():
        both = net(x.repeat(2, 1, 1, 1), times.repeat(2), condition=net.prepare(join(passes, 3)))
    seen = []
    theirs.down_blocks[-1].register_forward_pre_hook(
        lambda _, __, given: seen.append(given["hidden_states"]), with_kwargs=True
    )
    theirs.mid_block.register_forward_hook(lambda _, __, output: seen.append(output))
    base = theirs(x.requires_grad_(), times).sample
    assert_close(both[2:], base[[2, 0, 1, 2]], atol=1e-4, rtol=1e-4)  # Pure noise is not steered.
    assert_close(both[:3, 3:], base[:, 3:], atol=1e-4, rtol=1e-4)

    query = classifier._query(theirs, F.adaptive_avg_pool2d(torch.cat(seen, 1), 4), times)
    belief = (query * F.normalize(embed)).sum(1) - (query @ classifier.rivals.T).logsumexp(1)
    (slope,) = torch.autograd.grad(belief.sum(), x)
    scheduler = net.diffusion.scheduler
    given, null = (
        scheduler.predict_noise_from_start(x, times, net._to_clean(x, times, half)) for half in both.chunk(2)
    )
    score = (null - given) / scheduler.sigma[times].view(3, 1, 1, 1)
    assert (score - 2 * slope)[:2].norm() < 0.01 * slope[:2].norm()


def test_the_classifier_learns_which_embedding_a_noisy_image_has():
    decoder, _ = conditional({"base_share": 0}, image_cond_drop_prob=0.2)
    net, embed = decoder.unets[0], torch.eye(2).repeat(8, 1)
    images = (0.2 + 0.6 * embed[:, 0]).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    optimizer = torch.optim.Adam(net.classifier.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        decoder.train()(images, image_embed=embed).backward()
        optimizer.step()
    assert all(weight.grad is None for weight in net.module.parameters())
    scheduler, times = net.diffusion.scheduler, torch.full((16,), 300)
    between = scheduler.q_sample(torch.zeros_like(images), times)
    bright, dark = net.classifier.eval().steer(net.module, scheduler, between, times, embed[:2, None])
    assert bright.mean() > 0 > dark.mean()


@pytest.mark.parametrize("side", [None, {"base_share": 0.3}])
def test_it_learns_to_follow_the_embedding_and_is_saved(side, tmp_path):
    decoder, theirs = conditional(side, predict_x_start=True, image_cond_drop_prob=0.3)
    embed = torch.eye(2).repeat(4, 1)
    images = (0.2 + 0.6 * embed[:, 0]).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    optimizer = torch.optim.Adam(decoder.parameters(), 1e-2)
    for _ in range(50):
        optimizer.zero_grad()
        decoder.train()(images, image_embed=embed).backward()
        optimizer.step()
    noise = torch.randn(8, 3, 8, 8)
    drawn = decoder.sample(embed, cond_scale=3, timesteps=4, noise=noise)
    assert drawn[::2].mean() > 0.65 > 0.35 > drawn[1::2].mean()
    assert not torch.equal(decoder.unets[0].module.conv_in.weight, theirs.conv_in.weight)
    decoder.save_pretrained(tmp_path)
    again = Decoder.from_pretrained(tmp_path).sample(embed, cond_scale=3, timesteps=4, noise=noise)
    assert_close(again, drawn)


def steered():
    decoder, _ = conditional({}, predict_x_start=True, image_cond_drop_prob=0.2)
    net = decoder.unets[0]
    randomized(net.classifier).out.weight.data *= 5
    net.side.sums[:, ::2] = torch.tensor([[1e-3], [4e-3]])  # The other bands have seen no image yet.
    return decoder


def sampled(decoder):
    generator = torch.Generator().manual_seed(0)
    return decoder.sample(torch.eye(2), cond_scale=2, timesteps=4, generator=generator)


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_a_steered_unet_samples_in_half_precision(dtype, most):
    exact = sampled(decoder := steered())
    decoder.unets.to(dtype)
    assert (sampled(decoder) - exact).abs().mean() < most


def test_it_steers_with_weights_that_were_loaded_or_moved_in_inference_mode(tmp_path):
    exact = sampled(decoder := steered())
    decoder.save_pretrained(tmp_path)
    with torch.inference_mode():
        assert_close(sampled(Decoder.from_pretrained(tmp_path)), exact)
        assert_close(sampled(decoder.double().float()), exact)


def test_a_student_is_steered_in_training_as_in_sampling():
    net, inputs = steered().unets[0], (torch.randn(2, 3, 8, 8), torch.tensor([300, 600]), torch.eye(2))
    assert_close(predict(net.train(), *inputs), predict(net.eval(), *inputs))


def test_steering_reads_no_value_from_the_device():
    net, times = steered().unets[0].to("meta"), torch.tensor([300, 600], device="meta")
    assert predict(net, torch.empty(2, 3, 8, 8, device="meta"), times, torch.eye(2, device="meta")).is_meta


def test_two_losses_can_share_one_backward_pass():
    decoder, images = steered().train(), torch.rand(2, 3, 8, 8)
    sum(decoder(images, image_embed=torch.eye(2)) for _ in range(2)).backward()
    assert decoder.unets[0].classifier.out.weight.grad.any()


@pytest.mark.parametrize("share", [0.0, 0.25, 1.0])
def test_the_mix_is_the_one_with_the_least_error(share):
    side = conditional({})[0].unets[0].side
    noisy, snr, base = torch.randn(2, 3, 8, 8), torch.tensor([0.1, 10]), torch.randn(2, 3, 8, 8)
    embed = torch.randn(2, 2)
    clean = base * (1 - share)  # An untrained side network predicts zeros.
    side.compare(noisy, snr, base, clean, embed)
    assert_close(side(noisy, snr, base, side.unet.prepare(drop(Condition(2, embed)))), clean)


@pytest.mark.parametrize(
    ("network", "message"),
    [({"num_class_embeds": 3}, "class labels"), ({"in_channels": 4}, "4 channels in")],
)
def test_a_network_that_does_not_fit_is_refused(network, message):
    with pytest.raises(ConfigError, match=message):
        DiffusersUnet2D(network=DDPM | network)


def kl(theirs, x):
    latents = theirs.encode(x).latent_dist.mean
    return (latents - 0.1) * 1.5, theirs.decode(latents).sample


def unscaled(theirs, x):
    latents = theirs.encode(x).latents
    return latents, theirs.decode(latents).sample


def movq(theirs, x):
    latents = theirs.encode(x).latents
    return latents, theirs.decode(latents, force_not_quantize=True).sample


TINY = {f"{part}_block_out_channels": [8, 8] for part in ("encoder", "decoder")}
TINY |= {"num_encoder_blocks": [1, 1], "num_decoder_blocks": [1, 1]}
AUTOENCODERS = {
    "kl": (AutoencoderKL, SMALL | LEVELS | {"scaling_factor": 1.5, "shift_factor": 0.1}, kl),
    "tiny": (AutoencoderTiny, TINY, unscaled),
    "vq": (VQModel, SMALL | LEVELS | {"vq_embed_dim": 2}, unscaled),
    "movq": (VQModel, SMALL | LEVELS | {"norm_type": "spatial", "block_out_channels": [32, 32]}, movq),
}


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_an_autoencoder_follows_its_conventions_in_a_saved_decoder(name, tmp_path):
    cls, options, by_hand = AUTOENCODERS[name]
    theirs = cls(**options)
    saved(theirs, tmp_path / "pipeline/vae")
    vae = DiffusersAutoencoder.load(Origin.of(tmp_path / "pipeline"))
    Decoder(Unet(**SIDE), vae=vae, image_size=8, unconditional=True, predict_v=True).save_pretrained(
        tmp_path / "decoder"
    )
    decoder, images = Decoder.from_pretrained(tmp_path / "decoder"), torch.rand(2, 3, 8, 8)
    latents, decoded = by_hand(theirs, images * 2 - 1)
    vae = decoder.stages[0].vae
    assert_close(
        [vae.encode(images), vae.decode(latents)], [latents, (decoded + 1) / 2], atol=2e-4, rtol=1e-3
    )
    assert decoder(images).isfinite()
    assert decoder.sample(timesteps=2).shape == (1, 3, 8, 8)


def test_another_model_is_no_autoencoder(tmp_path):
    with pytest.raises(CheckpointError, match=r"holds a UNet2DModel.*AutoencoderKL"):
        DiffusersAutoencoder.load(saved(UNet2DModel(**DDPM), tmp_path))
