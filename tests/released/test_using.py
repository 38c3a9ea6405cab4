"""Released models in the commands, in our edits, in training, and where they must be refused."""

import json
import shutil
import sys

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from dalle2_train import DALLE2
from dalle2_train.pipeline import placement
from dalle2_train.pipeline.loading import load_model
from dalle2_unet import Decoder
from dalle2_unet.images import random_masks
from diffusion_core import InputError

from ..pipeline.command import run
from ..pipeline.models import tiny_dalle2


def seed(number=0):
    return torch.Generator().manual_seed(number)


@pytest.fixture(scope="module")
def models(repositories):
    """Karlo with all its parts, and both of Kandinsky's decoders."""
    return {
        "karlo": DALLE2.from_pretrained(repositories.karlo_variations, prior=repositories.karlo),
        "kandinsky": DALLE2.from_pretrained(repositories.kandinsky),
        "inpaint": DALLE2.from_pretrained(repositories.kandinsky_inpaint, prior=repositories.kandinsky_prior),
    }


def test_generate_shows_the_licence_and_writes_what_python_gives(repositories, tmp_path, capsys, caplog):
    arguments = "a corgi", "--out", tmp_path, "--seed", 3, "--steps", 2
    status, out, _ = run(capsys, "generate", repositories.karlo, *arguments)
    assert status == 0
    assert "creativeml-openrail-m" in caplog.text
    model = DALLE2.from_pretrained(repositories.karlo)
    expected = model("a corgi", generator=[seed(3)], timesteps=2, return_pil_images=True)
    assert Image.open(out.strip()).tobytes() == expected.tobytes()


def test_kandinsky_takes_another_size(repositories, tmp_path, capsys):
    options = "--out", tmp_path, "--steps", 1, "--size", "24x16"
    _, out, _ = run(capsys, "generate", repositories.kandinsky, "a corgi", *options)
    assert Image.open(out.strip()).size == (24, 16)


def test_a_ddpm_draws_in_few_steps(repositories):
    steps = []
    DALLE2.from_pretrained(repositories.ddpm_flat)(callback=steps.append)
    assert (len(steps), steps[0].t, steps[-1].t) == (20, 49, 0)


def test_a_command_that_takes_no_prompt_reads_no_prior(repositories, tmp_path, capsys):
    prior = shutil.copytree(repositories.kandinsky_prior, tmp_path / "prior", ignore=lambda *_: ["prior"])
    Image.new("RGB", (20, 20), "red").save(tmp_path / "red.png")
    options = "--prior", prior, "--out", tmp_path / "out", "--steps", 2, "--num", 1
    assert run(capsys, "variations", repositories.kandinsky, tmp_path / "red.png", *options)[0] == 0


def test_karlo_needs_nothing_of_the_deprecated_pipeline(repositories, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("diffusers.pipelines.deprecated")]:
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    assert DALLE2.from_pretrained(repositories.karlo)("a dog", timesteps=(1, 1)).shape == (3, 16, 16)


@pytest.mark.parametrize("name", ["karlo", "kandinsky", "inpaint"])
def test_our_edits_work(models, name):
    model, image = models[name], torch.rand(1, 3, 16, 16)
    keep = torch.arange(16).expand(1, 16, 16) < 8
    calls = [
        lambda **options: model.variations(image, from_inversion=True, eta=0.3, **options),
        lambda **options: model.interpolate(image, 1 - image, 3, **options)[1:2],
        lambda **options: model.edit(image, "a dog", "a cat", **options),
        lambda **options: model.inpaint(image, keep, "a dog", **options),
    ]
    results = [call(timesteps=[2] * len(model.decoder.stages)) for call in calls]
    assert {result.shape for result in results} == {image.shape}
    assert torch.equal(results[3][..., :8], image[..., :8])
    assert not torch.equal(results[3], image)


def test_an_edit_keeps_the_length_of_a_raw_embedding(models, monkeypatch):
    model, image, seen = models["kandinsky"], torch.rand(1, 3, 16, 16), {}
    monkeypatch.setattr(model.decoder, "sample", lambda **given: seen.update(given) or image)
    model.edit(image, "a dog", "a cat", strength=0.7, timesteps=1)
    own = model.clip.embed_image(image).image_embed
    assert own.norm() > 2
    assert_close(seen["image_embed"].norm(), own.norm())
    assert not torch.allclose(seen["image_embed"], own, atol=0.1)


@pytest.mark.parametrize("option", [{"sampler": "dpmpp_2m"}, {"negative_text": "fog"}, {"cond_scale": 2.0}])
def test_karlo_follows_our_options(models, option):
    usual, changed = (models["karlo"]("a dog", generator=seed(), timesteps=(3, 2), **o) for o in ({}, option))
    assert not torch.allclose(usual, changed, atol=0.01)


def test_karlo_upscales_and_each_item_stands_alone(models):
    small = torch.rand(2, 3, 8, 8)
    both = models["karlo"].upscale(small, generator=[seed(1), seed(2)], timesteps=3)
    assert both.shape == (2, 3, 16, 16)
    assert_close(
        both[1:], models["karlo"].upscale(small[1:], generator=seed(2), timesteps=3), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("name", ["karlo", "inpaint"])
def test_a_saved_model_generates_the_same(models, name, tmp_path):
    models[name].save_pretrained(tmp_path)
    again = DALLE2.from_pretrained(tmp_path)
    assert again.config == models[name].config
    assert_close(*(model("a dog", generator=seed(), timesteps=2) for model in (again, models[name])))


@pytest.mark.parametrize(("name", "number"), [("karlo", 1), ("karlo", 2), ("kandinsky", 1), ("inpaint", 1)])
def test_each_unet_learns(models, name, number):
    given = models[name].decoder
    decoder = Decoder.from_config(given.config, clip=given.clip)
    decoder.load_state_dict(given.state_dict())
    weights = [weight for weight in decoder.stages[number - 1].parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.Adam(weights, 3e-3), []
    images = torch.rand(4, 3, 16, 16)
    for _ in range(8):
        torch.manual_seed(0)
        optimizer.zero_grad()
        losses.append(
            decoder(images, ["a", "dog", "a cat", ""] if name == "karlo" else None, unet_number=number)
        )
        losses[-1].backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in weights)  # Or DDP would fail.
    assert losses[-1] < 0.8 * losses[0]


def test_an_inpainting_unet_trains_on_holes_of_every_size():
    kept = random_masks(torch.empty(500, 4, 8, 8)).float().mean((1, 2, 3))
    assert kept.min() == 0
    assert 0.3 < ((kept > 0) & (kept < 1)).float().mean() < 0.9


def test_an_offloaded_model_has_one_part_at_a_time_on_the_device(repositories, monkeypatch):
    model, there, turns = DALLE2.from_pretrained(repositories.karlo), set(), {}
    expected = model("a dog", generator=seed(), timesteps=(2, 2))
    names = {model.prior.net: "prior", model.decoder.unets[0]: "unet1", model.decoder.unets[1]: "unet2"}

    def move(parts, device):  # "cpu:0" stands in for the GPU.
        moved = {names[part] for part in parts if part in names}
        there.update(moved) if device == torch.device("cpu:0") else there.difference_update(moved)

    model.offload("cpu:0")
    monkeypatch.setattr(torch.nn.ModuleList, "to", move)
    found = model(
        "a dog", generator=seed(), timesteps=(2, 2), callback=lambda at: turns.update({at.stage: [*there]})
    )
    assert turns == {name: [name] for name in names.values()}
    assert not there
    assert torch.equal(found, expected)


def test_a_gpu_has_room_while_the_weights_leave_some_for_activations(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * 2**30, 8 * 2**30))
    assert [placement.has_room(torch.device("cuda"), size * 2**30) for size in (4, 7)] == [True, False]


def test_bf16_stays_close(repositories):
    model = DALLE2.from_pretrained(repositories.kandinsky)
    exact = model("a dog", generator=seed(), timesteps=2, cond_scale=1.5)
    rough = model.to(torch.bfloat16)("a dog", generator=seed(), timesteps=2, cond_scale=1.5)
    assert (exact - rough).abs().mean() < 0.05


def test_missing_parts_are_named(repositories, tmp_path):
    image = torch.rand(1, 3, 16, 16)
    tiny_dalle2().save_pretrained(tmp_path)
    load = DALLE2.from_pretrained
    for call, words in [
        (lambda: load(repositories.kandinsky_inpaint), "decoder alone.*--prior"),
        (lambda: load(repositories.kandinsky_prior), "prior alone"),
        (lambda: load(repositories.karlo, prior=repositories.ddpm), "holds no prior"),
        (lambda: load(repositories.karlo_variations)("a dog"), "needs a prior.*--prior"),
        (lambda: load(repositories.karlo).variations(image), "--clip"),
        (lambda: load(repositories.karlo_variations).variations(image, eta=0.1), "--invert"),
        (lambda: load(repositories.kandinsky).upscale(image), "no upsampler"),
        (lambda: load(repositories.karlo, clip=tmp_path / "clip"), "raw embeddings"),
        (lambda: load(repositories.karlo, image_size=512), "at most 16 times"),
        (lambda: load(repositories.kandinsky, image_size=18), "multiple of 4"),
        (lambda: load(repositories.ddpm)("a dog"), "takes no prompt"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


def test_a_prior_alone_loads_for_training(repositories):
    models, defaults = load_model(repositories.kandinsky_prior)
    assert models.decoder is None
    assert (models.prior.clip, defaults.prior_cond_scale) == (models.clip, 4)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (
            "model_index.json",
            {"_class_name": "StableDiffusionPipeline"},
            "diffusers, of class StableDiffusionPipeline",
        ),
        ("model_index.json", {"_class_name": ["own", "Code"]}, "'Code'"),
        ("config.json", {"_class_name": "AutoencoderKL"}, "diffusers, of class AutoencoderKL"),
        ("config.json", {"model_type": "bert"}, "transformers, of type bert"),
    ],
)
def test_another_repository_gets_one_message(tmp_path, capsys, file, content, words):
    (tmp_path / file).write_text(json.dumps(content))
    status, _, error = run(capsys, "generate", tmp_path, "a dog", "--out", tmp_path / "out")
    assert (status, error.count("\n")) == (2, 1)
    assert words in error
    assert "Karlo" in error


@pytest.mark.parametrize(("command", "embeds_images"), [("generate", False), ("variations", True)])
def test_the_image_tower_counts_before_a_model_is_placed(
    repositories, command, embeds_images, tmp_path, capsys, monkeypatch
):
    model, sizes = DALLE2.from_pretrained(repositories.kandinsky), []
    monkeypatch.setattr(placement, "has_room", lambda _, size: sizes.append(size))
    Image.new("RGB", (16, 16)).save(image := tmp_path / "image.png")
    given = "a dog" if command == "generate" else image
    assert (
        run(capsys, command, repositories.kandinsky, given, "--steps", 1, "--out", tmp_path / "out")[0] == 0
    )
    other = model.clip.load_image_tower() if embeds_images else model.prior
    assert sizes == [placement.weight_bytes(model.decoder, model.clip.text_tower, other)]


def test_a_pixel_unet_may_be_saved_with_any_sampler(repositories, tmp_path):
    folder = shutil.copytree(repositories.ddpm, tmp_path / "ddpm")
    diffusers.DPMSolverMultistepScheduler(50, beta_end=0.05).save_pretrained(folder / "scheduler")
    betas = DALLE2.from_pretrained(folder).decoder.stages[0].diffusion.scheduler.betas
    assert_close(betas, torch.linspace(1e-4, 0.05, 50))


def test_a_config_file_beside_our_parts_is_not_taken_for_a_released_model(tmp_path):
    tiny_dalle2().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"minutes": 5}')
    assert DALLE2.from_pretrained(tmp_path).prior
