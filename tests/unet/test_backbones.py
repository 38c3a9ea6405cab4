"""A user's backbone and autoencoder in the Decoder."""

import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dalle2_unet import AutoencoderConfig, Decoder, Unet
from dalle2_unet.config import DecoderConfig
from diffusion_core import Cancelled, ConfigError, InputError

from .dit import DiT, DiTConfig
from .tiny import EMBED, TEXT, FakeClip, calls_to, decoder, differ, embeds, encodings, pictures, seed, unet

FAST = {"timesteps": 20, "sample_timesteps": 2}


def dit(cls=DiT, **options):
    torch.manual_seed(0)
    return cls(**{"dim": 16, "depth": 1, "size_multiple": 2, "image_embed_dim": EMBED} | options)


def sample(model, **options):
    return model.sample(embeds(), generator=seed(0), **options)


class FoldingConfig(AutoencoderConfig):
    kind: str = "folding"
    latent_dim: int = 12
    downscale: int = 2


class Folding(nn.Module):
    """An exact autoencoder without weights."""

    config_class = FoldingConfig

    def __init__(self, **options):
        super().__init__()
        self.config = FoldingConfig(**options)

    def encode(self, images):
        return F.pixel_unshuffle(images * 2 - 1, 2)

    def decode(self, latents):
        return (F.pixel_shuffle(latents, 2) + 1) / 2


def test_it_works_with_no_options_at_all():
    model = Decoder(DiT(), image_size=32)
    model(pictures(size=(32, 32)), image_embed=torch.randn(2, 512)).backward()
    assert all(weight.grad.any() for weight in model.parameters())
    assert model.sample(torch.randn(1, 512), cond_scale=2, timesteps=2).shape == (1, 3, 32, 32)


def test_it_learns_to_follow_the_embedding():
    images = torch.full((2, 3, 4, 4), 0.1)
    images[0, 0, :2], images[1, 2, :, :2] = 0.9, 0.9
    model = Decoder(dit(dim=32), image_size=4, timesteps=50, predict_x_start=True)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(400):
        optimizer.zero_grad()
        model(images.repeat(8, 1, 1, 1), image_embed=embeds().repeat(8, 1)).backward()
        optimizer.step()
    assert (sample(model, timesteps=8, cond_scale=1.2) - images).abs().mean() < 0.05


def test_the_variance_is_learned_where_there_is_room_for_it():
    assert Decoder(dit(), image_size=8).config.learned_variance is False
    model = Decoder(dit(channels_out=6), image_size=8, timesteps=4)
    assert model.stages[0].diffusion.learned_variance and sample(model).isfinite().all()


def test_the_condition_is_prepared_once_for_both_passes_of_guidance():
    net, seen = dit(cond_on_text_encodings=True, text_embed_dim=TEXT), []
    net.prepare = lambda condition: seen.append(condition) or DiT.prepare(net, condition)
    calls, negative = calls_to(net), encodings(1)[:, :2]
    sample(
        Decoder(net, image_size=8, **FAST),
        text_encodings=encodings(),
        negative_text_encodings=negative,
        cond_scale=2,
    )
    (condition,) = seen
    assert len(calls) == 2 and condition.batch == 4
    assert_close(condition.image_embed, torch.cat((embeds(), torch.zeros(2, EMBED))))
    assert_close(condition.text_encodings, torch.cat((encodings(), *[F.pad(negative, (0, 0, 0, 1))] * 2)))
    assert condition.keep_image.tolist() == [True, True, False, False] and condition.keep_text.all()


def test_training_drops_its_share_of_the_embeddings():
    net, seen = dit(), []
    net.prepare = lambda condition: seen.append(condition) or DiT.prepare(net, condition)
    Decoder(net, image_size=2, image_cond_drop_prob=0.3)(pictures(1000, (2, 2)), image_embed=embeds(1000))
    assert seen[0].image_embed.any(1).equal(seen[0].keep_image)
    assert seen[0].keep_image.float().mean() == pytest.approx(0.7, abs=0.05)


def test_it_upsamples_after_a_unet():
    model = Decoder((unet(), dit(lowres_cond=True)), image_sizes=(8, 16), **FAST)
    assert model(pictures(), image_embed=embeds(), unet_number=2).isfinite()
    assert sample(model, cond_scale=2).shape == (2, 3, 16, 16)
    assert differ(*(sample(model, image=pictures(number=n), start_at_unet_number=2) for n in (1, 2)))


def test_it_inpaints_and_inverts():
    model, images = Decoder(dit(), image_size=8, predict_v=True, clip_denoised=False), pictures(size=(8, 8))
    keep = (torch.arange(8) < 4).expand(2, 8, 8)
    painted = sample(model, inpaint_image=images, inpaint_mask=keep, timesteps=2)
    assert painted[..., :4].equal(images[..., :4]) and differ(painted, images)
    noise = model.invert(images, image_embed=embeds(), timesteps=25)
    assert_close(sample(model, noise=noise, timesteps=25), images, atol=0.02, rtol=0)


def test_its_inputs_come_in_its_own_dtype():
    model = Decoder(dit(), image_size=8, **FAST).to(torch.bfloat16)
    assert model(pictures(), image_embed=embeds()).isfinite() and sample(model, cond_scale=2).isfinite().all()


def test_a_latent_stage_of_a_users_parts_is_saved_and_loaded(tmp_path):
    model = Decoder(dit(channels=12), vae=Folding(), image_size=8, **FAST)
    assert model(pictures(), image_embed=embeds()).isfinite()
    model.save_pretrained(tmp_path)
    loaded = Decoder.from_pretrained(tmp_path, classes=[FakeClip, Folding, DiT])
    assert_close(sample(loaded), sample(model))
    assert loaded.config.model_dump() == model.config.model_dump()
    for given, missing in ([], "dit"), ([DiT], "folding"):
        with pytest.raises(ConfigError, match=rf"'{missing}'.*pass classes=\["):
            Decoder.from_pretrained(tmp_path, classes=given)


def test_a_config_is_completed_before_the_network_is_built():
    options = {"kind": "dit", "dim": 8, "depth": 1}
    config = DecoderConfig(
        unets=[options] * 2, image_sizes=(8, 16), vae={"kind": "folding"}, learned_variance=True
    )
    first, second = Decoder.from_config(config, classes=[DiT, Folding], clip=FakeClip()).unets
    assert (first.config.channels, first.config.channels_out, first.config.image_embed_dim) == (12, 24, EMBED)
    assert second.config.lowres_cond and second.config.channels == 3


def test_configure_lets_the_decoder_fill_in_the_options():
    class Adaptable(DiT):
        def configure(self, config):
            self.__init__(**dict(config))

    nets = Adaptable(dim=8), Adaptable(dim=8)
    model = Decoder(nets, image_sizes=(8, 16), clip=FakeClip(), learned_variance=True, **FAST)
    assert model.unets[1] is nets[1] and sample(model).shape == (2, 3, 16, 16)


def test_an_unknown_kind_parses_and_keeps_exactly_its_options():
    options = {"kind": "dit", "depth": 3, "cond_on_text_encodings": True}
    config = pickle.loads(pickle.dumps(DecoderConfig(unets=[options], image_size=8)))
    assert config.model_dump(mode="json")["unets"] == [options]
    assert config.resolved([DiT]).unets == (DiTConfig(**options),)
    with pytest.raises(ConfigError, match=r"unknown option 'dept'. Did you mean 'depth'"):
        DecoderConfig(unets=[{"kind": "dit", "dept": 3}]).resolved([DiT])
    with pytest.raises(ConfigError, match=r"unets\.0: unknown option 'dims'. Did you mean 'dim'"):
        DecoderConfig(unets=[{"dim": 8, "dims": 8}])


def test_a_kind_is_never_imported():
    with pytest.raises(ConfigError, match="unknown kind"):
        DecoderConfig(unets=[{"kind": "tests.unet.dit:DiT"}]).resolved()


def test_a_config_without_a_kind_is_a_unets(tmp_path):
    decoder().save_pretrained(tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    assert record["config"]["unets"][0].pop("kind") == "unet"
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert type(Decoder.from_pretrained(tmp_path).unets[0]) is Unet


def test_a_config_fits_itself_to_a_clips_widths():
    unets = [{"dim": 8, "cond_on_text_encodings": True}, {"dim": 8}, {"kind": "dit"}]
    config = DecoderConfig(unets=unets).resolved([DiT]).fitted(6, 5)
    assert [(net.image_embed_dim, net.text_embed_dim) for net in config.unets] == [
        (6, 5),
        (None, None),
        (6, None),
    ]
    assert config.fitted(None, None) == config
    with pytest.raises(ConfigError, match=r"unets\.0\.text_embed_dim is 5, but the CLIP .* give 7"):
        config.fitted(6, 7)


def test_a_network_that_does_not_fit_is_told_how_to_be_built():
    first = unet()
    with pytest.raises(ConfigError, match="Build it with image_embed_dim=6, lowres_cond=True,"):
        Decoder((first, DiT()), image_sizes=(8, 16), clip=FakeClip())
    assert not first.config.cond_on_image_embeds
    with pytest.raises(ConfigError, match="Build it with channels_out=6,"):
        Decoder(dit(), image_size=8, learned_variance=True)
    with pytest.raises(ConfigError, match="multiple of 4"):
        Decoder(DiT(), image_size=10)


class WithoutOptions(DiT):
    def __init__(self):
        super().__init__(dim=8, depth=1)


class NamedUnet(DiT):
    class Options(DiTConfig):
        kind: str = "unet"

    config_class = Options


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (WithoutOptions(), r"add: a constructor __init__\(self, \*\*options\)"),
        (dit(NamedUnet), "add: config_class, .* with a new kind"),
        (nn.Linear(1, 1), r"add: config_class.*; self\.config.*; a method prepare.*; a method forward"),
        (dit(self_cond=True), r"add: a method forward\(self, x, times, condition, self_cond\)\.$"),
        (DiT, "should be an instance"),
    ],
)
def test_a_missing_part_of_the_protocol_is_named(net, message):
    with pytest.raises(ConfigError, match=message):
        Decoder(net, image_size=8)


def test_a_wrong_shape_is_named():
    net = dit()
    net.register_forward_hook(lambda *call: call[-1][:, :1])  # It would broadcast in the loss.
    with pytest.raises(InputError, match=r"output of DiT is float32 of shape \(2, 1, 8, 8\).*\(2, 3, 8, 8\)"):
        Decoder(net, image_size=8)(pictures(), image_embed=embeds())
    with pytest.raises(InputError, match=r"vae\.encode is .*\(2, 12, 4, 4\).*\(2, 4, 4, 4\)"):
        Decoder(dit(channels=4), vae=Folding(latent_dim=4), image_size=8)(pictures(), image_embed=embeds())


def test_the_callback_sees_each_step_of_each_stage_and_chunk():
    model, seen = (
        Decoder((dit(channels=12), dit(lowres_cond=True)), vae=Folding(), image_sizes=(8, 16), **FAST),
        [],
    )
    images = sample(model, callback=seen.append, max_batch_size=1)
    assert [(now.stage, list(now.items), now.step, now.steps, now.t) for now in seen] == [
        (stage, [item], step, 2, t)
        for stage in ("unet1", "unet2")
        for item in (0, 1)
        for step, t in ((1, 19), (2, 9))
    ]
    assert seen[0].estimate.shape == (1, 12, 4, 4) and seen[0].preview().shape == (1, 3, 8, 8)
    assert_close(seen[-1].preview(), images[1:])
    assert images.equal(sample(model, max_batch_size=1))


def test_cancelling_leaves_the_model_as_it_was():
    model = decoder()
    expected = sample(model)
    with pytest.raises(Cancelled):
        sample(model, callback=lambda now: False)
    with pytest.raises(Cancelled):
        model.invert(pictures(), image_embed=embeds(), callback=lambda now: now.stage != "unet1")
    assert model.training and torch.is_grad_enabled() and sample(model).equal(expected)


def test_a_step_rule_replaces_the_sampler():
    steps = []
    images = sample(decoder(), sampler=lambda step: steps.append(step) or step.clean, eta=0.5)
    assert [(step.now.t, step.eta) for step in steps] == [(19, 0.5), (9, 0.5)]
    assert_close(images, (steps[-1].clean + 1) / 2)


def test_completing_a_unet_never_loses_what_wraps_its_layers():
    net = unet()
    nn.utils.parametrizations.weight_norm(net.conditioner.time)
    with pytest.raises(ConfigError, match="Build the Decoder first"):
        Decoder(net, image_size=8)
    assert not net.config.cond_on_image_embeds


@pytest.mark.parametrize(
    "options", [{"unets": [{"dim": 8, "dimm": 8}]}, {"unets": [{"dim": 8}], "vae": {"dimm": 8}}]
)
def test_a_typo_in_a_part_gets_one_message(options):
    with pytest.raises(ConfigError, match=r"unknown option 'dimm'. Did you mean 'dim'\?$"):
        DecoderConfig(**options)


@pytest.mark.parametrize("classes", [DiT, ["dit"]])
def test_classes_must_be_a_list_of_classes(classes):
    with pytest.raises(ConfigError, match="the classes themselves"):
        Decoder.from_config(DecoderConfig(unets=[{"kind": "dit"}], image_size=8), classes=classes)
