import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dalle2_train import cli
from dalle2_train.pipeline.dalle2 import DALLE2
from dalle2_unet import Decoder

from .command import run
from .models import tiny_clip, tiny_decoder, tiny_prior


@pytest.fixture(scope="module")
def saved(model, cascade, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder / "run")
    cascade.save_pretrained(folder / "cascade")
    random = np.random.default_rng(0)
    for name in ("a", "b"):
        Image.fromarray(random.integers(64, 192, (8, 8, 3), np.uint8)).save(folder / f"{name}.png")
    Image.fromarray(np.tri(8, dtype=bool)).save(folder / "mask.png")
    return folder


@pytest.fixture
def generate(saved, tmp_path, capsys, monkeypatch):
    """Runs a command beside the saved files, and returns the pixels of the files that it names."""
    monkeypatch.chdir(saved)

    def call(*arguments):
        status, out, error = run(capsys, *arguments, "--out", tmp_path / "out")
        assert status == 0, error
        return np.stack([pixels(path) for path in out.splitlines()])

    return call


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def fields(folder):
    def read(path):
        with Image.open(path) as image:
            return image.text

    return [read(path) for path in sorted(folder.iterdir())]


def test_generate_keeps_the_prompts_order_and_each_file_can_be_generated_again_alone(generate, tmp_path):
    images = generate("generate", "run", "zebra", "ant", "--num", 6, "--steps", 3, "--batch-size", 5)
    stored = fields(tmp_path / "out")
    assert [each["prompt"] for each in stored] == ["zebra"] * 6 + ["ant"] * 6
    assert len({image.tobytes() for image in images}) == 12
    steps = json.loads(stored[7]["dalle2"])["timesteps"]
    again = generate("generate", "run", stored[7]["prompt"], "--seed", stored[7]["seed"], "--steps", steps)
    assert abs(again[0] - images[7]).max() <= 1


def test_the_same_command_again_keeps_the_earlier_files(generate, tmp_path):
    first, second = (generate("generate", "run", "a cat", "--seed", 0) for _ in range(2))
    assert np.array_equal(first, second)
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        "00001-a-cat-seed0.png",
        "00002-a-cat-seed0.png",
    ]


GENERATE = "generate run cat --guidance 3 --seed 0"
VARIATIONS = "variations run a.png --num 1 --seed 0"
INTERPOLATE = "interpolate run a.png b.png --frames 3"
EDIT = "edit run a.png cat dog --seed 0"
INPAINT = "inpaint run a.png mask.png cat --guidance 3 --resample 2 --seed 0"
UPSCALE = "upscale cascade a.png --seed 0"
OPTIONS = {
    GENERATE: "--seed 1, --steps 2, --guidance 9, --prior-guidance 9, --guidance-rescale 1, --negative dog, "
    "--sampler ddpm",
    VARIATIONS: "--seed 1, --steps 2, --guidance 9, --eta 1",
    INTERPOLATE: "--steps 2, --guidance 9",
    EDIT: "--steps 2, --guidance 9, --strength 0.1, --eta 0, --seed 1",
    INPAINT: "--seed 1, --steps 2, --guidance 9, --resample 1, --negative dog, --sampler ddpm",
    UPSCALE: "--seed 1, --steps 2, --sampler ddpm",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_each_option_changes_the_images(generate, command):
    usual = generate(*command.split())
    assert np.array_equal(usual, generate(*command.split()))
    for option in OPTIONS[command].split(", "):
        assert not np.array_equal(usual, generate(*command.split(), *option.split())), option


def test_images_come_back_in_the_order_given(generate, saved):
    a, b = pixels(saved / "a.png"), pixels(saved / "b.png")
    same = generate("variations", "run", "b.png", "a.png", "--eta", 0, "--num", 2, "--steps", 20)
    assert abs(same - np.stack([b, b, a, a])).mean() < 1
    frames = generate("interpolate", "run", "a.png", "b.png", "--frames", 4, "--steps", 20, "--batch-size", 3)
    assert len(frames) == 4
    assert abs(frames[[0, -1]] - np.stack([a, b])).mean() < 1


@pytest.mark.parametrize("batch_size", [1, 4, 6])
def test_variations_invert_each_image_once(generate, monkeypatch, batch_size):
    inverted, invert = [], Decoder.invert
    monkeypatch.setattr(Decoder, "invert", lambda self, x, **kw: inverted.extend(x) or invert(self, x, **kw))
    generated = generate(
        "variations", "run", "a.png", "b.png", "--num", 3, "--seed", 0, "--batch-size", batch_size
    )
    assert len(inverted) == 2
    assert abs(generate("variations", "run", "b.png", "--num", 1, "--seed", 4)[0] - generated[4]).max() <= 1


def test_a_word_that_training_never_saw_is_named_once(tmp_path, capsys):
    clip = tiny_clip()
    clip(["a red circle"], torch.rand(1, 3, 8, 8), return_loss=True)
    DALLE2(prior=tiny_prior(clip), decoder=tiny_decoder(clip)).save_pretrained(tmp_path)
    flags = "--num", 2, "--batch-size", 1, "--out", tmp_path / "out"
    status, _, error = run(capsys, "generate", tmp_path, "a red zebra", *flags)
    assert (status, len(error.splitlines())) == (0, 1)
    assert error.startswith("Warning: This model never saw 'zebra' in training")


@pytest.mark.parametrize(
    ("prompts", "warned"),
    [(["A", "red", "ball"], True), (["cat", "dog"], False), (["a cat", "a dog"], False)],
)
def test_a_prompt_without_quotes_gets_a_warning(saved, tmp_path, capsys, prompts, warned):
    status, out, error = run(capsys, "generate", saved / "run", *prompts, "--steps", 1, "--out", tmp_path)
    assert (status, len(out.splitlines())) == (0, len(prompts))
    assert ("Put quotes" in error) == warned


@pytest.mark.parametrize("command", [GENERATE, INTERPOLATE, EDIT])
@pytest.mark.parametrize("name", ["cat.png", "Cat.JPG"])
def test_a_images_name_does_not_become_a_folder(saved, tmp_path, capsys, monkeypatch, command, name):
    monkeypatch.chdir(saved)
    arguments = *command.split(), "--steps", 1, "--out", tmp_path / name
    status, _, error = run(capsys, *arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "Name a folder" in error
    (tmp_path / name).mkdir()
    assert run(capsys, *arguments)[0] == 0


def test_inpaint_keeps_what_is_black_in_the_mask(generate, saved):
    changed = (
        generate("inpaint", "run", "a.png", "mask.png", "--seed", 0)[0] != pixels(saved / "a.png")
    ).any(2)
    assert np.array_equal(changed, np.tri(8, dtype=bool))


def test_an_unconditional_model_generates_without_prompts(generate, tmp_path):
    DALLE2(decoder=tiny_decoder(None, unconditional=True, channels=1)).save_pretrained(tmp_path / "plain")
    assert generate("generate", tmp_path / "plain", "--num", 3).shape == (3, 8, 8)


def test_dream_saves_into_the_current_folder(saved, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = run(capsys, "a cat", "--model", saved / "run", "--cond_scale", 2, entry=cli.dream)
    assert status == 0
    assert list(Path().iterdir()) == [Path(out.strip())]
    assert json.loads(fields(tmp_path)[0]["dalle2"])["cond_scale"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "absent", "cat"], "absent is not a folder"),
        (["generate", "\x1b[2Jabsent", "cat"], r"\x1b[2Jabsent is not a folder"),
        (["generate", ".", "cat"], "holds no decoder"),
        (["generate", "run"], "prompt is missing"),
        (["generate", "run", " "], "prompt is empty"),
        (["generate", "run", "cat", "--sampler", "dimm"], "Did you mean 'ddim'"),
        (["generate", "run", "cat", "--steps", 999], "from 1 to 40"),
        (["generate", "run", "cat", "--device", "gpu"], "'gpu' cannot be used"),
        (["generate", "run", "cat", "--guidance", "nan"], "finite"),
        (["generate", "run", "cat", "--clip", "run/prior"], "holds no CLIP"),
        (["variations", "run", "a.png", "absent.png", "--batch-size", 1], "does not exist"),
        (["inpaint", "run", "a.png", "run/pipeline.json"], "is not a JPEG"),
        (["upscale", "run", "a.png"], "no upsampler"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    saved, tmp_path, capsys, monkeypatch, arguments, message
):
    monkeypatch.chdir(saved)
    status, _, error = run(capsys, *arguments, "--out", tmp_path / "out")
    assert status == 2
    assert message in error
    assert len(error.splitlines()) == 1
    assert not (tmp_path / "out").exists()
