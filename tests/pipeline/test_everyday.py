"""Prompt files, sweeps, sheets, other sizes, and inpainting at the image's own size."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dalle2_data.files.images import Frame
from dalle2_train import DALLE2
from dalle2_train.pipeline.masks import Inpainted, _window
from dalle2_train.pipeline.writer import read_settings
from diffusion_core import InputError

from .command import run
from .models import seeds, tiny_dalle2
from .test_commands import generate, pixels, saved  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_prompts_is_as_if_they_were_typed(generate, tmp_path, encoding):
    (tmp_path / "prompts.txt").write_bytes("a café \r\n\r\n# a dog\r\n".encode(encoding))
    typed = generate("generate", "run", "a cat", "a café", "# a dog", "--seed", 1)
    read = generate("generate", "run", "a cat", "--prompts", tmp_path / "prompts.txt", "--seed", 1)
    assert np.array_equal(read, typed)
    assert read_settings(sorted(tmp_path.glob("out/*"))[4])["prompt"] == "a café"


def test_a_sweep_repeats_the_seeds_and_the_sheet_shows_a_row_for_each_prompt(
    saved, generate, tmp_path, capsys
):
    common = "generate", saved / "run", "a cat", "a dog", "--num", 2, "--seed", 5
    sweep = "--guidance", 1, "--guidance", 3, "--grid", tmp_path / "sheet.png", "--out", tmp_path / "sweep"
    *files, sheet = run(capsys, *common, *sweep)[1].splitlines()
    images = np.stack([pixels(file) for file in files]).reshape(2, 2, 2, 8, 8, 3)
    for index, scale in enumerate((1, 3)):
        alone = generate(*common, "--guidance", scale).reshape(2, 2, 8, 8, 3)
        assert np.abs(images[:, index] - alone).max() <= 1
    assert np.abs(images[:, 0] - images[:, 1]).max() > 1
    assert [(x["cond_scale"], x["seed"]) for x in map(read_settings, files[:4])] == [
        (1, 5),
        (1, 6),
        (3, 5),
        (3, 6),
    ]
    assert pixels(sheet).shape[1] == 6 + 4 * 134
    assert np.array_equal(pixels(sheet)[6:134:16, 6 + 3 * 134 : -6 : 16], images[0, 1, 1])


def test_the_prior_takes_the_steps_that_are_asked_for(model, images, generate):
    seen, mask = [], torch.rand(2, 8, 8) > 0.5
    model("a cat", prior_timesteps=5, callback=seen.append)
    model.inpaint(images, mask, "a cat", prior_timesteps=3, callback=seen.append)
    assert [now.steps for now in seen if now.stage == "prior"] == [5] * 5 + [3] * 3
    with pytest.raises(InputError, match="need a prompt"):
        model.inpaint(images, mask, prior_timesteps=3)
    expected = model(["a cat"], prior_timesteps=9, generator=seeds(0), return_pil_images=True)
    assert np.array_equal(generate("generate", "run", "a cat", "--prior-steps", 9, "--seed", 0), expected)


def test_a_cascade_draws_at_another_size_with_its_own_statistics(tmp_path, generate):
    model = tiny_dalle2(sizes=(4, 8), standardize_embeds=True)
    model.decoder.fit_embed_statistics(3 + torch.randn(16, 8))
    model.save_pretrained(tmp_path / "model")
    with pytest.warns(UserWarning, match="learned images of 8x8"):
        wide = DALLE2.from_pretrained(tmp_path / "model", image_size=(8, 12))
    assert [stage.size for stage in wide.decoder.config.stages] == [(4, 6), (8, 12)]
    torch.testing.assert_close(wide.decoder.state_dict(), model.decoder.state_dict())
    assert generate("generate", tmp_path / "model", "a cat", "--size", "12x8").shape == (1, 8, 12, 3)
    with pytest.raises(InputError, match="width must be a multiple of 2"):
        DALLE2.from_pretrained(tmp_path / "model", image_size=(8, 13))


def test_each_of_several_edits_has_its_seed(generate):
    three = generate("edit", "run", "a.png", "a cat", "a dog", "--num", 3, "--seed", 4)
    assert np.abs(three[2] - generate("edit", "run", "a.png", "a cat", "a dog", "--seed", 6)).max() <= 1
    assert np.abs(three[0] - three[1]).max() > 1


@pytest.mark.parametrize("hole", [np.s_[5:20, 80:97], np.s_[10:12, 2:95], np.s_[7:8, 3:4], np.s_[:, 45:]])
def test_keep_size_changes_the_hole_and_nothing_else(generate, tmp_path, hole):
    image, mask = np.full((41, 100, 3), (255, 0, 255), np.uint8), np.zeros((41, 100), bool)
    image[::2], mask[hole] = (250, 3, 250), True
    Image.fromarray(image).save(tmp_path / "wide.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    (result,) = generate(
        "inpaint", "run", tmp_path / "wide.png", tmp_path / "mask.png", "a cat", "--keep-size"
    )
    assert np.array_equal((result != image).any(2), mask)


def test_keep_size_keeps_the_colours_and_transparency_that_the_model_lacks(saved, tmp_path):
    Image.new("RGBA", (8, 8), (200, 0, 0, 100)).save(tmp_path / "red.png")
    given = Inpainted(tmp_path / "red.png", saved / "mask.png", Frame.of(8, 1), keep_size=True)
    result = given.finished(Image.new("L", (8, 8), 9))
    assert (result.getpixel((7, 0)), result.getpixel((0, 7))) == ((200, 0, 0, 100), (9, 9, 9, 255))


def test_keep_size_at_the_models_own_size_is_plain_inpainting(generate):
    arguments = "inpaint", "run", "a.png", "mask.png", "a cat", "--seed", 0
    assert np.array_equal(generate(*arguments, "--keep-size"), generate(*arguments))


@given(st.data(), st.tuples(st.integers(1, 300), st.integers(1, 300)), st.sampled_from(["crop", "pad"]))
def test_the_window_has_the_models_shape_and_holds_the_hole(data, size, fit):
    (left, right), (top, bottom) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size
    )
    window = _window(size, (left, top, right, bottom), Frame.of((8, 12), 3, fit))
    assert window[0] <= left and window[1] <= top and window[2] >= right and window[3] >= bottom
    assert abs((window[2] - window[0]) - 1.5 * (window[3] - window[1])) <= 1.25


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--prompts", "a.png"), "Cannot read the prompts"),
        (("--prompts", "absent.txt"), "absent.txt"),
        (("--grid", "sheet"), "ends in .png"),
        (("--grid", "sheet.png", "--num", 401), "at most 400"),
        (("--size", 64), "at most 16 times"),
    ],
)
def test_a_mistake_is_named_before_anything_is_drawn(saved, tmp_path, capsys, monkeypatch, options, words):
    monkeypatch.chdir(saved)
    status, _, error = run(capsys, "generate", "run", "a cat", *options, "--out", tmp_path / "out")
    assert status == 2 and words in error
    assert not (tmp_path / "out").exists()
