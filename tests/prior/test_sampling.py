import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from diffusion_core import InputError

from .fakes import WIDTH, FakeClip, make_prior, record_passes, seed, texts, unit_vectors

SAMPLERS = ["ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def sample(prior, **options):
    return prior.sample(**texts() | {"generator": seed(0)} | options)


def negative(count):
    return {f"negative_{name}": x for name, x in texts(count, number=4).items()}


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_n_steps_are_n_passes_from_the_last_timestep(steps):
    prior = make_prior(sample_timesteps=steps, cond_drop_prob=0.1)
    passes = record_passes(prior)
    sample(prior, cond_scale=2)
    assert len(passes) == steps
    assert passes[0][1].tolist() == [7] * 12


def test_the_text_runs_once_per_prompt_and_the_null_text_once():
    prior, shapes = make_prior(cond_drop_prob=0.1), []
    first, last = (layer.feed_forward for layer in prior.net.transformer.layers)
    first.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    last.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    sample(prior, num_samples_per_batch=4, cond_scale=2, timesteps=2)
    assert sorted(shapes) == sorted([(3, 6), (1, 6), *[(24, 3), (24, 1)] * 2])


@pytest.mark.parametrize("objective", [{}, {"predict_x_start": False}, {"predict_v": True}], ids=str)
def test_the_exact_denoiser_gives_back_the_data_unclamped_in_its_own_scale(objective):
    prior = make_prior(timesteps=200, image_embed_scale=2, **objective)
    mean, deviation, scheduler = 3.0, 0.5, prior.noise_scheduler

    def exact(noisy, t, _):
        alpha, sigma = scheduler.alpha[t, None], scheduler.sigma[t, None]
        noise = sigma * (noisy - alpha * 2 * mean) / ((alpha * 2 * deviation) ** 2 + sigma**2)
        clean = scheduler.predict_start_from_noise(noisy, t, noise)
        return {"x0": clean, "noise": noise, "v": alpha * noise - sigma * clean}[prior.config.objective]

    record_passes(prior, exact)
    samples = sample(prior, **texts(100), num_samples_per_batch=1)
    assert samples.mean().item() == pytest.approx(mean, abs=0.05)
    assert samples.std().item() == pytest.approx(deviation, rel=0.07)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("negatives", [0, 3])
def test_an_item_depends_on_its_seed_alone(sampler, negatives):
    prior = make_prior({"self_cond": True}, cond_drop_prob=0.1)
    inputs = texts() | (negative(3) if negatives else {})
    options = {"sampler": sampler, "timesteps": 4, "cond_scale": 2, "guidance_rescale": 0.5}
    whole = prior.sample(**inputs, **options, generator=[seed(n) for n in range(3)])
    parts = prior.sample(**inputs, **options, generator=[seed(n) for n in range(3)], max_batch_size=2)
    alone = prior.sample(**{name: x[2:] for name, x in inputs.items()}, **options, generator=seed(2))
    assert_close(parts, whole, **CLOSE)
    assert_close(alone, whole[2:], **CLOSE)


@pytest.mark.parametrize(
    "option",
    [
        {"generator": seed(1)},
        {"timesteps": 3},
        {"sampler": "dpmpp_2m"},
        {"cond_scale": 3},
        {"guidance_rescale": 0.7},
        {"num_samples_per_batch": 5},
        negative(1),
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_argument_changes_the_samples(option):
    prior = make_prior(cond_drop_prob=0.1)
    assert not torch.allclose(
        sample(prior, **{"cond_scale": 2} | option), sample(prior, cond_scale=2), atol=1e-3
    )


def test_the_config_sets_the_default_sampler():
    expected = sample(make_prior(), sampler="dpmpp_2m", timesteps=4)
    assert_close(sample(make_prior(sampler="dpmpp_2m", sample_timesteps=4)), expected)


def test_keeps_the_candidate_nearest_to_the_text_after_undoing_the_standardisation():
    prior = make_prior(standardize_embeds=True)
    prior.fit_embed_statistics(unit_vectors(50, 2) * torch.logspace(-1, 1, WIDTH) + 1, unit_vectors(50) + 1)
    candidates = unit_vectors(3 * 9, 3)
    record_passes(prior, lambda *_: prior.scaling(candidates))
    candidates_by_text = candidates.view(3, 9, WIDTH)
    nearest = (candidates_by_text * texts()["text_embed"][:, None]).sum(-1).argmax(1)
    assert_close(sample(prior, num_samples_per_batch=9), candidates_by_text[range(3), nearest], **CLOSE)


def test_guiding_away_from_the_text_itself_changes_nothing():
    prior, same = make_prior(), {f"negative_{name}": x for name, x in texts().items()}
    assert_close(sample(prior, **same, cond_scale=3), sample(prior), **CLOSE)


def test_one_negative_text_serves_the_batch():
    prior = make_prior(clip=FakeClip())
    one, each = (
        prior.sample(["a", "b"], cond_scale=2, negative_text=text, generator=seed(0), max_batch_size=size)
        for text, size in (("no", 1), (["no", "no"], None))
    )
    assert_close(one, each, **CLOSE)
    with pytest.warns(UserWarning, match="no effect"):
        prior.sample("a", negative_text="no")


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("clamp", ["sampling_clamp_l2norm", "sampling_final_clamp_l2norm"])
def test_clamps_give_unit_length(clamp, standardize):
    prior = make_prior({"self_cond": True}, standardize_embeds=standardize, **{clamp: True})
    if standardize:
        prior.fit_embed_statistics(unit_vectors(9) + 1, unit_vectors(9))
    passes = record_passes(prior)
    assert_close(sample(prior).norm(dim=-1), torch.ones(3))
    on_the_way = prior.scaling.undo(passes[3][2]).norm(dim=-1)
    assert torch.allclose(on_the_way, torch.ones(6), atol=1e-4) == (clamp == "sampling_clamp_l2norm")


def test_the_start_can_have_the_length_of_an_embedding():
    prior = make_prior(init_image_embed_l2norm=True, image_embed_scale=3)
    passes = record_passes(prior)
    sample(prior)
    assert_close(passes[0][0].norm(dim=-1), torch.full((6,), 3.0))


def test_p_sample_loop_gives_one_sample_per_item():
    prior = make_prior(cond_drop_prob=0.1)
    looped = prior.p_sample_loop((3, WIDTH), texts(), cond_scale=2, timesteps=4, generator=seed(0))
    assert_close(looped, sample(prior, num_samples_per_batch=1, cond_scale=2, timesteps=4))
    with pytest.raises(InputError, match=r"shape is \(2, 16\).*\(3, 16\)"):
        prior.p_sample_loop((2, WIDTH), texts())
    with pytest.raises(InputError, match="Did you mean 'text_embed'"):
        prior.p_sample_loop((3, WIDTH), {"text_embeds": None})


def test_sampling_has_no_dropout_and_restores_the_mode():
    prior = make_prior({"ff_dropout": 0.5}, clip=FakeClip(), cond_drop_prob=0.5).train()
    assert_close(sample(prior), sample(make_prior()))
    assert prior.net.training
    assert not prior.clip.training


def test_shows_progress_only_when_asked(capsys):
    sample(make_prior())
    assert not capsys.readouterr().err
    sample(make_prior(), progress=True)
    assert "sampling" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cond_scale": 2}, "cond_scale is 2.*cond_drop_prob"),
        ({"num_samples_per_batch": 0}, "num_samples_per_batch is 0"),
        ({"timesteps": 9}, "timesteps is 9"),
        ({"sampler": "dim"}, "Did you mean 'ddim'"),
        ({"generator": [seed(0)]}, "1 generators"),
        ({"text_embed": F.pad(unit_vectors(3), (0, 1))}, r"text_embed .*\(3, 17\).*\(batch, 16\)"),
        ({"cond_scale": 2, **negative(2)}, "negative_text has 2 items"),
        ({"cond_scale": 2, "negative_text_embed": unit_vectors(1)}, "negative_text_encodings is missing"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sample(make_prior(), **options)


def test_few_steps_of_unclamped_noise_prediction_warn(recwarn):
    options = {"timesteps": 1000, "sample_timesteps": 2, "predict_x_start": False}
    sample(make_prior(**options, predict_v=True))
    sample(make_prior(**options, sampling_clamp_l2norm=True))
    assert not recwarn
    with pytest.warns(UserWarning, match="predict_v=True"):
        sample(make_prior(**options))
