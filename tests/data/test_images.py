import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from dalle2_data import open_source, read_picture
from dalle2_data.stats import collect_stats
from diffusion_core import InputError

from .numbered import encoded_image

LEVELS = np.kron([[40, 100], [160, 220]], np.ones((16, 24))).astype(np.uint8)
GREY = Image.fromarray(LEVELS)
UNTIDY = {
    "grey.png": GREY,
    "UPPER.JPG": GREY.convert("RGB"),
    "cmyk.jpeg": GREY.convert("CMYK"),
    "palette.gif": GREY.convert("P"),
    "palette.png": GREY.convert("P"),
    "deep.png": Image.fromarray(LEVELS.astype(np.uint16) * 257),
    "deep.tif": Image.fromarray(LEVELS.astype(np.uint16) * 257),
    "float.tiff": Image.fromarray(LEVELS.astype(np.float32) / 255),
    "v1.2 画像.webp": GREY.convert("RGB"),
    "web.avif": GREY.convert("RGB"),
    "old.bmp": GREY.convert("RGB"),
    "black ink.png": Image.merge("LA", [Image.new("L", GREY.size), Image.fromarray(255 - LEVELS)]),
}


def assert_clean(folder):
    source = open_source(folder)
    (batch,) = source.scan(1, image_size=(32, 48))
    assert (batch.images - torch.tensor(LEVELS) / 255).abs().mean() < 0.01
    assert batch.images.shape == (1, 3, 32, 48) and batch.images.is_contiguous()
    assert collect_stats(source).sizes == [(32, 48)] and collect_stats(source).grey


@pytest.mark.parametrize("name", UNTIDY)
def test_every_kind_of_image_gives_the_clean_pixels(tmp_path, name):
    UNTIDY[name].save(tmp_path / name)
    assert_clean(tmp_path)


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_undone(tmp_path, extension, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    GREY.rotate(stored, expand=True).save(tmp_path / f"phone.{extension}", exif=exif)
    assert_clean(tmp_path)


def test_transparency_is_kept_in_four_channels(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read_picture(tmp_path / "clear.png", channels=4)[3].max() == 0
    assert read_picture(tmp_path / "clear.png", channels=1).tolist() == [[[1] * 4] * 4]


def test_wide_images_are_cropped_and_never_squashed(tmp_path):
    wide = np.zeros((40, 200), np.uint8)
    wide[:, 70:130] = 255
    Image.fromarray(wide).save(tmp_path / "wide.png")
    assert read_picture(tmp_path / "wide.png", 8).min() == 1
    assert read_picture(tmp_path / "wide.png", (8, 40)).mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("extension", ["png", "jpg"])
def test_shrinking_is_antialiased(tmp_path, extension):
    Image.fromarray((np.indices((250, 250)).sum(0) % 2 * 255).astype(np.uint8)).save(
        tmp_path / f"a.{extension}"
    )
    assert (read_picture(tmp_path / f"a.{extension}", 16) - 0.5).abs().max() < 0.02


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, side):
    data = encoded_image(0)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "huge.png").write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"huge\.png has more than 120,000,000 pixels"):
        read_picture(tmp_path / "huge.png")


def test_a_size_of_zero_is_refused(tmp_path):
    GREY.save(tmp_path / "grey.png")
    with pytest.raises(InputError, match="image_size is 0"):
        read_picture(tmp_path / "grey.png", 0)
