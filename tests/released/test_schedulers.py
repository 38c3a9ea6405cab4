"""Our sampler loop, given a diffusers scheduler's config, takes that scheduler's steps."""

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, UnCLIPScheduler
from hypothesis import given
from hypothesis import strategies as st

from diffusion_core import CheckpointError, ConfigError, Diffusion, NoiseScheduler, sample
from diffusion_core.options import objective_name
from diffusion_core.released_scheduler import scheduler_options

from .noise import exact, shared_noise

SHAPE = (2, 3, 4, 4)
CASES = [
    (UnCLIPScheduler, {}),
    (UnCLIPScheduler, {"variance_type": "learned_range"}),
    (UnCLIPScheduler, {"prediction_type": "sample", "clip_sample_range": 0.7}),
    (DDPMScheduler, {"variance_type": "fixed_large"}),
    (DDPMScheduler, {"variance_type": "learned_range", "beta_end": 0.012, "clip_sample_range": 2.0}),
    (DDPMScheduler, {"beta_schedule": "scaled_linear", "steps_offset": 1, "clip_sample": False}),
    (DDPMScheduler, {"beta_schedule": "sigmoid", "timestep_spacing": "trailing", "num_train_timesteps": 90}),
    (DDPMScheduler, {"timestep_spacing": "linspace", "prediction_type": "v_prediction"}),
    (DDPMScheduler, {"thresholding": True, "dynamic_thresholding_ratio": 0.8, "sample_max_value": 1.5}),
    (DDPMScheduler, {"thresholding": True, "sample_max_value": None, "clip_sample_range": 2.0}),
    (DDIMScheduler, {"clip_sample": False, "prediction_type": "v_prediction"}),
]


@pytest.mark.parametrize(("cls", "config"), CASES)
def test_the_steps_are_those_of_diffusers(cls, config):
    theirs, learned = exact(cls(**config)), config.get("variance_type") == "learned_range"

    def network(x, t, _=None):
        output = x * 0.9 + torch.sin(x + t.reshape(-1, 1, 1, 1) / 100) * 0.3
        return torch.cat((output, output.cos()), dim=1) if learned else output

    options = scheduler_options({**theirs.config, "_class_name": cls.__name__})
    scheduler = NoiseScheduler(options["beta_schedule"], options["timesteps"], **dict(options["scheduler"]))
    objective = objective_name(options["predict_x_start"], options["predict_v"])
    denoise = Diffusion(scheduler, objective, learned_variance=learned).denoiser(network)
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    with shared_noise():
        ours = sample(denoise, scheduler, x, sampler=options["sampler"], timesteps=7)

    theirs.set_timesteps(7)
    times = list(theirs.timesteps)
    with shared_noise():
        for t, following in zip(times, [*times[1:], None], strict=True):
            stride = {"prev_timestep": following} if cls is UnCLIPScheduler else {}
            x = theirs.step(network(x, t), t, x, **stride).prev_sample
    torch.testing.assert_close(ours, x, atol=5e-5, rtol=5e-5)


@given(
    st.sampled_from(["even", "leading", "trailing", "linspace", "quadratic"]),
    st.integers(1, 60),
    st.floats(0, 1),
)
def test_every_spacing_visits_as_many_different_timesteps_as_asked(spacing, total, share):
    count, offset = max(1, round(total * share)), int(spacing == "leading")
    times = NoiseScheduler("cosine", total, timestep_spacing=spacing, steps_offset=offset).sampling_times(
        count
    )
    assert times == sorted(set(times), reverse=True)
    assert len(times) == count
    assert 0 <= times[-1] <= times[0] < total
    assert count > 1 or times == [total - 1]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"_class_name": "EulerDiscreteScheduler"}, "EulerDiscreteScheduler, but we load DDPMScheduler"),
        ({"_class_name": "DDPMScheduler", "variance_type": "learned"}, "variance_type 'learned'"),
        ({"_class_name": "DDPMScheduler", "rescale_betas_zero_snr": True}, "rescale_betas_zero_snr"),
    ],
)
def test_a_scheduler_that_we_would_not_follow_is_refused(config, words):
    with pytest.raises(CheckpointError, match=words):
        scheduler_options(config)


@pytest.mark.parametrize("option", [{"beta_range": (0.1, 0.2)}, {"steps_offset": 1}])
def test_an_option_without_effect_is_refused(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        NoiseScheduler("cosine", **option)
