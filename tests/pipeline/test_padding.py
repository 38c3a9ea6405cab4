"""A model that was trained on padded images pads those that it is given."""

import numpy as np
import pytest
import torch
from PIL import Image

from dalle2_data import read_picture
from dalle2_train.pipeline.images import padded

from .command import run
from .models import seeds, tiny_dalle2


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("shape", [(3, 8), (6, 5), (6, 8)])
def test_a_tensor_is_padded_as_a_file_is(channels, shape, tmp_path):
    Image.effect_noise(shape[::-1], 50).save(file := tmp_path / "image.png")
    whole = read_picture(file, channels=channels)[None]
    assert torch.equal(padded(whole, (6, 8))[0], read_picture(file, (6, 8), channels, fit="pad"))


def test_every_method_pads():
    model, wide = tiny_dalle2({"fit": "pad"}, sizes=(8, 16)), torch.rand(1, 3, 4, 8)
    keep = torch.rand(1, 4, 8) < 0.5
    calls = [
        lambda image, _, **options: model.variations(image, **options),
        lambda image, _, **options: model.interpolate(image, image.flip(-1), 2, **options),
        lambda image, _, **options: model.edit(image, "a cat", "a dog", **options),
        lambda image, _, **options: model.upscale(image, **options),
        model.inpaint,
    ]
    square = padded(wide, (8, 8)), padded(keep, (8, 8))
    for call in calls:
        assert torch.equal(*(call(*each, generator=seeds(0), timesteps=1) for each in [(wide, keep), square]))


def test_inpainting_a_file_keeps_its_edges_and_the_padding(tmp_path, capsys):
    tiny_dalle2({"fit": "pad"}).save_pretrained(tmp_path / "model")
    Image.new("RGB", (8, 4), "red").save(tmp_path / "image.png")
    Image.fromarray(np.tile(np.arange(8) > 5, (4, 1))).save(tmp_path / "mask.png")
    files = (tmp_path / name for name in ("model", "image.png", "mask.png"))
    result = np.asarray(Image.open(run(capsys, "inpaint", *files, "--out", tmp_path / "out")[1].strip()))
    assert (result[[0, 1, 6, 7]] == 255).all() and (result[2:6, :6] == (255, 0, 0)).all()
    assert (result[2:6, 6:] != (255, 0, 0)).any()
