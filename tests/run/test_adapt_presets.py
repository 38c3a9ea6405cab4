"""Runs that teach an unconditional Unet of diffusers to take prompts."""

import pytest
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from dalle2_unet import Decoder

from ..unet.outside import DDPM, randomized
from .commands import succeed

BRIEF = ["prior.model.sample_timesteps=2", "decoder.model.sample_timesteps=2", "evaluation.pictures=2"]
EVERY_STEP = ["--set", "decoder.model.unets.0.side.base_share=1"]


@pytest.mark.parametrize(
    ("options", "has_side", "lr"),
    [
        (EVERY_STEP, True, 5e-5),
        ([*EVERY_STEP, "--lora", 2], True, 5e-4),
        (["--preset", "adapt-gpu"], False, 1e-4),
    ],
)
def test_the_base_moves_at_its_own_rate(options, has_side, lr, pictures, tmp_path):
    base, run = randomized(UNet2DModel(**DDPM | {"sample_size": 16})), tmp_path / "run"
    DDPMPipeline(base, DDPMScheduler()).save_pretrained(tmp_path / "base")
    options = [*options, *(f"--set={each}" for each in BRIEF)]
    succeed("run", pictures, "--out", run, "--from", tmp_path / "base", "--steps", 2, *options)
    net = Decoder.from_pretrained(run / "decoder").unets[0]
    assert (net.side is not None) == has_side == (net.embedder is None)
    assert not has_side or net.module.lr_scale * 2.5e-3 == pytest.approx(lr)
    # Adam moves a weight by at most about its rate in each step.
    moved = net.module.mid_block.resnets[0].conv1.weight - base.mid_block.resnets[0].conv1.weight
    assert 0 < moved.abs().max() < 2.1 * lr
