import json

import pytest

from dalle2_prior.config import PriorConfig, PriorNetworkConfig
from dalle2_train.legacy.configs.models import ClipSection, DecoderSection, PriorSection, with_nested_unets
from dalle2_unet.config import DecoderConfig
from diffusion_core import ConfigError

from .checkpoints import WIDTH, X_CLIP, config

UNET = config("decoder")["decoder"]["unets"][0]
CLIP = {"make": "x-clip", "base_model_kwargs": X_CLIP}


def test_the_example_configs_validate(reference):
    files = [with_nested_unets(json.loads(file.read_text())) for file in (reference / "configs").iterdir()]
    decoders = [DecoderSection(**file["decoder"]) for file in files if "decoder" in file]
    (prior,) = (PriorSection(**file["prior"]) for file in files if "prior" in file)
    assert [decoder.translated().stages[0].size for decoder in decoders] == [(64, 64)] * 3
    assert (prior.net.depth, prior.clip.model, prior.translated().sample_timesteps) == (12, "ViT-L/14", 64)


def test_sections_create_models_with_their_clip():
    prior_section = PriorSection(**config("prior", clip=CLIP)["prior"])
    prior, decoder = prior_section.create(), DecoderSection(unets=[UNET], clip=CLIP, timesteps=2).create()
    assert decoder.sample(image_embed=prior.sample("a")).shape == (1, 3, 8, 8)
    assert (type(prior.config), type(prior.config.net)) == (PriorConfig, PriorNetworkConfig)
    assert type(decoder.config) is DecoderConfig
    assert prior_section.net.create().config.dim == WIDTH


def test_null_means_the_default():
    unet = UNET | {"cond_on_text_encodings": None, "cond_dim": None}
    assert not DecoderSection(unets=[unet], image_size=None, image_sizes=[8]).unets[0].cond_on_text_encodings
    assert PriorSection(net={"dim": 8, "depth": 1, "max_text_len": None}, clip=None).net.max_text_len == 256


@pytest.mark.parametrize(
    ("name", "stated", "actual"),
    [
        ("attend_at_middle", False, True),
        ("channels", 1, 3),
        ("channels_out", 5, 3),
        ("lowres_cond", False, True),
        ("lowres_noise_cond", True, False),
        ("cond_on_image_embeds", True, False),
    ],
)
def test_a_unet_is_built_as_the_predecessor_really_built_it(name, stated, actual):
    with pytest.warns(UserWarning, match=rf"unets\.1\.{name} .*no effect"):
        section = DecoderSection(unets=[UNET, UNET | {name: stated}], image_sizes=[16, 8])
    assert section.image_sizes == (8, 16)
    assert getattr(section.create().unets[1].config, name) == actual


def test_an_unconditional_decoder_has_no_text():
    unet = UNET | {"cond_on_text_encodings": True, "text_embed_dim": 4}
    with pytest.warns(UserWarning, match="cond_on_text_encodings"):
        section = DecoderSection(unets=[unet], image_size=8, unconditional=True)
    assert not section.create().condition_on_text_encodings


def test_a_bare_architecture_takes_the_last_weights_and_says_so(monkeypatch):
    monkeypatch.setattr("open_clip.list_pretrained_tags_by_model", lambda _: ["first", "last"])
    monkeypatch.setattr("dalle2_clip_adapters.load_clip", lambda name: name)
    with pytest.warns(UserWarning, match="today last"):
        assert ClipSection(make="open_clip", model="ViT-B-32").create() == "ViT-B-32/last"


def test_mistakes_are_named():
    with pytest.warns(UserWarning, match=r"unets\.0\.dim_mult has no effect.*the nearest is dim_mults"):
        DecoderSection(unets=[{"dim": 8, "dim_mult": [1]}])
    with pytest.warns(UserWarning, match=r"older form of decoder\.unets"):
        assert with_nested_unets({"unets": [1], "decoder": {"unets": [2]}}) == {"decoder": {"unets": [2]}}
    with pytest.raises(ConfigError, match="CoCaAdapter"):
        ClipSection(make="coca").create()
