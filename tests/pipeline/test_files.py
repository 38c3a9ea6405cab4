import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dalle2_data import read_picture
from dalle2_data.files.images import Frame
from dalle2_train.pipeline.images import GAP, image_grid, to_pil
from dalle2_train.pipeline.masks import Inpainted
from dalle2_train.pipeline.writer import OutputFolder
from diffusion_core import InputError

DOT = Image.new("RGB", (1, 1))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_saved_image_reads_back_exactly(tmp_path, channels):
    image = torch.randint(256, (1, channels, 5, 7)) / 255
    path = OutputFolder(tmp_path, 1).save(to_pil(image)[0], "noise", 0, {})
    assert torch.equal(read_picture(path, None, channels), image[0])


@given(prompt=st.text() | st.sampled_from(["../../x", "CON", "a\nb\0", "猫" * 500, "-rf *", "."]))
def test_any_prompt_gives_a_safe_name_and_is_stored_whole(tmp_path_factory, prompt):
    folder = tmp_path_factory.mktemp("out")
    path = OutputFolder(folder, 1).save(DOT, prompt, 7, {"prompt": prompt})
    assert list(folder.iterdir()) == [path]
    assert len(path.name.encode()) < 128
    assert path.stem.replace("-", "").isalnum()
    with Image.open(path) as image:
        assert (image.text["prompt"], image.text["seed"]) == (prompt, "7")


def test_a_prompt_in_a_foreign_encoding_is_saved(tmp_path):
    assert OutputFolder(tmp_path, 1).save(DOT, "caf\udce9", 0, {"prompt": "caf\udce9"}).is_file()


def test_names_sort_in_the_order_of_saving_across_commands(tmp_path):
    paths = [OutputFolder(tmp_path, 1).save(DOT, title, 0, {}) for title in "zzyxwvutsrqa"]
    assert sorted(tmp_path.iterdir()) == paths


def test_a_folder_that_cannot_take_the_images_is_refused_at_once(tmp_path):
    (tmp_path / "99990-a.png").touch()
    with pytest.raises(InputError, match="several folders"):
        OutputFolder(tmp_path, 10)
    with pytest.raises(InputError, match="is a file"):
        OutputFolder(tmp_path / "99990-a.png" / "inner", 1)


@pytest.mark.parametrize("form", ["1", "L", "RGB", "RGBA", "P", "I;16", "jpeg", "erased", "larger"])
def test_every_form_of_a_mask_marks_the_same_hole(tmp_path, form):
    hole = np.zeros((16, 24), bool)
    hole[4:10, 6:12] = True
    mask, path = Image.fromarray(hole).convert("L"), tmp_path / ("mask.jpg" if form == "jpeg" else "mask.png")
    if form == "erased":
        mask = Image.merge(
            "RGBA", [*Image.new("RGB", mask.size, "white").split(), Image.fromarray(~hole).convert("L")]
        )
    elif form == "larger":
        mask = mask.resize((48, 32), Image.Resampling.NEAREST)
    elif form == "I;16":
        mask = Image.fromarray(hole.astype(np.uint16) * 65535)
    elif form != "jpeg":
        mask = mask.convert(form)
    mask.save(path)
    Image.new("RGB", (24, 16)).save(tmp_path / "image.png")
    keep = Inpainted(tmp_path / "image.png", path, Frame.of(16, 3), keep_size=False).keep
    assert np.array_equal(keep[0].numpy(), ~hole[:, 4:20])


@pytest.mark.parametrize("keep_size", [False, True])
def test_a_useless_mask_is_explained(tmp_path, keep_size):
    image, path = tmp_path / "image.png", tmp_path / "mask.png"
    Image.new("RGB", (8, 8)).save(image)
    for size, colour, message in [((8, 8), 0, "nothing"), ((8, 8), 255, "all of"), ((8, 4), 0, "8 by 4")]:
        Image.new("L", size, colour).save(path)
        with pytest.raises(InputError, match=message):
            Inpainted(image, path, Frame.of(8, 3), keep_size)
    path.write_text("words")
    with pytest.raises(InputError, match=r"mask\.png is not a JPEG"):
        Inpainted(image, path, Frame.of(8, 3), keep_size)


def test_a_grid_enlarges_crisply_and_writes_under_the_images():
    images = torch.randint(256, (3, 3, 8, 8)) / 255
    grid = np.asarray(image_grid(images, ["a cat", "a cat", ""], 2))
    first = grid[GAP : GAP + 128, GAP : GAP + 128]
    assert np.array_equal(first, np.asarray(to_pil(images)[0]).repeat(16, 0).repeat(16, 1))
    ink = np.nonzero(grid[GAP + 130 : GAP + 148].min(2) < 100)[1]
    assert abs(ink.mean() - grid.shape[1] / 2) < 6, "one label, centred under both images"


@pytest.mark.parametrize("caption", ["w" * 100_000, "a b " * 50, "a\nb\0c", "猫\udce9"])
def test_a_grid_stays_small_whatever_the_caption(caption):
    grid = image_grid(torch.rand(1, 1, 32, 32), [caption], 4)
    assert grid.width == 128 + 2 * GAP
    assert 128 + 2 * GAP < grid.height < 270
