import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dalle2_prior import DiffusionPrior
from diffusion_core import ConfigError, InputError

from .fakes import WIDTH, FakeClip, make_prior, record_passes, seed, texts, unit_vectors
from .test_network import network_options

IMAGE_EMBED = unit_vectors(3, 7)
FIXED = {"times": torch.tensor([0, 3, 6]), "noise": torch.randn(3, WIDTH, generator=seed(8))}
OBJECTIVES = [{}, {"predict_x_start": False}, {"predict_v": True}]


def loss(prior, **inputs):
    torch.manual_seed(1)
    return prior(**texts() | {"image_embed": IMAGE_EMBED} | FIXED | inputs)


@pytest.mark.parametrize(
    "option",
    [
        {"timesteps": 20},
        {"cond_drop_prob": 1},
        {"text_cond_drop_prob": 1},
        {"loss_type": "l1"},
        {"loss_type": "huber"},
        {"min_snr_gamma": 5},
        {"predict_x_start": False},
        {"predict_v": True},
        {"beta_schedule": "linear"},
        {"image_embed_scale": 2},
        {"standardize_embeds": True},
        {"training_clamp_l2norm": True},
    ],
    ids=str,
)
def test_each_option_changes_the_loss(option):
    assert abs(loss(make_prior(**option)) - loss(make_prior())) > 1e-4


def test_text_cond_drop_prob_overrides_cond_drop_prob():
    assert loss(make_prior(cond_drop_prob=1, text_cond_drop_prob=0)) == loss(make_prior())


def test_targets_are_scaled_by_the_root_of_the_width():
    prior = make_prior()
    record_passes(prior, lambda noisy, *_: torch.zeros_like(noisy))
    assert loss(prior).item() == pytest.approx(1)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_the_training_clamp_forgives_the_length_of_the_estimate(objective):
    prior = make_prior(training_clamp_l2norm=True, **objective)
    scheduler, too_long = prior.noise_scheduler, 3 * 4 * IMAGE_EMBED

    def predict(noisy, t, _):
        noise = scheduler.predict_noise_from_start(noisy, t, too_long)
        outputs = {"x0": too_long, "noise": noise, "v": scheduler.calculate_v(too_long, t, noise)}
        return outputs[prior.config.objective]

    record_passes(prior, predict)
    assert loss(prior) < 1e-8


def test_self_conditioning_gets_the_clean_estimate_under_the_same_dropout():
    prior = make_prior({"self_cond": True}, predict_v=True, cond_drop_prob=0.5)
    passes = []
    prior.net.register_forward_hook(lambda _, *call: passes.append(call), with_kwargs=True)
    while len(passes) != 2:
        passes.clear()
        prior(**texts(), image_embed=IMAGE_EMBED)
    ((noisy, t), first, output), (_, second, _) = passes
    assert second["condition"] is first["condition"]
    assert_close(second["self_cond"], prior.noise_scheduler.predict_start_from_v(noisy, t, output))


def test_no_argument_is_changed():
    inputs = texts() | {"image_embed": IMAGE_EMBED} | FIXED
    before = copy.deepcopy(inputs)
    make_prior(cond_drop_prob=0.5)(**inputs)
    assert_close(inputs, before, atol=0, rtol=0)


@given(network_options, st.booleans(), st.booleans())
def test_every_parameter_gets_a_gradient(options, positions, encodings):
    prior = make_prior(
        options | ({} if positions else {"max_text_len": 0}), condition_on_text_encodings=encodings
    )
    loss(prior, **{} if positions and encodings else {"text_encodings": None}).backward()
    assert [
        name for name, p in prior.named_parameters() if p.grad is None or not p.grad.isfinite().all()
    ] == []


def test_a_clip_embeds_texts_and_images_and_stays_frozen():
    clip, images = FakeClip(), torch.rand(3, 3, 4, 4)
    prior = make_prior(clip=clip).train()
    embed, encodings = clip.embed_text(["a", "bc", "def"])
    expected = loss(
        prior, text_embed=embed, text_encodings=encodings, image_embed=clip.embed_image(images)[0]
    )
    assert prior(["a", "bc", "def"], images, **FIXED) == expected
    assert prior.clip is clip
    assert not clip.training
    assert prior.state_dict().keys() == make_prior().state_dict().keys()


def test_pixels_out_of_range_warn_once():
    prior = make_prior(clip=FakeClip())
    with pytest.warns(UserWarning, match=r"\[0, 1\]") as caught:
        for _ in range(2):
            prior(["a"], torch.randn(1, 3, 4, 4))
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{"condition_on_text_encodings": False}, {"net": {"max_text_len": 0}}])
def test_a_prior_without_encodings_says_that_it_does_not_read_them(options):
    prior = make_prior(**options)
    with pytest.warns(UserWarning, match="text_encodings is not read"):
        assert loss(prior) == loss(prior, text_encodings=None)


@pytest.mark.parametrize(
    "option", [{"image_size": 224}, {"image_channels": 1}, {"image_cond_drop_prob": 0.1}]
)
def test_options_that_cannot_hold_warn(option):
    with pytest.warns(UserWarning, match=next(iter(option))):
        make_prior(clip=FakeClip(), **option)


def test_overrides_correct_an_outside_clip():
    clip = FakeClip()
    clip.dim_latent = 99
    with pytest.raises(ConfigError, match=r"width is 99.*16"):
        make_prior(clip=clip)
    assert make_prior(clip=clip, clip_adapter_overrides={"dim_latent": WIDTH}).clip is clip


def test_saves_its_statistics_and_the_identity_of_its_clip(tmp_path):
    prior = make_prior(clip=FakeClip(), standardize_embeds=True, predict_v=True)
    prior.fit_embed_statistics(unit_vectors(20) + 1, unit_vectors(20, 1) - 1)
    prior.save_pretrained(tmp_path)
    assert loss(DiffusionPrior.from_pretrained(tmp_path)) == loss(prior)
    with pytest.raises(InputError, match="different CLIPs"):
        DiffusionPrior.from_pretrained(tmp_path, clip=FakeClip("another"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_runs_in_other_dtypes(dtype):
    prior = make_prior(standardize_embeds=True, cond_drop_prob=0.1)
    expected = loss(prior).item()
    assert loss(prior.to(dtype)).item() == pytest.approx(expected, rel=0.05)
    assert prior.sample(**texts(), cond_scale=2).dtype == dtype


def test_trains_under_autocast():
    prior = make_prior({"self_cond": True})
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(prior)
    value.backward()
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(loss(prior).item(), rel=0.05)


def test_makes_no_tensor_on_another_device():
    prior = make_prior({"self_cond": True}, standardize_embeds=True, cond_drop_prob=0.1, timesteps=2).to(
        "meta"
    )
    inputs = {name: x.to("meta") for name, x in texts().items()}
    prior(**inputs, image_embed=IMAGE_EMBED.to("meta")).backward()
    assert prior.sample(**inputs, cond_scale=2).is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timestep": 5}, "Did you mean 'timesteps'"),
        ({"image_embed_dim": 8}, "image_embed_dim is 8, but the network's is 16"),
        ({"sample_timesteps": 9}, "sample_timesteps is 9.*at most 8"),
        ({"net": {"num_timesteps": 4}}, "num_timesteps is only 4"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        make_prior(**options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image_embed": None}, "image or image_embed: neither"),
        ({"text": "a"}, "text or text_embed: both"),
        ({"text": "a", "text_embed": None}, "has no CLIP"),
        ({"text_encodings": None}, "text_encodings is missing"),
        ({"image_embed": IMAGE_EMBED[:2]}, r"image_embed .*\(2, 16\).*\(3, 16\)"),
        ({"image_embed": IMAGE_EMBED.long()}, "image_embed is int64"),
        ({"times": torch.zeros(3)}, "times is float32"),
        ({"noise": torch.zeros(3)}, r"noise .*\(3, 16\)"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(InputError, match=message):
        loss(make_prior(), **inputs)


def test_statistics_need_the_option_and_finite_embeddings():
    with pytest.raises(InputError, match="standardize_embeds=True"):
        make_prior().fit_embed_statistics(IMAGE_EMBED, IMAGE_EMBED)
    with pytest.raises(InputError, match="text_embed is empty or not finite"):
        make_prior(standardize_embeds=True).fit_embed_statistics(IMAGE_EMBED, IMAGE_EMBED / 0)


def test_learns_clusters_in_a_narrow_cone_with_their_spread():
    prompts, centres, spread = unit_vectors(4, 1, 4), 1 + 0.1 * unit_vectors(4, 2, 4), 0.01

    def generate(count):
        labels = torch.arange(count) % 4
        return centres[labels] + spread * torch.randn(count, 4), prompts[labels]

    net = {"dim": 32, "image_embed_dim": 4, "depth": 1, "max_text_len": 0}
    prior = make_prior(net, timesteps=50, predict_v=True, standardize_embeds=True)
    prior.fit_embed_statistics(*generate(400))
    optimizer = torch.optim.Adam(prior.parameters(), 5e-3)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    for _ in range(400):
        image_embed, text_embed = generate(128)
        optimizer.zero_grad()
        prior(text_embed=text_embed, image_embed=image_embed).backward()
        optimizer.step()
        decay.step()

    samples = prior.sample(text_embed=generate(200)[1], num_samples_per_batch=1)
    assert F.mse_loss(samples, centres.repeat(50, 1)).sqrt().item() == pytest.approx(spread, rel=0.4)
