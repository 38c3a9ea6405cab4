"""Runs that start from an adapted pixel Unet, which a classifier steers."""

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from dalle2_train import DALLE2
from dalle2_train.workflow.folder import RunFolder
from dalle2_unet.pretrained.unet2d import DiffusersUnet2D
from tests.engine.forked import launch

from ..unet.outside import DDPM, randomized
from .commands import refuse, same, succeed, weights

QUICK = "--steps=2", "--set=evaluation={validation_samples: 2, samples: 2, pictures: 1, prompts: 2}"
SMALL = "prior.model={sample_timesteps: 2, net: {dim: 16, depth: 1}}", "clip.model.dim_image=32"
SMALL += "decoder.model.sample_timesteps=2", "decoder.model.unets.0.side={base_share: 0.5, unet: {dim: 8}}"


@pytest.fixture(scope="module")
def adapted(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    base = randomized(UNet2DModel(**DDPM | {"sample_size": 16}))
    DDPMPipeline(base, DDPMScheduler()).save_pretrained(folder / "base")
    options = (f"--set={each}" for each in SMALL)
    succeed("run", pictures, "--out", folder / "run", "--from", folder / "base", *QUICK, *options)
    return folder / "run"


def test_fine_tuning_suits_the_small_networks_and_replays_to_each(adapted, pictures, tmp_path, monkeypatch):
    net, seen, loss = DALLE2.from_pretrained(adapted).decoder.unets[0], [], DiffusersUnet2D.loss
    small = sum(weight.numel() for part in (net.side, net.classifier) for weight in part.parameters())
    monkeypatch.setattr("dalle2_train.workflow.origin._PRESET_SIZE", 4 * small)
    monkeypatch.setattr(DiffusersUnet2D, "loss", lambda *given: seen.append(given[-1]) or loss(*given))
    # The base's images are grey, which diffusion sees as zeros.
    monkeypatch.setattr("dalle2_train.stages.replay.resize", lambda images, _: torch.full_like(images, 0.5))
    tuning = "--set=tuning={samples: 2, sample_timesteps: 2, learn_words: false, prompts: [field]}"
    succeed("decoder", pictures, "--out", tmp_path, "--from", adapted, *QUICK, tuning)
    assert RunFolder(tmp_path).config.decoder.train[0].lr == 2e-4
    is_new = torch.stack(seen[-2:]).flatten(2).any(2)
    assert (is_new.sum(1) == 8).all()
    assert 0 < is_new[:, : net.config.side.base_batch_size].float().mean() < 1


def distil(teacher, out):
    start = "distill", teacher, "--out", out, "--sample-steps=2", "--set=distill.teacher_steps=2", *QUICK
    message = refuse(*start, "--shard")
    assert torch.distributed.get_rank() or "Give --no-shard" in message
    succeed(*start, "--no-shard")


def test_it_is_distilled_by_replicas_and_not_in_shards(adapted, tmp_path):
    assert launch(2, distil, adapted, tmp_path)
    assert not same(weights(adapted, "decoder"), weights(tmp_path, "decoder"))
    assert DALLE2.from_pretrained(tmp_path)("a red field").isfinite().all()
