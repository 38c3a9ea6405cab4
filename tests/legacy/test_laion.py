"""A cascade from two files, as LAION publishes it, by hand or through a config of dalle2-laion."""

import json
from pathlib import Path

import open_clip
import pytest
import torch
from torch.testing import assert_close

from dalle2_prior import DiffusionPrior
from dalle2_train import DALLE2, import_checkpoint
from dalle2_train.legacy.translation.request import translate_file
from dalle2_train.workflow.request import Request
from dalle2_unet import Decoder
from diffusion_core import CheckpointError, NoiseScheduler

from ..run.commands import refuse, succeed
from .checkpoints import config, matches, noise, save, weights
from .test_import_command import files, tiny_open_clip, tracker_save  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
FIRST = config("decoder")["decoder"]
SIZE, STEPS = 8, FIRST["timesteps"]


def upsampler_file(folder, name="second.pth", **changes):
    """Its first Unet is a stand-in. The second lacks the embedding, and sees more channels."""
    section = FIRST | {"unets": FIRST["unets"] * 2, "image_sizes": [SIZE, 16], "image_size": None}
    section |= {"predict_x_start": [False, True], "learned_variance": False} | changes
    state = {}
    for index in range(2):
        for key, x in weights("decoder", "stand-in").items():
            shape = list(x.shape)
            if "unets" not in key or (index and ("image_to_tokens" in key or "to_image_hiddens" in key)):
                continue
            if key.startswith("unets.0.to_out."):
                shape[0] = 3
            if index and key.startswith(("unets.0.to_out.", "unets.0.init_conv.")) and len(shape) == 4:
                shape[1] += 3
            state[key.replace("unets.0.", f"unets.{index}.")] = 0.3 * noise(f"{key}{index}", shape)
    state["noise_schedulers.1.betas"] = NoiseScheduler("linear", section["timesteps"]).betas
    return save(folder, {"config": {"decoder": section}, "model": state}, name)


@pytest.fixture
def first(tmp_path):
    return tracker_save(tmp_path, "decoder", image_sizes=[SIZE], image_size=None)


@pytest.fixture
def openai_weights(tmp_path, monkeypatch, tiny_open_clip):  # noqa: F811
    """ "Tiny" has three sets of weights, and this lists those that were fetched."""
    asked, file = [], tmp_path / "weights.pt"
    torch.save(open_clip.create_model("Tiny").state_dict(), file)
    tags = {tag: {"url": tag} for tag in ("openai", "laion400m_e32", "last")}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags)
    monkeypatch.setattr(
        open_clip.factory, "download_pretrained", lambda tag, **_: asked.append(tag["url"]) or str(file)
    )
    return asked


def assert_is_the_cascade(decoder, first, second):
    assert matches(decoder, "decoder")
    assert [stage.learned_variance for stage in decoder.config.stages] == [True, False]
    embed = {"image_embed": noise("embed", (1, 16))}
    for number, file in enumerate((first, second), start=1):
        only = {"start_at_unet_number": number, "stop_at_unet_number": number, "timesteps": 2}
        only |= {"image": noise("small", (1, 3, SIZE, SIZE)).sigmoid()} if number == 2 else {}
        ours, theirs = (
            each.sample(**embed, **only, generator=torch.Generator().manual_seed(0))
            for each in (decoder, import_checkpoint(file))
        )
        assert_close(ours, theirs)


def test_a_cascade_of_version_0_15_4_gives_its_outputs(tmp_path):
    """The record holds what that version computed. Unet 1 has transposed convolutions, and Unet 2 doubles."""
    record = json.loads(Path(__file__).with_name("predecessor-0.15.4.json").read_text())
    state = {name: 0.3 * noise(name, shape) for name, shape in record["shapes"].items()}
    biases = [name for name in state if name.endswith(".beta")]
    zeros = {name: 0 * state[name] for name in biases}
    with pytest.warns(UserWarning, match="nearest_upsample"):
        imported = import_checkpoint(save(tmp_path, state | zeros), record["config"])
        with pytest.raises(CheckpointError, match="beta is not zero"):
            import_checkpoint(save(tmp_path, state), record["config"])
    imported.save_pretrained(tmp_path / "saved")
    decoder = Decoder.from_pretrained(tmp_path / "saved")
    conditions = {"image_embed": noise("embed", (2, 16))}, {"lowres_cond_img": noise("lowres", (2, 3, 4, 4))}
    for unet, condition, expected in zip(decoder.unets, conditions, record["outputs"], strict=True):
        output = unet(noise("noisy", (2, 3, 4, 4)), torch.tensor([3, 7]), **condition)
        assert_close(output[1, 0].flatten(), torch.tensor(expected), atol=1e-4, rtol=0)
    assert decoder.config.stages[1].bicubic_lowres


def test_an_upsampler_from_another_file_extends_the_decoder(tmp_path, first):
    out, second = tmp_path / "model", upsampler_file(tmp_path)
    succeed("import", first, "--out", out)
    succeed("import", second, "--unet", 2, "--out", out)
    assert [each.name for each in out.iterdir()] == ["decoder"]
    assert_is_the_cascade(Decoder.from_pretrained(out / "decoder"), first, second)
    succeed("import", second, "--unet", 1, "--out", tmp_path / "small")
    assert len(Decoder.from_pretrained(tmp_path / "small" / "decoder").unets) == 1


def test_unets_that_do_not_chain_are_refused(tmp_path, first):
    out, second = tmp_path / "model", upsampler_file(tmp_path)
    assert "Import them in order" in refuse("import", second, "--unet", 2, "--out", out)
    succeed("import", first, "--out", out)
    before = files(out)
    for file, options, message in (
        (second, [], "give --unet 2"),
        (second, ["--unet", 3], "has no Unet 3"),
        (upsampler_file(tmp_path, "size.pth", image_sizes=[4, 16]), ["--unet", 2], "the smaller image is"),
        (upsampler_file(tmp_path, "steps.pth", timesteps=STEPS + 1), ["--unet", 2], "timesteps is"),
        (tracker_save(tmp_path, "prior"), ["--unet", 2], "has no Unets"),
    ):
        assert message in refuse("import", file, *options, "--out", out)
    assert files(out) == before


def test_a_config_of_dalle2_laion_gives_the_whole_model(tmp_path, first, openai_weights):
    def local(path):
        return {"load_type": "local", "path": str(path)}

    second, out = upsampler_file(tmp_path), tmp_path / "model"
    (tmp_path / "prior.json").write_text(json.dumps(config("prior", cond_drop_prob=0.1)))
    downloaded = {"load_type": "url", "path": "memory://latest.pth", "cache_dir": str(tmp_path)}
    sources = [
        {"unet_numbers": [2], "load_model_from": downloaded | {"filename_override": second.name}},
        {"unet_numbers": [1], "load_model_from": local(first), "default_cond_scale": [1.7]},
    ]
    sources[0]["default_sample_timesteps"] = [2]
    prior = {
        "load_model_from": local(save(tmp_path, weights("prior"), "bare.pth")),
        "load_config_from": local(tmp_path / "prior.json"),
        "default_cond_scale": 2,
    }
    file = {"decoder": {"unet_sources": sources}, "prior": prior, "clip": {"make": "openai", "model": "Tiny"}}
    (tmp_path / "laion.json").write_text(json.dumps(file | {"devices": "cuda:0", "strict_loading": False}))
    printed = succeed("import", tmp_path / "laion.json", "--out", out)
    assert "strict_loading has no effect" in printed and "dalle2-train generate" in printed
    assert openai_weights == ["openai"]

    model = DALLE2.from_pretrained(out)
    assert_is_the_cascade(model.decoder, first, second)
    assert matches(DiffusionPrior.from_pretrained(out / "prior"), "prior")
    assert (model.config.cond_scale, model.config.prior_cond_scale) == ((1.7, 1), 2)
    assert model.decoder.config.sample_timesteps == (None, 2)
    assert model("a").shape == (3, 16, 16)
    assert "as --config" in refuse("import", tmp_path / "prior.json", "--out", tmp_path / "other")


@pytest.mark.parametrize(
    ("section", "name", "meant"),
    [
        (None, "Tiny", "openai"),
        ({"make": "open_clip", "model": "Tiny"}, "Tiny", "last"),
        ({"make": "openai", "model": "Tiny"}, "Tiny/laion400m_e32", "laion400m_e32"),
    ],
)
def test_a_bare_clip_name_means_what_it_did_in_the_config(tmp_path, openai_weights, section, name, meant):
    file = tracker_save(tmp_path, "prior", clip=section)
    printed = succeed("import", file, "--clip", name, "--out", tmp_path / "model")
    assert openai_weights == [meant]
    assert "/" in name or meant in printed.lower()

    training = tmp_path / "training.json"
    training.write_text(json.dumps(config("prior", clip=section) | {"data": {"image_url": "vectors"}}))
    request, *_ = translate_file(
        Path(training), Request("prior", "", options=({"clip": {"pretrained": name}},))
    )
    assert (name in request.loaders) == ("/" not in name)
    if name in request.loaders:
        assert request.loaders[name]()["clip"].config.pretrained == meant
