import math

import pytest
import torch

from diffusion_core import Cancelled, Diffusion, Inpainting, InputError, NoiseScheduler, sample
from diffusion_core.diffusion import OBJECTIVES, warn_if_unstable
from diffusion_core.sampling import SAMPLERS, added_variance, even_strides, in_chunks, invert
from diffusion_core.scheduler import SCHEDULES
from diffusion_core.seeds import item_generators

from .gaussian import MEAN, STD, exact_network

SHAPE = (1, 10_000)


def exact(schedule="cosine", objective="v"):
    scheduler = NoiseScheduler(schedule)
    return Diffusion(scheduler, objective).denoiser(exact_network(scheduler, objective)), scheduler


def seeds(*numbers):
    return [torch.Generator().manual_seed(number) for number in numbers]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_exact_denoiser_recovers_the_data(sampler, objective, schedule):
    x = sample(*exact(schedule, objective), SHAPE, sampler=sampler, timesteps=250)
    assert x.mean().item() == pytest.approx(MEAN, abs=0.02)
    assert x.std().item() == pytest.approx(STD, rel=0.04)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_inpainted_hole_has_the_spread_of_the_data(sampler, schedule, objective):
    known, keep = torch.full((1, 5000), 0.9), torch.arange(5000) < 100
    hole = Inpainting(known, keep, resample_times=2)
    x = sample(*exact(schedule, objective), known.shape, sampler=sampler, timesteps=500, inpainting=hole)
    assert torch.equal(x[:, :100], known[:, :100])
    assert x[:, 100:].mean().item() == pytest.approx(MEAN, abs=0.025)
    assert x[:, 100:].std().item() == pytest.approx(STD, rel=0.05)


@pytest.mark.parametrize(
    ("schedule", "objective", "timesteps", "ruined"),
    [
        ("cosine", "noise", 50, True),
        ("cosine", "noise", 1000, False),
        ("cosine", "v", 50, False),
        ("linear", "noise", 50, False),
    ],
)
def test_a_warning_comes_where_a_small_error_ruins_the_sample(
    schedule, objective, timesteps, ruined, recwarn
):
    diffusion = Diffusion(scheduler := NoiseScheduler(schedule), objective)
    network = exact_network(scheduler, objective)
    denoise = diffusion.denoiser(lambda *inputs: network(*inputs) + 0.01)
    x = sample(denoise, scheduler, (1, 2000), timesteps=timesteps)
    warn_if_unstable(diffusion, timesteps)
    assert (abs(x.mean().item() - MEAN) > STD) == len(recwarn) == ruined


def test_resampling_makes_a_hole_agree_with_its_surroundings():
    scheduler = NoiseScheduler()

    def all_equal(noisy, t, previous):  # The exact denoiser when an item's features are one N(0, 1) draw.
        alpha, sigma = scheduler.alpha[t, None], scheduler.sigma[t, None]
        return (alpha * noisy.sum(1, True) / (4 * alpha**2 + sigma**2)).expand_as(noisy), None

    def error(repeats):
        hole = Inpainting(torch.ones(100, 4), torch.arange(4) < 1, repeats)
        return (sample(all_equal, scheduler, (100, 4), timesteps=10, inpainting=hole) - 1).abs().mean()

    assert error(5) < 0.6 * error(1)


def test_renoising_adds_the_forward_variance():
    now, to = even_strides(NoiseScheduler(), None)[499]
    assert (to.t, now.t) == (499, 500)
    assert math.sqrt(added_variance(to, now)) == pytest.approx(0.0562, abs=1e-4)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_n_steps_are_n_calls_from_the_last_timestep_to_the_clean_sample(sampler):
    calls = []

    def denoise(noisy, t, previous):
        calls.append((t.item(), None if previous is None else previous.item()))
        return torch.full_like(noisy, len(calls)), None

    assert sample(denoise, NoiseScheduler(), (1, 1), sampler=sampler, timesteps=4).item() == 4
    assert calls == [(999, None), (749, 1), (499, 2), (249, 3)]


def test_dpm_solver_is_nearer_to_the_exact_flow_than_ddim():
    noise = torch.randn(SHAPE)
    ddim, dpm = (
        (sample(*exact(), noise, sampler=name, timesteps=25) - (MEAN + STD * noise)).abs().max()
        for name in ("ddim", "dpmpp_2m")
    )
    assert dpm < ddim / 3


@pytest.mark.parametrize("mix", [0.0, 0.5, 1.0])
def test_learned_variance_lies_between_the_posterior_and_beta_of_the_stride(mix):
    scheduler, seen = NoiseScheduler("linear"), []

    def denoise(noisy, t, previous):
        seen.append(noisy)
        return torch.zeros_like(noisy), torch.full_like(noisy, mix)

    sample(denoise, scheduler, torch.zeros(1, 40_000), sampler="ddpm", timesteps=2)
    now, to = scheduler.alphas_cumprod[[999, 499]].tolist()
    beta = 1 - now / to
    assert seen[1].var().item() == pytest.approx(
        beta**mix * (beta * (1 - to) / (1 - now)) ** (1 - mix), rel=0.02
    )


def test_eta_sets_how_much_fresh_noise_enters():
    noise = torch.randn(SHAPE)
    plain, some, full = (
        sample(*exact(), noise, sampler="ddim", timesteps=20, eta=eta) for eta in (0, 0.3, 1)
    )
    assert torch.equal(plain, sample(*exact(), noise, sampler="ddim", timesteps=20))
    assert 0 < (some - plain).std() < (full - plain).std()


def test_inversion_then_sampling_returns_the_sample():
    clean = MEAN + STD * torch.randn(SHAPE)
    noise = invert(*exact(), clean, timesteps=20)
    assert torch.allclose(sample(*exact(), noise, sampler="ddim", timesteps=20), clean, atol=5e-3)


def test_an_item_depends_on_its_seed_alone():
    def generate(generator, batch, max_batch_size=None):
        def run(items, generator):
            return sample(*exact(), (len(generator), 5), sampler="ddpm", timesteps=5, generator=generator)

        per_item = item_generators(generator, batch)
        return in_chunks(run, batch, max_batch_size, torch.device("cpu"), per_item)

    together = generate(seeds(1, 2, 3), 3)
    assert torch.equal(together, generate(seeds(1, 2, 3), 3, max_batch_size=2))
    assert torch.equal(together[1:2], generate(seeds(2)[0], 1))
    assert not torch.equal(together[0], together[1])


def test_the_start_is_left_unchanged_and_nothing_leaves_the_device():
    denoise, scheduler = exact()
    noise = torch.randn(2, 3)
    copy = noise.clone()
    sample(denoise, scheduler, noise, timesteps=3, eta=0.5)
    assert torch.equal(noise, copy)
    assert sample(denoise, scheduler.to("meta"), (2, 3), sampler="dpmpp_2m_sde", timesteps=3).is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "dpmpp2m"}, "Did you mean 'dpmpp_2m'"),
        ({"timesteps": 0}, "timesteps is 0"),
        ({"timesteps": 1001}, "from 1 to 1000"),
        ({"eta": 2}, "eta is 2"),
        ({"generator": seeds(1, 2, 3)}, "3 generators, but the batch has 2"),
        ({"generator": 7}, "generator is 7"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sample(*exact(), (2, 3), **options)


def euler(step):
    """A user's step rule: keep the estimate of the noise, and mix it anew with that of the clean sample."""
    noise = (step.noisy - step.now.alpha * step.clean) / step.now.sigma
    return step.to.alpha * step.clean + step.to.sigma * noise


def test_a_users_step_rule_follows_the_exact_flow():
    start = torch.randn(1, 1000, generator=seeds(0)[0])
    x = sample(*exact(), start, sampler=euler, timesteps=250)
    torch.testing.assert_close(x, MEAN + STD * start, atol=0.02, rtol=0)
    torch.testing.assert_close(x, sample(*exact(), start, sampler="ddim", timesteps=250), atol=1e-4, rtol=0)


def test_the_callback_sees_each_step_once_despite_repaint():
    seen, hole = [], Inpainting(torch.zeros(2, 3), torch.tensor([True, False, False]), resample_times=3)
    x = sample(*exact(), (2, 3), timesteps=4, inpainting=hole, callback=seen.append)
    assert [(now.step, now.steps, now.t) for now in seen] == [
        (1, 4, 999),
        (2, 4, 749),
        (3, 4, 499),
        (4, 4, 249),
    ]
    assert seen[-1].sample[:, 1:].equal(x[:, 1:]) and seen[0].preview() is seen[0].estimate
    seen.clear()
    noise = invert(*exact(), x, timesteps=2, callback=seen.append)
    assert [now.t for now in seen] == [499, 999] and seen[-1].sample.equal(noise)


def test_only_false_cancels():
    with pytest.raises(Cancelled, match="after step 2 of 4"):
        sample(*exact(), (2, 3), timesteps=4, callback=lambda now: now.step < 2)
    assert sample(*exact(), (2, 3), timesteps=4, callback=lambda now: 0).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": lambda step: None}, "sampler's result is missing"),
        ({"sampler": lambda step: step.clean[0]}, r"sampler's result .* shape \(2, 3\)"),
        ({"sampler": ["ddim"]}, "unknown sampler"),
        ({"callback": True}, "callback is True, but should be a function"),
    ],
)
def test_a_wrong_rule_or_callback_is_named(options, message):
    with pytest.raises(InputError, match=message):
        sample(*exact(), (2, 3), timesteps=2, **options)
