"""The learning rate and the moving ema, against closed forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dalle2_train.engine.config import Budget, EngineConfig
from dalle2_train.engine.ema import EMA
from dalle2_train.engine.schedule import learning_rate
from diffusion_core.errors import ConfigError

from .toy import toy


@pytest.mark.parametrize(
    ("decay_share", "spent", "share"),
    [(0.4, 0.015, 0.5), (0.4, 0.6, 1), (0.4, 0.7, 0.75), (0.4, 1, 0), (0, 0.015, 0.5), (0, 1, 1)],
)
def test_the_rate_follows_the_share_of_the_budget(decay_share, spent, share):
    assert learning_rate(EngineConfig(lr=2, decay_share=decay_share), 123, spent) == pytest.approx(2 * share)


@given(st.integers(1, 12), st.sampled_from([None, 0.9]))
def test_a_cosine_never_climbs_again(quarter, spent):
    config = EngineConfig(lr=1, cosine_decay_max_steps=4 * quarter)
    rates = [learning_rate(config, step, spent) for step in range(12 * quarter)]
    assert rates == sorted(rates, reverse=True)
    assert (rates[0], rates[quarter], rates[4 * quarter], rates[-1]) == pytest.approx(
        (1, (1 + 0.5**0.5) / 2, 0, 0)
    )


def test_a_budget_ends_at_its_first_limit():
    assert Budget(steps=10, seconds=100).spent(2, 50) == 0.5
    assert Budget(steps=0).spent(0, 0) == 1
    with pytest.raises(ConfigError, match="steps or seconds"):
        Budget()


def ema_of_a_ramp(steps, **options):
    """The weight at each step is that step's number, so the ema tells its own age."""
    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    ema = EMA(layer, EngineConfig(**options))
    for step in range(1, steps + 1):
        layer.weight.fill_(step)
        ema.update_after(step)
    return ema


@pytest.mark.parametrize("steps", [500, 5000])
@pytest.mark.parametrize("length", [0.05, 0.2])
def test_the_emas_age_is_a_fixed_share_of_any_run(steps, length, monkeypatch):
    monkeypatch.setattr("dalle2_train.engine.ema.AGE_SHARE", length)
    age = steps - ema_of_a_ramp(steps).ema_model.weight.item()
    assert age == pytest.approx(length * steps, rel=0.1)


def test_a_fixed_beta_is_reached_early_and_held():
    ema = ema_of_a_ramp(4000, ema_beta=0.99)
    assert ema.decay == 0.99
    assert 4000 - ema.ema_model.weight.item() == pytest.approx(99, rel=0.01)
    ema.config, ema.last_step = EngineConfig(ema_beta=0.9999), 200_000
    ema.update_after(200_001)
    assert ema.decay == 0.9999


def test_the_ema_is_a_copy_until_it_starts_and_then_keeps_its_spacing():
    options = {"ema_update_after_step": 20, "ema_update_every": 10}
    assert [ema_of_a_ramp(steps, **options).ema_model.weight.item() for steps in (7, 29, 30)] == [7, 20, 30]


def test_the_ema_of_bf16_weights_moves_and_copies_batch_norm_statistics():
    model = toy().bfloat16().requires_grad_(False)
    ema = EMA(model, EngineConfig(ema_beta=0.999))
    ema.last_step = 10**6
    model.unused.fill_(2)
    model(torch.randn(4, 3, 4, 4).bfloat16())
    ema.update_after(10**6 + 1)
    torch.testing.assert_close(ema.ema_model.unused, torch.full((4, 4), 1.001))
    assert torch.equal(ema.ema_model.norm.running_mean, model.norm.running_mean.float())
    assert ema.ema_model.norm.num_batches_tracked == 1


def test_a_rate_that_never_fell_needs_no_second_warm_up():
    for options in {"decay_share": 0}, {"cosine_decay_max_steps": 1000}:
        config = EngineConfig(**options)
        assert learning_rate(config, 50, 0.5, ended=(50, 0.5)) == learning_rate(config, 50, 0.5) > 0
