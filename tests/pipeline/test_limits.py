"""What generating refuses, and what it keeps short."""

import warnings

import pytest
import torch
from PIL import Image

from dalle2_train import DALLE2
from dalle2_train.pipeline.writer import OutputFolder
from diffusion_core import InputError

from .command import run
from .models import tiny_dalle2


@pytest.mark.parametrize("part", ["prior", "decoder"])
def test_pixels_that_are_not_finite_are_an_error_and_no_file(part, tmp_path, capsys):
    model = tiny_dalle2()
    for weight in getattr(model, part).parameters():
        weight.data.fill_(torch.nan)
    model.save_pretrained(tmp_path / "model")
    status, _, error = run(capsys, "generate", tmp_path / "model", "a cat", "--out", tmp_path / "out")
    assert status == 2
    assert "not finite" in error
    assert not list(tmp_path.rglob("*.png"))


def test_absurd_counts_are_refused_before_anything_is_made(model, images):
    keep = torch.ones(2, 8, 8, dtype=torch.bool)
    for call, words in [
        (lambda: model("a cat", batch_size=10**12), "batch_size is 1,000,000,000,000"),
        (lambda: model.interpolate(images[0], images[1], 10**12), "frames is"),
        (lambda: model.inpaint(images, keep, resample_times=10**9), "at most 1,000"),
        (lambda: DALLE2(decoder=model.decoder, prior_num_samples=10**7), "prior_num_samples"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


def test_an_absurd_size_is_refused():
    with pytest.raises(InputError, match="1,048,576 by 1,048,576"):
        tiny_dalle2(sizes=(2**20,))("a cat")


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("लाल बिल्ली", "लाल-बिल्ली"),
        ("แมวสีส้ม", "แมวสีส้ม"),
        ("Cafe\u0301_au/lait!", "café-au-lait"),
        ("❤️ \u0301", "picture"),
    ],
)
def test_file_names_keep_the_marks_on_their_letters(tmp_path, prompt, name):
    path = OutputFolder(tmp_path, 1).save(Image.new("L", (1, 1)), prompt, 0, {})
    assert path.name == f"00001-{name}-seed0.png"


def test_a_long_prompt_in_the_models_place_is_not_printed(tmp_path, capsys):
    status, _, error = run(capsys, "generate", "a very long prompt " * 500, "--out", tmp_path)
    assert status == 2
    assert len(error) < 200


def test_only_a_few_unknown_words_are_named(model, monkeypatch):
    monkeypatch.setattr("dalle2_train.pipeline.sampling.unknown_words", lambda *_: map(str, range(500)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model("a cat")
    assert "'5' and 494 more words in training" in str(caught[0].message)
