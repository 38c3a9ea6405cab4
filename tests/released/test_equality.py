"""Given the same noise, a released model's defaults give what its pipeline in diffusers gives."""

from inspect import signature

import diffusers
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image, to_tensor

from dalle2_train import DALLE2

from .noise import exact, shared_noise
from .repositories import read_parts

PROMPTS = ["a dog!", "blue sky"]  # "!" has the id of the padding.
TOLERANCE = {"atol": 5e-4, "rtol": 0}  # An eighth of one of a pixel's 256 levels.


def pipeline(name, folder):
    parts = {key: exact(part) if "scheduler" in key else part for key, part in read_parts(folder).items()}
    made = getattr(diffusers, name)(**parts)
    made.set_progress_bar_config(disable=True)
    return made


def as_tensor(output):
    images = torch.from_numpy(output.images).permute(0, 3, 1, 2)
    assert ((images > 0.01) & (images < 0.99)).float().mean() > 0.1, "The clamp would hide differences."
    return images


@pytest.fixture
def image():
    return to_pil_image(torch.rand(3, 16, 16))


def test_karlo(repositories):
    ours, theirs = DALLE2.from_pretrained(repositories.karlo), pipeline("UnCLIPPipeline", repositories.karlo)
    with shared_noise():
        expected = as_tensor(theirs(PROMPTS, output_type="np"))
    with shared_noise():
        assert_close(ours(PROMPTS), expected, **TOLERANCE)


def test_karlos_variations(repositories, image):
    folder = repositories.karlo_variations
    ours, theirs = DALLE2.from_pretrained(folder), pipeline("UnCLIPImageVariationPipeline", folder)
    with shared_noise():
        expected = as_tensor(theirs(image, decoder_num_inference_steps=4, output_type="np"))
    with shared_noise():  # Its upsampler keeps its seven steps.
        assert_close(ours.variations(to_tensor(image)[None], timesteps=4), expected, **TOLERANCE)


def test_kandinsky(repositories):
    ours = DALLE2.from_pretrained(repositories.kandinsky)
    prior = pipeline("KandinskyV22PriorPipeline", repositories.kandinsky_prior)
    theirs = pipeline("KandinskyV22Pipeline", repositories.kandinsky)
    usual_steps = signature(theirs.__call__).parameters["num_inference_steps"].default
    assert ours.decoder.config.sample_timesteps == usual_steps
    options = {"height": 16, "width": 16, "num_inference_steps": 12, "output_type": "np"}
    with shared_noise():
        expected = as_tensor(theirs(*prior(PROMPTS).to_tuple(), **options))
    with shared_noise():
        assert_close(ours(PROMPTS, timesteps=12), expected, **TOLERANCE)


def test_kandinskys_negative_prompt(repositories):
    ours = DALLE2.from_pretrained(repositories.kandinsky)
    prior = pipeline("KandinskyV22PriorPipeline", repositories.kandinsky_prior)
    theirs = pipeline("KandinskyV22Pipeline", repositories.kandinsky)
    with shared_noise(constant=True):
        embeds = prior("a dog", negative_prompt="fog").to_tuple()
        expected = as_tensor(theirs(*embeds, height=16, width=16, num_inference_steps=3, output_type="np"))
        assert_close(ours(["a dog"], negative_text="fog", timesteps=3), expected, **TOLERANCE)


def test_kandinskys_inpainting(repositories, image):
    ours = DALLE2.from_pretrained(repositories.kandinsky_inpaint, prior=repositories.kandinsky_prior)
    prior = pipeline("KandinskyV22PriorPipeline", repositories.kandinsky_prior)
    theirs = pipeline("KandinskyV22InpaintPipeline", repositories.kandinsky_inpaint)
    hole = torch.zeros(1, 16, 16, dtype=torch.bool)
    hole[:, 3:9, 5:12] = True
    with shared_noise():
        embed, blank = prior("a dog").to_tuple()
        options = {"height": 16, "width": 16, "num_inference_steps": 6, "output_type": "np"}
        repainted = as_tensor(theirs(embed, image, to_pil_image(hole.float()), blank, **options))
    with shared_noise():
        found = ours.inpaint(to_tensor(image)[None], ~hole, "a dog", timesteps=6)
    assert_close(found, torch.where(hole, repainted, to_tensor(image)), **TOLERANCE)


def test_a_ddpm_with_all_its_steps(repositories):
    ours, theirs = (
        DALLE2.from_pretrained(repositories.ddpm),
        pipeline("DDPMPipeline", repositories.ddpm),
    )
    with shared_noise():
        expected = as_tensor(theirs(2, num_inference_steps=50, output_type="np"))
    with shared_noise():
        assert_close(ours(batch_size=2, sampler="ddpm", timesteps=50), expected, **TOLERANCE)
