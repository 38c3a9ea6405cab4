import copy
import math
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dalle2_unet.vqgan import autoencoder
from dalle2_unet.vqgan.vae import GRADIENT_PENALTY_WEIGHT, DiscriminatorLoss
from diffusion_core.clip import fingerprint
from diffusion_core.errors import CheckpointError

from .models import pictures, tiny_vae, train

pytest.importorskip("vector_quantize_pytorch")


def test_each_player_holds_and_trains_only_its_own_weights():
    vae = tiny_vae()
    for player, own in (
        (vae.autoencoder_loss(), vae.autoencoder),
        (vae.discriminator_loss(), vae.discriminator),
    ):
        vae.zero_grad()
        player(images=pictures()).backward()
        trained = {weight for weight in vae.parameters() if weight.grad is not None}
        assert trained == set(player.parameters()) == set(own.parameters())
        assert copy.deepcopy(player).opponent.module is player.opponent.module


@pytest.mark.parametrize(("squared", "distance"), [(False, F.l1_loss), (True, F.mse_loss)])
def test_the_validation_loss_is_pixels_plus_likeness(squared, distance):
    vae = tiny_vae(vgg=nn.AvgPool2d(4), l2_recon_loss=squared, perceptual_loss_weight=2).eval()
    with torch.no_grad():
        drawn = vae.autoencoder(pictures())[0]
        likeness = F.mse_loss(F.avg_pool2d(drawn, 4), F.avg_pool2d(pictures(), 4))
        assert_close(vae(pictures(), return_loss=True), distance(drawn, pictures()) + 2 * likeness)


def test_the_adversarial_gradient_is_the_stated_share_at_the_last_layer():
    def gradient(share):
        vae = tiny_vae(gan_loss_weight=share)
        vae(pictures(), return_loss=True).backward()
        return vae.autoencoder.decoder[-1].weight.grad

    assert (gradient(0.5) - gradient(0)).norm() / gradient(0).norm() == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(("hinge", "at_zero"), [(True, 2), (False, 2 * math.log(2))])
def test_the_discriminators_loss_and_penalty_in_closed_form(hinge, at_zero):
    vae, judge = tiny_vae(use_hinge_loss=hinge), nn.Conv2d(3, 1, 16)
    loss = DiscriminatorLoss(vae.autoencoder, judge)
    penalty = loss(pictures()) - loss(pictures(), add_gradient_penalty=False)
    assert_close(penalty, GRADIENT_PENALTY_WEIGHT * judge.weight.square().sum())
    for weight in judge.parameters():
        nn.init.zeros_(weight)
    assert loss(pictures()).item() == pytest.approx(at_zero)


def test_the_discriminator_learns_to_score_real_images_higher():
    vae = tiny_vae()
    train([vae.discriminator_loss()], steps=30)
    real, fake = (vae.discriminator(images * 2 - 1).mean() for images in (pictures(), vae(pictures())))
    assert real > fake + 1


def test_the_users_perceptual_network_is_frozen_and_never_stored():
    vgg = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    before, vae = fingerprint(vgg), tiny_vae(vgg=vgg)
    vae.train()(pictures(), return_loss=True).backward()
    assert fingerprint(vgg) == before and vgg[0].weight.grad is None
    assert vae.state_dict().keys() == tiny_vae(vgg=None).state_dict().keys()


def test_perceptual_weights_come_from_a_timm_model(tmp_path):
    timm = pytest.importorskip("timm")
    losses = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
        losses.append(tiny_vae(vgg=None, perceptual_model=str(tmp_path))(pictures(), return_loss=True))
    assert losses[0] == losses[1] != losses[2]

    (tmp_path / "model.safetensors").unlink()
    vae = tiny_vae(vgg=None, perceptual_model=str(tmp_path))
    vae(pictures())
    with pytest.raises(CheckpointError, match="perceptual_model"):
        vae(pictures(), return_loss=True)


def test_training_can_follow_a_first_loss_under_inference_mode(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    vae = tiny_vae(vgg=None, perceptual_model=str(tmp_path))
    with torch.inference_mode():
        vae.eval()(pictures(), return_loss=True)
    vae.train()(pictures(), return_loss=True).backward()
    assert all(weight.grad is not None for weight in vae.autoencoder.parameters())


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "group").as_uri(), timedelta(minutes=2), world_size=2, rank=rank
    )
    vae = tiny_vae()
    players = [
        DistributedDataParallel(player) for player in (vae.autoencoder_loss(), vae.discriminator_loss())
    ]
    optimizer = torch.optim.SGD(vae.parameters(), 0.1)
    for step in range(3):
        for player in players:
            optimizer.zero_grad()
            player(images=pictures(seed=2 * step + rank)).backward()
            optimizer.step()
    torch.save([*vae.parameters(), vae.codebook], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_stay_in_step(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second)
    assert not torch.equal(first[0], next(tiny_vae().parameters()))


@pytest.mark.parametrize("cosine", [False, True])
def test_once_training_has_begun_a_step_reads_nothing_from_the_device(monkeypatch, cosine):
    """Meta tensors have no values to read."""
    monkeypatch.setattr(autoencoder, "_CHECKED_PASSES", 2)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # The meta device has none.
    vae = tiny_vae(vq_use_cosine_sim=cosine)
    for _ in range(3):
        vae(pictures(), return_loss=True)
    vae.autoencoder.quantizer.zero.detach_()  # The library makes it a leaf, which would stay on the CPU.
    for loss in vae.to("meta").autoencoder_loss(), vae.discriminator_loss():
        loss(pictures().to("meta")).backward()
    assert all(weight.grad.is_meta for weight in vae.parameters())


def test_dead_codes_move_onto_samples_of_their_own_the_least_used_first():
    codebook = tiny_vae(vq_use_cosine_sim=False).autoencoder.quantizer._codebook
    codebook.cluster_size.fill_(1)[0, [3, 9, 20]] = torch.tensor([0.02, 0.0, 0.01])
    before, samples = codebook.embed.clone(), torch.randn(1, 2, 8)
    codebook.expire_codes_(samples)
    assert (codebook.embed != before).any(-1)[0].nonzero().flatten().tolist() == [9, 20]
    assert sorted(codebook.embed[0, [9, 20]].tolist()) == sorted(samples[0].tolist())
    moved = codebook.embed[0, 9].clone()
    codebook.update_ema()
    assert_close(codebook.embed[0, 9], moved)
