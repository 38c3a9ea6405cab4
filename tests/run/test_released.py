"""Runs that start from a model in diffusers' layout."""

import pytest
import torch

from dalle2_data import open_source
from dalle2_train import DALLE2
from dalle2_train.workflow.folder import RunFolder

from .commands import same, succeed, train

pytest.importorskip("diffusers")

QUICK = "--steps", 1, "--set", "evaluation={validation_samples: 2, samples: 2, pictures: 1}"
QUICK += "--set", "decoder.model.sample_timesteps=2"
FEW_REPLAYED = "--set", "tuning={samples: 2, sample_timesteps: 2}"


@pytest.fixture(scope="session")
def released():
    from tests.released.repositories import tiny_repositories

    return tiny_repositories()


def test_a_bare_unet_gets_a_clip_a_prior_and_an_upsampler(released, pictures, tmp_path):
    start = "--from", released.ddpm, "--image-size", 32
    assert "Plan: clip, prior, unet1, unet2;" in train("run", pictures, tmp_path, *start, *QUICK[2:], steps=3)
    assert RunFolder(tmp_path).inherited == ("unet1",)
    model = DALLE2.from_pretrained(tmp_path)
    assert model.decoder.stages[0].standardizer.mean.any()
    red, blue = (
        model(f"a {colour} field", generator=torch.Generator().manual_seed(0)) for colour in ("red", "blue")
    )
    assert red.shape == (3, 32, 32) and not torch.equal(red, blue)


def test_without_captions_it_is_fine_tuned_as_it_is(released, uncaptioned, tmp_path):
    said = succeed("run", uncaptioned, "--out", tmp_path, "--from", released.ddpm, *QUICK)
    assert "Plan: unet1; preset finetune;" in said and "unconditional" in said


def test_a_large_model_keeps_its_upsampler_and_trains_on_raw_embeddings(
    released, pictures, tmp_path, monkeypatch
):
    monkeypatch.setattr("dalle2_train.workflow.origin._LARGE", 1000)
    start = "--from", released.karlo_variations, "--prior", released.karlo, *FEW_REPLAYED
    assert "prior, unet1; preset finetune-large" in succeed(
        "run", pictures, "--out", tmp_path, *start, *QUICK
    )
    base = DALLE2.from_pretrained(released.karlo_variations, prior=released.karlo)
    tuned = DALLE2.from_pretrained(tmp_path)
    kept = [
        same(a.state_dict(), b.state_dict())
        for a, b in zip(base.decoder.stages, tuned.decoder.stages, strict=True)
    ]
    assert kept == [False, True] and tuned.config == base.config
    batch = next(
        open_source(pictures).scan(4, image_size=base.clip.image_size, embeddings=tmp_path / "embeddings")
    )
    torch.testing.assert_close(
        batch.image_embed, base.clip.embed_image(batch.images)[0], atol=0.01, rtol=0.01
    )


def test_kandinsky_is_tuned_in_its_latents_at_the_size_asked_for(released, pictures, tmp_path):
    said = succeed(
        "decoder",
        pictures,
        "--out",
        tmp_path,
        "--from",
        released.kandinsky,
        "--image-size",
        64,
        *QUICK,
        *FEW_REPLAYED,
    )
    assert "Images: 64x64." in said and (tmp_path / "latents").exists()
