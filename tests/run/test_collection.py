"""Data in which each image has its own caption."""

import numpy as np
import pytest
import torch
from PIL import Image

from dalle2_train import train

from .test_plan import planned

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "goat", "hen", "owl", "pig", "rat", "seal"]


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collection")
    cells = np.random.default_rng(0).integers(0, 256, (len(WORDS), 4, 4, 3), dtype=np.uint8)
    images = cells.repeat(4, 1).repeat(4, 2)
    for word, image in zip(WORDS, images, strict=True):
        Image.fromarray(image).save(folder / f"{word}.png")
        (folder / f"{word}.txt").write_text(f"a {word}")
    return folder, torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def test_the_preset_follows_the_number_of_images_to_a_caption(collection, pictures):
    assert planned(pictures).preset == "tiny"
    config = planned(collection[0], image_size=64)
    assert config.preset == "collection"
    assert [unet.sketch_size for unet in config.decoder.model.unets] == [32, None]


@pytest.mark.parametrize(
    ("options", "command"),
    [(["prior.model.net.heads=2"], "run"), ([], "clip")],
)
def test_options_for_tinys_prior_go_on_working(collection, options, command):
    config = planned(collection[0], *options, command=command)
    assert (config.preset, config.prior.model.net.kind) == ("tiny", "transformer")


def test_each_caption_brings_back_its_image(collection, tmp_path):
    folder, images = collection
    narrow = {"decoder.model.unets.dim": 8, "decoder.model.unets.sketch_size": 16, "clip.model.dim_image": 32}
    brief = {"decoder.model.sample_timesteps": 4, "evaluation.pictures": 2, "prior.train.optimizer": "adamw"}
    model = train(folder, tmp_path / "run", steps=60, set=narrow | brief)
    generated = model([f"a {word}" for word in WORDS], generator=torch.Generator().manual_seed(0))
    assert (generated - images).square().mean() < 0.25 * (images.mean(0) - images).square().mean()
