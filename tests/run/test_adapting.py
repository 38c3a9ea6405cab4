"""A pixel Unet of diffusers that learns to take prompts."""

import pytest
import torch

from dalle2_train import DALLE2
from dalle2_train.workflow.folder import RunFolder

from .commands import succeed, train

diffusers = pytest.importorskip("diffusers")


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(
        16, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


def test_a_bare_unet_gets_a_clip_a_prior_and_an_upsampler(bare, pictures, tmp_path):
    start = "--from", bare, "--image-size", 32
    assert "Plan: clip, prior, unet1, unet2;" in train("run", pictures, tmp_path, *start, steps=3)
    assert RunFolder(tmp_path).inherited == ("unet1",)
    model = DALLE2.from_pretrained(tmp_path)
    assert model.decoder.stages[0].standardizer.mean.any()
    red, blue = (
        model(f"a {colour} field", generator=torch.Generator().manual_seed(0)) for colour in ("red", "blue")
    )
    assert red.shape == (3, 32, 32) and not torch.equal(red, blue)


def test_without_captions_it_is_fine_tuned_as_it_is(bare, uncaptioned, tmp_path):
    said = succeed(
        "run", uncaptioned, "--out", tmp_path, "--from", bare, "--steps", 1, "--set", "evaluation.pictures=1"
    )
    assert "Plan: unet1; preset finetune;" in said and "unconditional" in said
