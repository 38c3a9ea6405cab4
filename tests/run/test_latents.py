"""A decoder in the latents of a pretrained autoencoder."""

import pytest
import torch
from PIL import Image

from dalle2_data import open_source
from dalle2_train.workflow.folder import RunFolder
from dalle2_unet import Decoder

from .commands import contents, refuse, same, succeed, train, weights

diffusers = pytest.importorskip("diffusers")


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks).save_pretrained(folder)
    return folder


def test_latents_are_computed_once_and_are_those_of_each_image(pictures, vae, tmp_path, monkeypatch):
    out = tmp_path / "run"
    train("run", pictures, out, "--vae", vae)
    stage, source = Decoder.from_pretrained(out / "decoder").stages[0], open_source(pictures)
    assert stage.sample_shape == (4, 8, 8) and "vqgan" not in RunFolder(out).finished
    original = diffusers.AutoencoderKL.from_pretrained(vae)
    assert same(stage.vae.module.state_dict(), original.state_dict())
    batch = next(iter(source.stream(8, image_size=16, latents=out / "latents")))
    wanted = original.encode(batch.images * 2 - 1).latent_dist.mean * original.config.scaling_factor
    torch.testing.assert_close(batch.latents, wanted.flatten(1), atol=1e-3, rtol=1e-3)

    stored = contents(out / "latents")
    with monkeypatch.context() as patch:
        patch.setattr(type(stage.vae), "encode", lambda *_: pytest.fail("An image was encoded again."))
        patch.setattr("dalle2_train.stages.decoder.validate_unet", lambda *_, **__: {})
        patch.setattr("dalle2_train.workflow.run._evaluate_and_report", lambda _: None)
        succeed("run", pictures, "--out", out, "--steps", 3)
    assert contents(out / "latents") == stored
    succeed("generate", out, "red", "--out", tmp_path / "drawn")
    assert Image.open(next((tmp_path / "drawn").iterdir())).size == (16, 16)
    assert "vqgan.pretrained" in refuse("run", pictures, "--out", out, "--vae", out / "vqgan")


def test_augmented_images_are_encoded_at_each_step_and_the_autoencoder_may_come_late(pictures, vae, tmp_path):
    train("clip", pictures, tmp_path)
    train("decoder", pictures, tmp_path, "--vae", vae, "--set", "data.augmentation.flip_prob=0.5")
    assert any(".vae." in name for name in weights(tmp_path, "decoder"))
    assert not (tmp_path / "latents").exists()


def test_the_vqgan_of_another_run_serves(pictures, tmp_path):
    train("vqgan", pictures, tmp_path / "first", steps=1)
    train("decoder", pictures, tmp_path / "run", "--vae", tmp_path / "first" / "vqgan", "--captions", "none")
    assert same(weights(tmp_path / "run", "vqgan"), weights(tmp_path / "first", "vqgan"))


def test_what_is_no_autoencoder_is_named(pictures, finished, tmp_path):
    start = "run", pictures, "--out", tmp_path / "run", "--preset", "debug"
    assert "AutoencoderKL" in refuse(*start, "--vae", finished / "prior")
    assert not (tmp_path / "run").exists()
