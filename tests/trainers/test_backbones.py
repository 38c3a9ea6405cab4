"""A user's backbones, and ours with LoRA layers, in the trainers."""

import pytest
import torch

from dalle2_prior import DiffusionPrior
from dalle2_train import DecoderTrainer, DiffusionPriorTrainer
from dalle2_unet import Decoder
from tests.engine.toy import assert_same
from tests.prior.mlp import MLP
from tests.unet.dit import DiT

from .models import unet

GIVEN = {"image_embed": torch.eye(8), "times": torch.arange(8) + 10}


def transformer(**options):
    decoder = Decoder(DiT(image_embed_dim=8, dim=32, depth=1), image_size=8, timesteps=20, sample_timesteps=2)
    return DecoderTrainer(decoder, **options), {
        "images": torch.rand(8, 3, 8, 8),
        "noise": torch.randn(8, 3, 8, 8),
    }


def mlp(**options):
    prior = DiffusionPrior(MLP(image_embed_dim=8, dim=32), timesteps=20, condition_on_text_encodings=False)
    return DiffusionPriorTrainer(prior, **options), {"text_embed": torch.eye(8), "noise": torch.randn(8, 8)}


def lora(**options):
    peft = pytest.importorskip("peft")
    decoder = Decoder(net := unet(), image_size=8, timesteps=20, sample_timesteps=2, learned_variance=False)
    for weight in net.parameters():  # As if it had been trained: some layers start at zero.
        weight.data += 0.05 * torch.randn_like(weight)
    layers = [name for name, layer in net.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=layers), net)
    return DecoderTrainer(decoder, **options), {
        "images": torch.rand(8, 3, 8, 8),
        "noise": torch.randn(8, 3, 8, 8),
    }


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("build", [transformer, mlp, lora])
def test_it_learns_and_goes_on_exactly_after_save_and_load(tmp_path, build, optimizer):
    def step(trainer):
        torch.manual_seed(0)
        loss = trainer(**inputs, **GIVEN)
        trainer.update()
        return loss

    (trainer, inputs), (resumed, _) = (build(optimizer=optimizer, lr=1e-2) for _ in range(2))
    losses = [step(trainer) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    trainer.save(tmp_path / "file")
    resumed.load(tmp_path / "file")
    assert step(resumed) == step(trainer)
    assert_same(resumed.engine.state_dict(), trainer.engine.state_dict())
