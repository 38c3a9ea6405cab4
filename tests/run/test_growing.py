"""Runs that add to the model of --from, and images that are not square."""

import sys
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dalle2_train.sizes import read_size, sides
from dalle2_train.stages.cascade import cascade_sizes
from dalle2_train.workflow.folder import RunFolder
from dalle2_unet import Decoder

from .commands import command, refuse, same, succeed, train, weights


def drawn_size(run, folder):
    succeed("generate", run, "red", "--out", folder)
    return Image.open(next(folder.iterdir())).size


def test_a_run_grows_by_an_upsampler_and_keeps_the_rest(finished, pictures, tmp_path):
    out, options = tmp_path / "grown", ("--from", finished, "--image-size", 32)
    assert "Plan: unet2;" in train("run", pictures, out, *options)
    before, after = weights(finished, "decoder"), weights(out, "decoder")
    assert same(before, {name: after[name] for name in before}) and len(after) > len(before)
    assert same(weights(out, "prior"), weights(finished, "prior"))
    old, new = (Decoder.from_pretrained(run / "decoder").config.stages for run in (finished, out))
    assert new[0] == old[0]
    assert drawn_size(out, tmp_path / "drawn") == (32, 32)

    train("run", pictures, out, *options, steps=3)
    assert {stage: done["steps"] for stage, done in RunFolder(out).finished.items()} == {"unet2": 3}
    assert "trains [2]" in refuse("decoder", pictures, "--out", out, "--unet", 1)


def test_a_growing_run_has_no_decoder_until_its_upsampler_is_trained(
    finished, pictures, tmp_path, monkeypatch
):
    monkeypatch.setattr("dalle2_train.workflow.runner.Runner.train_stages", lambda _: sys.exit(1))
    assert (
        command("run", pictures, "--out", tmp_path / "grown", "--from", finished, "--image-size", 32).status
        == 1
    )
    assert "not finished its decoder" in refuse(
        "generate", tmp_path / "grown", "red", "--out", tmp_path / "drawn"
    )


def test_lora_trains_adapters_alone_and_resumes(finished, pictures, tmp_path):
    out = tmp_path / "tuned"
    for steps in 1, 2:
        succeed("run", pictures, "--out", out, "--from", finished, "--lora", 2, "--steps", steps)
    for part in "prior", "decoder":
        before, after = weights(finished, part), weights(out, part)
        assert same(before, {name: after[name] for name in before})
        assert any(after[name].any() for name in after if "lora_B" in name)
    assert drawn_size(out, tmp_path / "drawn") == (16, 16)
    assert "lora 2" in refuse("run", pictures, "--out", out, "--lora", 4)


def test_the_size_is_typed_as_width_by_height(pictures, tmp_path):
    assert "Images: 24x16." in train("run", pictures, tmp_path / "run", "--image-size", "24x16")
    assert drawn_size(tmp_path / "run", tmp_path / "drawn") == (24, 16)
    assert "finished earlier" in train("run", pictures, tmp_path / "run", "--image-size", "24X16")
    assert read_size("96x64") == read_size((64, 96)) == [64, 96] and read_size("64x64") == 64


@given(st.sampled_from([16, 32, 64]), st.integers(1, 128), st.integers(1, 128))
def test_every_size_of_a_cascade_has_the_same_shape(first, rows, columns):
    height, width = 8 * rows, 8 * columns
    sizes = [sides(size) for size in cascade_sizes(first, read_size((height, width)))]
    assert sizes[-1] == (height, width)
    assert all(h * width == w * height and h % 8 == w % 8 == 0 for h, w in sizes)
    assert all(small[0] < large[0] <= 4 * small[0] for small, large in pairwise(sizes))
