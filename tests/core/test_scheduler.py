import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusion_core import ConfigError, NoiseScheduler
from diffusion_core.scheduler import SCHEDULES


@pytest.mark.parametrize(
    ("name", "first", "middle", "last"),
    [
        ("cosine", 4.128422e-05, 0.003155692, 0.999),
        ("linear", 1e-4, 0.01005996, 0.02),
        ("quadratic", 1e-4, 0.005742071, 0.02),
        ("sigmoid", 1.492052e-4, 0.01007988, 0.01995079),
        ("jsd", 0.001, 0.002, 0.999),
    ],
)
def test_betas_have_the_published_values(name, first, middle, last):
    assert NoiseScheduler(name).betas[[0, 500, 999]].tolist() == pytest.approx(
        [first, middle, last], rel=1e-5
    )


@pytest.mark.parametrize("name", SCHEDULES)
def test_tables_are_finite_for_every_length(name):
    for timesteps in [*range(1, 60), 1000, 100_000]:
        scheduler = NoiseScheduler(name, timesteps)
        assert all(table.isfinite().all() for table in scheduler.buffers())
        assert (scheduler.snr > 0).all()


@given(st.sampled_from(sorted(SCHEDULES)), st.integers(0, 900))
def test_conversions_undo_each_other(name, step):
    scheduler, t = NoiseScheduler(name), torch.tensor([step, 0])
    clean, noise = torch.randn(2, 2, 3, 4, generator=torch.Generator().manual_seed(step))
    noisy = scheduler.q_sample(clean, t, noise)
    v = scheduler.calculate_v(clean, t, noise)
    assert torch.allclose(scheduler.predict_start_from_v(noisy, t, v), clean, atol=1e-4)
    assert torch.allclose(scheduler.predict_start_from_noise(noisy, t, noise), clean, atol=1e-4)
    assert torch.allclose(scheduler.predict_noise_from_start(noisy, t, clean), noise, atol=1e-4)


def test_posterior_is_the_product_of_two_gaussians():
    scheduler = NoiseScheduler("linear")
    before, beta = scheduler.alphas_cumprod[399].item(), scheduler.betas[400].item()
    variance = 1 / (1 / (1 - before) + (1 - beta) / beta)
    mean = variance * (math.sqrt(before) * 0.7 / (1 - before) + math.sqrt(1 - beta) * -0.2 / beta)
    found = scheduler.q_posterior(torch.tensor([0.7]), torch.tensor([-0.2]), torch.tensor([400]))
    assert [x.item() for x in found] == pytest.approx([mean, variance, math.log(variance)], rel=1e-4)


def test_log_variance_at_zero_is_that_at_one():
    table = NoiseScheduler().posterior_log_variance
    assert table[0] == table[1] > -12


def test_tables_follow_the_device_but_not_the_dtype():
    scheduler = NoiseScheduler().bfloat16()
    assert torch.equal(scheduler.alpha, NoiseScheduler().alpha)
    assert not scheduler.state_dict()
    assert scheduler.to("meta").sample_random_times(3).is_meta


def test_a_misspelt_option_suggests_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean 'min_snr_gamma'"):
        NoiseScheduler(min_snr_gama=5)
