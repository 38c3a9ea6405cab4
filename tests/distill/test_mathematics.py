"""Against Gaussian data, whose denoiser, guided denoiser and flow are known in closed form."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dalle2_train.workflow.distilling import drift, fewest_steps
from dalle2_unet import Decoder, DecoderBackboneConfig
from dalle2_unet.student import Lesson
from diffusion_core import InputError, NoiseScheduler, sample
from diffusion_core.diffusion import Diffusion
from diffusion_core.distillation import distance, examples, on_one_path, student_times
from diffusion_core.guidance import static_threshold
from tests.core.gaussian import MEAN, STD, exact_network

SCHEDULES = st.sampled_from(["cosine", "linear", "quadratic", "sigmoid"])


def exact_denoiser(scheduler):
    return Diffusion(scheduler, "x0").denoiser(exact_network(scheduler, "x0"))


@given(SCHEDULES, st.sampled_from(["noise", "x0", "v"]), st.integers(1, 32))
def test_a_student_starts_as_near_to_pure_noise_as_its_objective_allows(schedule, objective, count):
    scheduler = NoiseScheduler(schedule)
    times = student_times(scheduler, objective, count)
    assert len(set(times)) == count and times == sorted(times, reverse=True) and times[-1] >= 0
    if objective == "noise":
        assert scheduler.alpha[times[0]] >= 0.04 and not (scheduler.alpha[times[0] + 1 :] >= 0.04).any()
    else:
        assert times[0] == 999


@given(SCHEDULES, st.integers(1, 5))
def test_one_ddim_step_with_the_target_follows_the_exact_flow(schedule, count):
    scheduler = NoiseScheduler(schedule)
    times, noise = [*student_times(scheduler, "v", count), -1], torch.linspace(-2, 2, 5)[:, None]

    def student(x, t, previous):
        return 0.3 * x, None

    taught = examples(student, exact_denoiser(scheduler), scheduler, noise, times, 160 // count)
    alpha = torch.cat([scheduler.alpha, torch.ones(1)])
    sigma = torch.cat([scheduler.sigma, torch.zeros(1)])
    spread = (alpha**2 * STD**2 + sigma**2).sqrt()
    x, previous = noise, torch.zeros_like(noise)
    for now, to, *row in zip(times, times[1:], *(each.split(5) for each in taught), strict=False):
        torch.testing.assert_close(row[:3], [x, torch.full((5,), now), previous])

        def step(clean, x=x, now=now, to=to):
            return alpha[to] * clean + sigma[to] * (x - alpha[now] * clean) / sigma[now]

        flowed = alpha[to] * MEAN + spread[to] / spread[now] * (x - alpha[now] * MEAN)
        torch.testing.assert_close(step(row[3]), flowed, atol=0.01, rtol=0)
        x, previous = step(0.3 * x), 0.3 * x


def test_an_estimate_beyond_the_clamp_is_right_for_a_target_at_it_and_else_is_pulled_back():
    estimate = torch.tensor([-1.5, -1.5, 0.5, 0.5], requires_grad=True)
    loss = distance(estimate, torch.tensor([-1.0, -0.8, 0.1, 1.3]), static_threshold)
    loss.backward()
    assert loss.item() == pytest.approx(1.1 / 4) and (4 * estimate.grad).tolist() == [0, -1, 1, -1]


class TableConfig(DecoderBackboneConfig):
    kind: str = "table"
    image_embed_dim: int = 1


class Table(nn.Module):
    """It starts as the exact denoiser of pixels that lie around the embedding, and can learn any line."""

    config_class = TableConfig

    def __init__(self, **options):
        super().__init__()
        self.config, scheduler = TableConfig(**options), NoiseScheduler()
        gain = scheduler.alpha * STD**2 / (scheduler.alpha**2 * STD**2 + scheduler.sigma**2)
        self.weights = nn.Parameter(torch.stack([gain, 1 - gain * scheduler.alpha], dim=1))

    def prepare(self, condition):
        return condition.image_embed[:, :, None, None]

    def forward(self, x, times, condition):
        gain, share = self.weights[times].T[:, :, None, None, None]
        return gain * x + share * condition


def table_decoder(**options):
    return Decoder(Table(), image_size=16, predict_x_start=True, clip_denoised=False, **options)


def pixels(decoder, **options):
    return decoder.sample(torch.full((16, 1), MEAN), **options) * 2 - 1


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_student_learns_the_guided_distribution_that_its_teacher_misses_in_as_few_steps(count):
    """Guidance of 3 away from a mean of zero triples the mean, and leaves the deviation."""
    times = student_times(NoiseScheduler(), "x0", count)
    decoder = table_decoder(distilled=[{"times": times, "cond_scale": 3}])
    (stage,), steps = decoder.stages, 120
    lesson, optimizer = Lesson(copy.deepcopy(stage.unet), 24 // count), torch.optim.Adam(stage.parameters())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / steps)
        stage(torch.zeros(4, 3, 16, 16), torch.randn(4, 1), lesson=lesson).backward()
        optimizer.step()
        optimizer.zero_grad()
    student, teacher = pixels(decoder), pixels(table_decoder(), cond_scale=3, timesteps=count)
    assert student.mean() == pytest.approx(3 * MEAN, abs=0.03)
    assert student.std() == pytest.approx(STD, abs=0.03) and teacher.std() < STD - 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cond_scale": 2}, "CFG scale of 3 folded in"),
        ({"timesteps": 5}, "2 ddim steps, and cannot take 5"),
        ({"sampler": "ddpm"}, "cannot take those of ddpm"),
    ],
)
def test_a_student_takes_its_own_steps_whatever_the_teachers_were_and_no_others(options, message):
    decoder = table_decoder(distilled=[{"times": [900, 70], "cond_scale": 3}], sampler="ddpm")
    visited, noise = [], torch.randn(16, 3, 16, 16)
    first = pixels(decoder, noise=noise, callback=lambda now: visited.append(now.t))
    assert visited == [900, 70] and torch.equal(first, pixels(decoder, noise=noise, timesteps=2))
    with pytest.raises(InputError, match=message):
        pixels(decoder, **options)


def test_a_student_refuses_the_denoising_loss_and_impossible_times():
    with pytest.raises(InputError, match="would undo that"):
        table_decoder(distilled=[{"times": [999]}])(torch.rand(1, 3, 16, 16), image_embed=torch.ones(1, 1))
    for times in [1000], [5, 5], [5, 9]:
        with pytest.raises(InputError, match="should fall from below 1000"):
            table_decoder(distilled=[{"times": times}])


def test_on_one_path_a_stochastic_sampler_keeps_its_distribution_and_converges():
    scheduler, counts, start = NoiseScheduler(), (6, 24, 200), torch.randn(8000, 1)
    rule = on_one_path("dpmpp_2m_sde", scheduler, counts, start.shape)
    few, more, many = (
        sample(exact_denoiser(scheduler), scheduler, start, sampler=rule, timesteps=count) for count in counts
    )
    assert many.mean() == pytest.approx(MEAN, abs=0.02) and many.std() == pytest.approx(STD, abs=0.02)
    # Independent noise would leave them 1.4 deviations apart.
    assert (more - many).std() < min(0.3 * STD, (few - many).std() / 2)


def test_drift_sees_a_shift_and_a_narrowing_but_not_other_samples_of_the_same_distribution():
    means, noise = 0.8 * torch.randn(4000, 8), 0.6 * torch.randn(2, 4000, 8)
    reference = means + noise
    assert drift(reference + 0.2, reference) == pytest.approx(0.2, abs=0.01)
    assert drift(means + noise / 2, reference) == pytest.approx(0.3, abs=0.01)
    assert drift(means + 0.96 * noise + 0.28 * 0.6 * torch.randn_like(noise), reference) < 0.03


def test_a_prior_keeps_more_steps_for_a_finer_tolerance():
    from dalle2_prior import DiffusionPrior, PriorBackboneConfig
    from diffusion_core.clip import EmbeddedText

    class ExactConfig(PriorBackboneConfig):
        kind: str = "exact"

    class Exact(nn.Module):
        config_class = ExactConfig

        def __init__(self, **options):
            super().__init__()
            self.config, self.network = ExactConfig(**options), exact_network(NoiseScheduler(), "x0")

        def prepare(self, condition):
            return None

        def forward(self, x, times, condition):
            return self.network(x, times, None)

    prior = DiffusionPrior(Exact(image_embed_dim=8), sampler="ddim")
    text = EmbeddedText(torch.randn(64, 8), torch.zeros(64, 1, 8))
    chosen = [fewest_steps(prior, text, 64, 1.0, tolerance) for tolerance in (0.3, 0.1, 0)]
    assert chosen[0] < chosen[1] < chosen[2] == 64
    # DDIM's error on a Gaussian is in its deviation alone.
    spread = {
        count: prior.sample(
            text_embed=text.text_embed,
            num_samples_per_batch=1,
            timesteps=count,
            generator=torch.manual_seed(0),
        ).std()
        for count in (chosen[1], 64)
    }
    assert 0.03 < 1 - spread[chosen[1]] / spread[64] < 0.1
