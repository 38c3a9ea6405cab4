"""Building a Decoder, and its loss."""

import copy

import pytest
import torch
from torch.testing import assert_close

from dalle2_unet import Decoder, Unet, VQGanVAE
from dalle2_unet.config import DecoderConfig
from dalle2_unet.images import enlarge, resize
from diffusion_core import ConfigError, InputError

from .tiny import (
    EMBED,
    LEAN,
    SMALL,
    WITH_TEXT,
    FakeClip,
    calls_to,
    decoder,
    differ,
    embeds,
    encodings,
    pictures,
    seed,
    unet,
)

CASCADE = {"sizes": (8, 16)}
BLURRED = CASCADE | {"blur_prob": 1.0}

# Each option, with a value that is not the default and the options under which it matters.
LOSS_EFFECTS = {
    "timesteps": (10, {}),
    "beta_schedule": (("cosine", "sigmoid"), CASCADE),
    "predict_x_start": ((False, True), CASCADE),
    "predict_v": (True, {}),
    "loss_type": ("l1", {}),
    "p2_loss_weight_gamma": ((0.0, 1.0), CASCADE),
    "p2_loss_weight_k": (3.0, {"p2_loss_weight_gamma": 1.0}),
    "min_snr_gamma": (0.01, {}),
    "min_snr_offset": (1, {"min_snr_gamma": 5}),
    "learned_variance": ((True, True), CASCADE),
    "learned_variance_constrain_frac": (True, {"vb_loss_weight": 1.0}),
    "vb_loss_weight": (1.0, {}),
    "auto_normalize_img": (False, {}),
    "standardize_embeds": (True, {}),
    "image_cond_drop_prob": (1.0, {"image_cond_drop_prob": 0.0}),
    "text_cond_drop_prob": (1.0, {"each": WITH_TEXT, "text_cond_drop_prob": 0.0}),
    "random_crop_sizes": (8, CASCADE),
    "use_blur_for_lowres_cond": (False, BLURRED),
    "blur_prob": (0.0, BLURRED),
    "blur_sigma": ((1.0, 2.0), BLURRED),
    "blur_kernel_size": (5, BLURRED | {"blur_sigma": 2.0}),
    "lowres_downsample_first": (False, BLURRED),
    "use_noise_for_lowres_cond": (True, CASCADE),
}


def loss_of(model, images=None, **arguments):
    given = {"image_embed": embeds(), "unet_number": len(model.unets)}
    if model.condition_on_text_encodings:
        given["text_encodings"] = encodings()
    torch.manual_seed(0)
    return model(pictures() if images is None else images, **given | arguments)


def vae(**options):
    small = {
        "dim": 8,
        "image_size": 16,
        "layers": 1,
        "latent_dim": 2,
        "use_attn": False,
        "use_vgg_and_gan": False,
    }
    return VQGanVAE(
        **small | {"vq_codebook_size": 8, "vq_codebook_dim": 4, "vq_kmeans_init": False} | options
    )


@pytest.mark.parametrize("name", LOSS_EFFECTS)
def test_option_changes_the_loss(name):
    value, setting = LOSS_EFFECTS[name]
    assert differ(loss_of(decoder(**setting)), loss_of(decoder(**setting | {name: value})))


def test_per_stage_options_resolve_as_documented():
    def stages(**options):
        return DecoderConfig(unets=[SMALL] * 3, image_sizes=(8, (8, 16), 32), **options).stages

    assert [s.beta_schedule for s in stages()] == ["cosine", "cosine", "linear"]
    assert decoder().stages[0].plan.beta_schedule == "cosine"
    assert [s.learned_variance for s in stages()] == [True, False, False]
    assert [s.lowres_size for s in stages()] == [None, (8, 8), (8, 16)]
    assert [s.blur_lowres for s in stages()] == [False, True, True]
    assert [s.noise_lowres for s in stages(use_noise_for_lowres_cond=(False, True))] == [False, False, True]
    for crops in [(4, 8), (None, 4, 8)]:
        assert [s.crop_size for s in stages(random_crop_sizes=crops)] == [None, 4, 8]


def test_unets_are_completed_in_place_and_keep_their_weights():
    first, second = unet(), unet()
    before = [
        {name: (p, p.detach().clone()) for name, p in net.named_parameters()} for net in (first, second)
    ]
    model = Decoder((first, second), image_sizes=(8, 16), use_noise_for_lowres_cond=True)
    assert model.unets[0] is first and model.unets[1] is second
    assert (first.config.cond_on_image_embeds, first.config.channels_out) == (True, 6)
    assert (
        second.config.lowres_cond
        and second.config.lowres_noise_cond
        and not second.config.cond_on_image_embeds
    )
    for net, parameters in zip(model.unets, before, strict=True):
        for name, (parameter, values) in parameters.items():
            assert net.get_parameter(name) is parameter
            assert torch.equal(parameter[tuple(slice(size) for size in values.shape)], values)


def test_a_refused_cascade_changes_no_unet():
    first = unet()
    with pytest.raises(ConfigError, match="Unet 2 has lowres_cond=False"):
        Decoder((first, unet(lowres_cond=False)), image_sizes=(8, 16))
    assert not first.config.cond_on_image_embeds


def test_a_stage_is_the_loss_of_its_unet_alone():
    model = decoder(**CASCADE, each=WITH_TEXT | {"self_cond": True}, use_noise_for_lowres_cond=True)
    for number, stage in enumerate(model.stages, start=1):
        model.zero_grad()
        torch.manual_seed(0)
        loss = stage(pictures(), image_embed=embeds(), text_encodings=encodings())
        assert_close(loss, loss_of(model, unet_number=number))
        loss.backward()
        assert {id(p) for p in model.parameters() if p.grad is not None} == {
            id(p) for p in stage.parameters()
        }


def test_the_loss_of_a_silent_network_is_that_of_its_target():
    model = Decoder(Unet(**SMALL), image_size=16, learned_variance=False, predict_x_start=True)
    assert_close(loss_of(model), (2 * pictures() - 1).square().mean())


def test_an_upsampler_sees_the_shrunk_image_at_the_place_of_its_crop():
    model = decoder(**CASCADE, use_blur_for_lowres_cond=False, random_crop_sizes=8, timesteps=1000)
    images, calls = enlarge(pictures(8, (2, 2)), (16, 16)), calls_to(model.unets[1])
    model(images, unet_number=2, times=torch.zeros(8, dtype=torch.long), noise=torch.zeros(8, 3, 8, 8))
    noisy, _, keywords = calls[0]
    assert noisy.shape == (8, 3, 8, 8)
    assert 0 < (keywords["condition"].lowres - noisy).abs().mean() < 0.05

    model = decoder(**CASCADE, use_blur_for_lowres_cond=False)
    calls = calls_to(model.unets[1])
    loss_of(model)
    assert_close(calls[0][2]["condition"].lowres, enlarge(resize(pictures(), (8, 8)), (16, 16)) * 2 - 1)


def test_embedding_statistics_are_applied_and_saved(tmp_path):
    data = embeds(100) * 0.1 + 0.5
    model = decoder(standardize_embeds=True)
    model.fit_embed_statistics(data)
    model.save_pretrained(tmp_path)
    standard = (data - data.mean(0)) / data.std(0, correction=0)
    loaded = Decoder.from_pretrained(tmp_path)
    assert_close(loss_of(loaded, image_embed=data[:2]), loss_of(decoder(), image_embed=standard[:2]))
    with pytest.raises(InputError, match="standardize_embeds=True"):
        decoder().fit_embed_statistics(data)


def test_a_clip_gives_sizes_and_embeddings_and_stays_outside(tmp_path):
    clip = FakeClip()
    model = Decoder(unet(**WITH_TEXT, image_embed_dim=None), clip=clip, condition_on_text_encodings=True)
    assert model.stages[0].plan.size == (8, 8) and model.unets[0].config.image_embed_dim == EMBED
    embedded = {
        "image_embed": clip.embed_image(pictures())[0],
        "text_encodings": clip.embed_text(["a", "b"])[1],
    }
    assert_close(
        loss_of(model, image_embed=None, text_encodings=None, text=["a", "b"]), loss_of(model, **embedded)
    )
    assert not {id(p) for p in clip.parameters()} & {id(p) for p in model.parameters()}
    model.save_pretrained(tmp_path)
    assert Decoder.from_pretrained(tmp_path).config == model.config
    with pytest.raises(InputError, match="different CLIPs"):
        Decoder.from_pretrained(tmp_path, clip=FakeClip("other"))
    assert Decoder(unet(), clip=clip, clip_adapter_overrides={"image_size": 4}).stages[0].plan.size == (4, 4)


@pytest.mark.parametrize("latent", [1, 2])
def test_any_stage_may_work_in_frozen_latents(latent, tmp_path):
    vaes = [vae() if number == latent else None for number in (1, 2)]
    model = decoder(
        **CASCADE, each=LEAN | {"channels": 3}, vae=vaes, predict_x_start_for_latent_diffusion=True
    )
    stage, calls = model.stages[latent - 1], calls_to(model.unets[latent - 1])
    assert [s.plan.objective == "x0" for s in model.stages] == [latent == 1, latent == 2]
    loss_of(model.train(), unet_number=latent).backward()
    assert calls[0][0].shape == (2, 2, 4 * latent, 4 * latent)
    assert not stage.vae.training and not any(p.requires_grad for p in stage.vae.parameters())
    model.save_pretrained(tmp_path)
    keep = (torch.arange(16) < 8).expand(2, 16, 16)
    drawn, again = (
        m.sample(
            embeds(), generator=seed(0), inpaint_image=pictures(), inpaint_mask=keep, inpaint_resample_times=1
        )
        for m in (model, Decoder.from_pretrained(tmp_path))
    )
    assert_close(drawn, again)
    assert torch.equal(drawn[..., :8], pictures()[..., :8])


def test_no_tensor_strays_from_the_device():
    options = WITH_TEXT | {"dim_mults": (1,), "layout": "lean", "self_cond": True, "sparse_attn": True}
    model = decoder(
        **CASCADE,
        each=options | {"combine_upsample_fmaps": True, "dim_mults": (1, 1)},
        first=options,
        use_noise_for_lowres_cond=True,
        random_crop_sizes=8,
        standardize_embeds=True,
        sample_timesteps=1,
    ).to("meta")
    images, prompt = (
        pictures().to("meta"),
        {"image_embed": embeds().to("meta"), "text_encodings": encodings().to("meta")},
    )
    for number in (1, 2):
        model(images, **prompt, unet_number=number).backward()
    assert model.sample(**prompt, cond_scale=2, inpaint_image=images, inpaint_mask=images[:, 0] > 0).is_meta


def test_autocast_keeps_the_loss_in_fp32():
    model = decoder(**CASCADE, each=WITH_TEXT | {"sparse_attn": True, "combine_upsample_fmaps": True})
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
        assert model.sample(embeds(), text_encodings=encodings()).dtype == torch.float32
    loss.backward()
    assert_close(loss, loss_of(model), rtol=0.03, atol=0)


def test_a_copy_shares_nothing_but_the_clip():
    model = decoder(clip=FakeClip())
    model.sample(embeds())
    twin = copy.deepcopy(model)
    assert twin.clip is model.clip and twin.unets[0] is twin.stages[0].unet is not model.unets[0]


def test_pixels_out_of_range_warn_once_and_unused_arguments_warn():
    model = decoder()
    with pytest.warns(UserWarning, match=r"images has values outside \[0, 1\]") as said:
        for _ in range(2):
            loss_of(model, 3 * pictures())
    assert len(said) == 1
    with pytest.warns(UserWarning, match="text has no effect"):
        loss_of(model, text_encodings=encodings())
    with pytest.warns(UserWarning, match="clip_x_start has no effect"):
        decoder(clip_x_start=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_sizs": (8,)}, "Did you mean 'image_sizes'"),
        ({"image_sizes": None}, "image_sizes is None"),
        ({"image_sizes": (8, 16)}, "one size for each of the 1 Unets"),
        ({"sizes": (16, 8)}, "from small to large"),
        ({"sizes": (10,)}, "image_sizes has 10 for Unet 1.*multiple of 4"),
        ({"image_size": 4}, "image_size is 4"),
        ({"predict_v": (True, True)}, "predict_v has 2 values"),
        ({"sample_timesteps": 21}, "sample_timesteps is 21.*at most 20"),
        ({"random_crop_sizes": 4}, "is for upsamplers"),
        (CASCADE | {"random_crop_sizes": (4, 8)}, "is for upsamplers"),
        (CASCADE | {"random_crop_sizes": 32}, "at most 16"),
        ({"condition_on_text_encodings": True}, "no Unet has cond_on_text_encodings"),
        ({"each": WITH_TEXT, "unconditional": True}, "cond_on_text_encodings=True.*unconditional"),
        ({"each": {"channels": 3}, "channels": 1}, "Unet 1 has channels=3, but should have 1"),
        ({"each": {"channels_out": 3}}, "channels_out=3, but should have 6"),
        ({"each": {"image_embed_dim": 7}, "clip": FakeClip()}, "image_embed_dim=7, but should have 6"),
        ({"each": {"image_embed_dim": None}}, "no image_embed_dim.*no clip.*unconditional=True"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        decoder(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unet_number": None}, "unet_number is None.*1 to 2"),
        ({"unet_number": 0}, "unet_number is 0.*1 to 2"),
        ({"images": pictures(size=(8, 8))}, r"images has shape \(2, 3, 8, 8\).*16 by 16"),
        ({"images": pictures(channels=1)}, r"images is .*\(batch, 3,"),
        ({"images": pictures().byte()}, "images is uint8.*float"),
        ({"image_embed": None, "unet_number": 1}, "image_embed is missing"),
        ({"image_embed": embeds(3), "unet_number": 1}, r"image_embed is .*\(3, 6\).*\(2, 6\)"),
        ({"text_encodings": None}, "text_encodings is missing"),
        ({"text_encodings": None, "text": "a"}, "has no clip"),
        ({"unet_numbr": 1}, "Did you mean 'unet_number'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        loss_of(decoder(**CASCADE, each=WITH_TEXT), **arguments)


def test_another_autoencoder_is_refused_by_name():
    with pytest.raises(ValueError, match=r"vae is a Identity, to which you need to add: .*method encode"):
        decoder(vae=torch.nn.Identity())
