import pytest
import torch
from torch.testing import assert_close

from dalle2_unet.config import DecoderConfig
from dalle2_unet.stage import DecoderStage
from diffusion_core import InputError

from .test_decoder import CASCADE, LOSS_EFFECTS
from .tiny import LEAN, WITH_TEXT, FakeClip, calls_to, decoder, differ, embeds, encodings, pictures, seed

KEEP_LEFT = (torch.arange(16) < 8).expand(2, 16, 16)
INPAINT = {"inpaint_image": pictures(), "inpaint_mask": KEEP_LEFT}
GUIDED = {"cond_scale": 3.0}

# Each option, with a value that is not the default and the options under which it matters.
OPTION_EFFECTS = {
    "sampler": ("ddpm", {}),
    "sample_timesteps": ((2, 3), CASCADE),
    "ddim_sampling_eta": (1.0, {}),
    "clip_denoised": (False, {}),
    "use_dynamic_thres": ((False, True), CASCADE),
    "dynamic_thres_percentile": (0.5, {"use_dynamic_thres": True}),
    "lowres_noise_sample_level": (1.0, CASCADE | {"use_noise_for_lowres_cond": True}),
    "use_bicubic_for_lowres_cond": (True, CASCADE),
    "scheduler": ({"timestep_spacing": "leading"}, {}),
}
ARGUMENT_EFFECTS = {
    "image_embed": (embeds(number=9), {}),
    "text_encodings": (encodings(number=9), {}),
    "cond_scale": (2.0, {}),
    "negative_image_embed": (embeds(1, number=9), GUIDED),
    "negative_text": ("no", GUIDED),
    "negative_text_encodings": (encodings(number=9), GUIDED),
    "guidance_rescale": (1.0, GUIDED),
    "inpaint_resample_times": (2, INPAINT | {"inpaint_resample_times": 1}),
    "noise": (torch.zeros(2, 3, 8, 8), {}),
    "generator": (seed(9), {}),
    "sampler": ("dpmpp_2m_sde", {}),
    "timesteps": (3, {}),
    "eta": (0.5, {}),
}


def generate(model, **arguments):
    given = {"image_embed": embeds(), "generator": seed(0)}
    if model.condition_on_text_encodings:
        given["text_encodings"] = encodings()
    return model.sample(**given | arguments)


def test_no_option_lacks_a_test():
    with_own_tests = {
        *("unets", "image_size", "image_sizes", "channels", "vae", "unconditional", "clip_x_start"),
        *("clip_identity", "clip_adapter_overrides", "condition_on_text_encodings"),
        *("predict_x_start_for_latent_diffusion", "distilled", "deblock"),
    }
    assert {*LOSS_EFFECTS, *OPTION_EFFECTS, *with_own_tests} == set(DecoderConfig.model_fields)


@pytest.mark.parametrize("name", OPTION_EFFECTS)
def test_option_changes_the_image(name):
    value, setting = OPTION_EFFECTS[name]
    assert differ(generate(decoder(**setting)), generate(decoder(**setting | {name: value})))


@pytest.mark.parametrize("name", ARGUMENT_EFFECTS)
def test_argument_changes_the_image(name):
    value, setting = ARGUMENT_EFFECTS[name]
    model = decoder(each=WITH_TEXT, clip=FakeClip(), predict_v=True)
    assert differ(generate(model, **setting), generate(model, **setting | {name: value}))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_unconditional_and_not_square(channels):
    model = decoder(((4, 8), (8, 16)), channels=channels, unconditional=True)
    assert model(pictures(channels=channels), unet_number=2).isfinite()
    drawn = model.sample(batch_size=3)
    assert drawn.shape == (3, channels, 8, 16) and 0 <= drawn.min() < drawn.max() <= 1
    assert len(model.sample()) == 1


def test_without_normalisation_images_are_in_minus_one_to_one():
    assert_close(
        generate(decoder(**CASCADE, auto_normalize_img=False)),
        2 * generate(decoder(**CASCADE)) - 1,
        atol=1e-3,
        rtol=0,
    )


def test_each_unet_takes_its_own_steps_and_guidance_in_one_batch():
    model = decoder((4, 8, 16), each=LEAN | {"cond_on_image_embeds": True})
    calls = [calls_to(net) for net in model.unets]
    generate(model, timesteps=(3, None, 1), cond_scale=(2, 1, 2))
    assert [[len(x) for x, _, _ in seen] for seen in calls] == [[4, 4, 4], [2, 2], [4]]
    assert all(keywords["condition"] is calls[0][0][2]["condition"] for _, _, keywords in calls[0])


def test_guidance_leaves_alone_what_has_no_condition_or_was_never_dropped():
    model = decoder(**CASCADE)
    calls = calls_to(model.unets[1])
    generate(model, **GUIDED)
    assert len(calls[0][0]) == 2
    model = decoder(each=WITH_TEXT, image_cond_drop_prob=0, predict_v=True)
    assert_close(generate(model, **GUIDED), generate(model, **GUIDED, negative_image_embed=embeds()))
    with pytest.raises(InputError, match=r"cond_scale is 3\.0.*image_cond_drop_prob"):
        generate(decoder(image_cond_drop_prob=0), **GUIDED)


def test_a_negative_equal_to_the_prompt_cancels_guidance():
    model = decoder(predict_v=True, standardize_embeds=True)
    assert_close(generate(model, **GUIDED, negative_image_embed=embeds()), generate(model))


def test_self_conditioning_gets_the_previous_estimate():
    model = decoder(each=LEAN | {"self_cond": True})
    calls = calls_to(model.unets[0])
    first_estimate = generate(model, timesteps=1)
    generate(model)
    assert not calls[1][2]["self_cond"].any()
    assert_close(calls[2][2]["self_cond"], 2 * first_estimate - 1)


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde"])
def test_an_item_depends_on_its_seed_alone(sampler):
    model = decoder(**CASCADE, use_noise_for_lowres_cond=True, predict_v=True)

    def items(rows, **arguments):
        mask = KEEP_LEFT[:1].expand(len(rows), -1, -1)
        arguments |= {"inpaint_image": pictures(3)[rows], "inpaint_mask": mask, "inpaint_resample_times": 2}
        return model.sample(
            embeds(3)[rows], generator=[seed(row) for row in rows], sampler=sampler, **GUIDED, **arguments
        )

    together = items([0, 1, 2])
    assert_close(items([0, 1, 2], max_batch_size=2), together, atol=1e-4, rtol=0)
    assert_close(items([2]), together[2:], atol=1e-4, rtol=0)


def test_one_generator_gives_the_same_in_chunks():
    model = decoder(**CASCADE, predict_v=True, sampler="ddpm")
    calls = calls_to(model.unets[1])
    assert_close(generate(model, max_batch_size=1), generate(model), atol=1e-4, rtol=0)
    assert len(calls[0][0]) == 1


def test_a_cascade_stops_and_starts_anywhere():
    model = decoder(**CASCADE)
    calls = calls_to(model.unets[1])
    small, large = generate(model, stop_at_unet_number=1), generate(model)
    assert small.shape == (2, 3, 8, 8)
    assert_close(model.sample(image=small, start_at_unet_number=2, noise=calls[0][0]), large)


def test_inpainting_keeps_pixels_exactly_and_changes_no_argument():
    model, image = decoder(**CASCADE).train(), pictures()
    drawn = generate(model, inpaint_image=image, inpaint_mask=KEEP_LEFT)
    assert torch.equal(image, pictures()) and torch.equal(drawn[..., :8], image[..., :8])
    assert differ(drawn[..., 8:], generate(model, inpaint_image=1 - image, inpaint_mask=KEEP_LEFT)[..., 8:])
    assert model.training and not drawn.requires_grad


def test_inversion_then_sampling_returns_the_image():
    model = decoder(predict_v=True, clip=FakeClip(), sample_timesteps=10, clip_denoised=False)
    images = pictures(size=(8, 8))
    noise = model.invert(images, cond_scale=1.5, max_batch_size=1)
    again = model.sample(model.clip.embed_image(images)[0], noise=noise, eta=0, cond_scale=1.5)
    assert (again - images).abs().mean() < 0.01


def test_idle_stages_are_parked_and_come_back_after_an_error(monkeypatch):
    model, moves = decoder(**CASCADE), []
    monkeypatch.setattr(DecoderStage, "to", lambda stage, device: moves.append((stage.plan.number, device)))
    generate(model)
    assert moves == []
    generate(model, one_unet_in_gpu_at_time=True)
    assert moves == [(2, "cpu"), (2, model.device), (1, "cpu"), (1, model.device)]
    with pytest.raises(InputError, match="sampler"):
        generate(model, one_unet_in_gpu_at_time=True, sampler="euler")
    assert moves[4:] == moves[:2]


def test_progress_shows_only_when_asked(capsys):
    generate(decoder())
    assert capsys.readouterr().err == ""
    generate(decoder(), progress=True)
    assert "sampling" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"distributed": True}, "distributed has no effect"),
        ({}, {"negative_image_embed": embeds()}, "while cond_scale is 1"),
        ({"unconditional": True}, {}, "image_embed has no effect"),
        ({"unconditional": True}, GUIDED | {"image_embed": None}, "cond_scale has no effect"),
    ],
)
def test_arguments_without_effect_warn(options, arguments, message):
    with pytest.warns(UserWarning, match=message):
        generate(decoder(**options), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image_embed": None}, "image_embed is missing"),
        ({"image_embed": torch.zeros(2, 7)}, r"image_embed is float32 of shape \(2, 7\).*\(2, 6\)"),
        ({"image_embed": embeds(0)}, "batch is empty"),
        ({"batch_size": 3}, "batch_size is 3, but should be 2"),
        ({"cond_scale": (1, 2, 3)}, "cond_scale has 3 values"),
        ({"start_at_unet_number": 2}, "image is missing"),
        ({"image": pictures()}, "start_at_unet_number should be 2"),
        ({"stop_at_unet_number": 3}, "stop_at_unet_number is 3"),
        ({"inpaint_image": pictures()}, "inpaint_mask is missing"),
        ({"inpaint_mask": KEEP_LEFT}, "inpaint_image is missing"),
        (INPAINT | {"inpaint_mask": KEEP_LEFT.float()}, "inpaint_mask is float32.*bool"),
        (INPAINT | {"inpaint_mask": KEEP_LEFT[:, :8]}, r"inpaint_mask is .*\(2, 16, 16\)"),
        ({"noise": pictures()}, r"noise is .*\(2, 3, 8, 8\)"),
        ({"negative_image_embed": embeds(3)}, r"negative_image_embed is .*\(2, 6\)"),
        ({"negative_text": "a"}, "negative_image_embed"),
        ({"negative_text_encodings": encodings()}, "no Unet here takes text_encodings"),
        ({"timesteps": 21}, "timesteps is 21"),
        ({"cond_scal": 2}, "Did you mean 'cond_scale'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        generate(decoder(**CASCADE), **arguments)


def test_few_steps_of_unclamped_noise_prediction_warn(recwarn):
    options = {"timesteps": 1000, "sample_timesteps": 2, "predict_x_start": False, "predict_v": False}
    generate(decoder(**options))
    assert not recwarn
    with pytest.warns(UserWarning, match="predict_v=True"):
        generate(decoder(**options, clip_denoised=False))
