import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from diffusion_core import Diffusion, Guidance, InputError, NoiseScheduler
from diffusion_core.diffusion import OBJECTIVES, gaussian_kl, pixel_nll
from diffusion_core.guidance import dynamic_threshold, static_threshold


def loss_with_error(error, objective="noise", t=300, **options):
    scheduler = NoiseScheduler(**options)
    clean, noise, times = torch.randn(1, 8), torch.randn(1, 8), torch.tensor([t])
    output = OBJECTIVES[objective].target(scheduler, clean, times, noise) + error
    return Diffusion(scheduler, objective).loss(lambda *_: output, clean, times=times, noise=noise).item()


@pytest.mark.parametrize(
    ("loss_type", "small", "large"), [("l1", 0.5, 3), ("l2", 0.25, 9), ("huber", 0.125, 2.5)]
)
def test_loss_types(loss_type, small, large):
    assert [loss_with_error(e, loss_type=loss_type) for e in (0.5, 3)] == pytest.approx([small, large])


@pytest.mark.parametrize("t", [20, 800])
def test_weights(t):
    snr = NoiseScheduler().snr[t].item()
    assert loss_with_error(1, t=t, p2_loss_weight_gamma=0.5, p2_loss_weight_k=2) == pytest.approx(
        (2 + snr) ** -0.5
    )
    assert loss_with_error(1, "x0", t, min_snr_gamma=5, min_snr_offset=1) == pytest.approx(min(snr + 1, 5))
    for objective, gain in {"noise": snr, "x0": 1, "v": snr + 1}.items():
        assert loss_with_error(1, objective, t, min_snr_gamma=5) == pytest.approx(
            min(snr, 5) / gain, rel=1e-5
        )


def test_a_perfect_predictor_has_the_same_variational_term_under_every_objective():
    scheduler, times = NoiseScheduler(), torch.tensor([0, 1, 500, 900])
    clean, noise = torch.rand(4, 6) * 2 - 1, torch.randn(4, 6)
    losses = []
    for name, objective in OBJECTIVES.items():
        output = torch.cat((objective.target(scheduler, clean, times, noise), torch.zeros(4, 6)), 1)
        output.requires_grad_()
        diffusion = Diffusion(scheduler, name, learned_variance=True, vb_loss_weight=1)
        loss = diffusion.loss(lambda *_, output=output: output, clean, times=times, noise=noise)
        loss.backward()
        assert output.grad.isfinite().all()
        assert output.grad[:, 6:].any()
        assert not output.grad[:, :6].any()
        losses.append(loss.item())
    assert losses[0] > 0
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)


def test_likelihood_terms():
    kl = gaussian_kl(*torch.tensor([0.4, math.log(0.25), math.log(4.0)]))
    assert kl.item() == pytest.approx(kl_divergence(Normal(0.4, 0.5), Normal(0.0, 2.0)).item())
    mass = (-pixel_nll(torch.linspace(-1, 1, 256), torch.tensor(0.8), torch.tensor(-2.0))).exp().sum()
    assert mass.item() == pytest.approx(1, abs=1e-3)


def test_self_conditioning_trains_on_the_clean_estimate():
    scheduler, times, seen = NoiseScheduler(), torch.tensor([400]), []
    clean, noise = torch.randn(2, 1, 4)

    def network(noisy, t, previous):
        seen.append(previous)
        return noise

    for _ in range(40):
        Diffusion(scheduler, "noise", self_cond=True).loss(network, clean, times=times, noise=noise)
    estimates = [previous for previous in seen if previous is not None]
    assert 10 < len(estimates) < 30
    assert all(torch.allclose(estimate, clean, atol=1e-5) for estimate in estimates)


def test_guidance_extrapolates_the_estimate_and_not_the_variance():
    def network(noisy, t, previous):
        assert torch.equal(noisy[0], noisy[1])
        return torch.tensor([[2.0, 0.5], [1.0, -1.0]])

    denoise = Diffusion(NoiseScheduler(), "x0", learned_variance=True).denoiser(network, Guidance(3))
    clean, mix = denoise(torch.randn(1, 1), torch.tensor([5]), None)
    assert (clean.item(), mix.item()) == (4.0, 0.75)


def test_rescaling_restores_the_conditional_spread():
    both = torch.randn(4, 100)
    assert torch.allclose(Guidance(7, rescale=1).combine(both).std(1), both[:2].std(1))
    with pytest.raises(InputError, match="cond_scale is nan"):
        Guidance(math.nan)


def test_thresholds():
    x = torch.tensor([[0.0, 1.0, -2.0, 3.0, 8.0], [0.0, 0.1, -0.2, 0.3, 0.4]])
    assert static_threshold(x)[0].tolist() == [0, 1, -1, 1, 1]
    assert dynamic_threshold(x, 0.5)[0].tolist() == [0, 0.5, -1, 1, 1]
    assert torch.equal(dynamic_threshold(x, 0.5)[1], x[1])


def test_the_loss_is_fp32_for_a_bf16_network():
    loss = (
        Diffusion(NoiseScheduler(), "v")
        .bfloat16()
        .loss(lambda x, *_: x.bfloat16(), torch.randn(2, 3).bfloat16())
    )
    assert loss.dtype == torch.float32
