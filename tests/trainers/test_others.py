"""The prior's, CLIP's and the VQGAN's trainers."""

import math

import pytest
import torch
from accelerate import Accelerator

from dalle2_train.engine.config import EngineConfig
from dalle2_train.engine.errors import Diverged
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.trainers import ClipTrainer, DiffusionPriorTrainer, VQGanVAETrainer
from dalle2_train.trainers.options import Setup
from dalle2_unet import VQGanVAE
from diffusion_core.errors import InputError
from tests.engine.toy import Stream, assert_same, snapshot, train

from .models import clip, prior

TEXT = torch.eye(8)
PAIRS = {"text_embed": TEXT, "image_embed": TEXT.roll(1, dims=1)}


def steps(trainer, count, *args, **kwargs):
    losses = []
    for _ in range(count):
        losses.append(trainer(*args, **kwargs))
        trainer.update()
    return losses


def test_the_prior_learns_to_sample_each_texts_image():
    trainer = DiffusionPriorTrainer(prior(), lr=5e-3, warmup_steps=10, cosine_decay_max_steps=200)
    steps(trainer, 200, **{name: embed.repeat(4, 1) for name, embed in PAIRS.items()})
    assert trainer.step.item() == 200
    drawn = (
        trainer.sample(text_embed=TEXT, max_batch_size=3),
        trainer.p_sample_loop((8, 8), {"text_embed": TEXT}),
    )
    for embeds in drawn:
        assert torch.cosine_similarity(embeds, PAIRS["image_embed"]).mean() > 0.8


def test_in_eval_mode_a_call_measures_the_online_weights_and_nothing_more():
    trainer = DiffusionPriorTrainer(prior(), lr=1e-2, ema_update_after_step=0)
    steps(trainer, 3, **PAIRS)
    given = {**PAIRS, "times": torch.arange(8), "noise": torch.randn(8, 8)}
    loss = trainer.eval()(**given, max_batch_size=3)
    assert loss == pytest.approx(trainer.diffusion_prior(**given).item())
    assert loss != pytest.approx(trainer.ema_diffusion_prior(**given).item())
    assert all(parameter.grad is None for parameter in trainer.parameters())


@pytest.mark.parametrize(("overwrite_lr", "moves"), [(True, False), (False, True)])
def test_overwrite_lr_chooses_between_the_trainers_rate_and_the_files(tmp_path, overwrite_lr, moves):
    DiffusionPriorTrainer(prior(), lr=1e-2).save(tmp_path / "a.pt")
    trainer = DiffusionPriorTrainer(prior(), lr=0.0)
    trainer.load(f"file://{tmp_path}/a.pt", overwrite_lr=overwrite_lr)
    before = snapshot(trainer)
    steps(trainer, 1, **PAIRS)
    assert any(not torch.equal(tensor, before[name]) for name, tensor in snapshot(trainer).items()) == moves


def test_a_loaded_average_outlives_the_next_update(tmp_path, long_ema):
    options = {"ema_update_after_step": 0, "ema_update_every": 1, "lr": 1e-2}
    source, trainer = (DiffusionPriorTrainer(prior(), **options) for _ in range(2))
    steps(source, 9, **PAIRS)
    source.save(tmp_path / "a.pt")
    trainer.load(tmp_path / "a.pt")
    steps(trainer, 1, **PAIRS)
    models = source.ema_diffusion_prior, trainer.diffusion_prior, trainer.ema_diffusion_prior
    for old, online, new in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(new, 0.9 * old + 0.1 * online)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"amp": True}, torch.bfloat16),
        ({"accelerator_mixed_precision": "fp16", "device": "cpu"}, torch.float16),
        ({"accelerator": Accelerator(cpu=True)}, torch.float32),
    ],
)
def test_each_trainer_has_a_precision_of_its_own(options, dtype):
    model, seen = prior(), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    assert math.isfinite(DiffusionPriorTrainer(model, **options)(**PAIRS))
    assert dtype in seen and seen <= {dtype, torch.float32}


@pytest.mark.parametrize(
    ("mixed", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("no", torch.float32)]
)
def test_a_trainers_accelerator_has_its_device_and_precision_and_passes_them_on(mixed, dtype):
    accelerator = DiffusionPriorTrainer(prior(), device="cpu", accelerator_mixed_precision=mixed).accelerator
    assert isinstance(accelerator, Accelerator) and accelerator.mixed_precision == mixed
    with accelerator.autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == dtype
    second = DiffusionPriorTrainer(prior(), accelerator)
    assert second.accelerator is accelerator
    with second.engine.autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == dtype
    assert DiffusionPriorTrainer(prior(), device="meta").accelerator.device.type == "meta"


def test_the_workflows_setup_is_no_option_for_users():
    with pytest.raises(InputError, match="unknown option 'setup'"):
        DiffusionPriorTrainer(prior(), setup={"lr": 1e-3})


def test_accumulation_through_accelerate_is_refused_rather_than_ignored():
    with pytest.raises(InputError, match="max_batch_size"):
        DiffusionPriorTrainer(prior(), accelerator_gradient_accumulation_steps=2)


def test_to_takes_the_optimizer_and_the_average_along():
    losses = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        trainer = DiffusionPriorTrainer(prior(), lr=1e-2)
        given = {**PAIRS, "times": torch.arange(8), "noise": torch.randn(8, 8)}
        steps(trainer, 2, **given)
        losses.append(steps(trainer.to(dtype), 3, **given))
        assert trainer.ema_diffusion_prior.dtype == dtype and trainer.step == 5
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert trainer.to("meta").device.type == trainer.ema_diffusion_prior.device.type == "meta"


@pytest.mark.parametrize("target", ["cpu", torch.float64])
def test_a_move_between_a_call_and_its_update_keeps_the_gradient(target):
    weights = []
    for moved in (False, True):
        torch.manual_seed(0)
        trainer = DiffusionPriorTrainer(prior(), lr=1e-2, eps=1e-3)
        trainer(**PAIRS)
        (trainer.to(target) if moved else trainer).update()
        weights.append([weight.float() for weight in trainer.parameters()])
    torch.testing.assert_close(*weights)


def test_a_model_stays_on_the_device_that_it_was_given():
    assert DiffusionPriorTrainer(prior().to("meta")).device.type == "meta"


def test_a_loss_that_stays_non_finite_ends_in_an_error(impatient):
    trainer = DiffusionPriorTrainer(prior())
    with pytest.raises(Diverged):
        steps(trainer, 4, **PAIRS, noise=torch.full((8, 8), math.nan))


def test_so_does_a_gradient_under_a_finite_loss_and_its_file_gets_a_fresh_chance(tmp_path, impatient):
    trainer = DiffusionPriorTrainer(prior())
    hooks = [weight.register_hook(lambda gradient: gradient * math.nan) for weight in trainer.parameters()]
    with pytest.raises(Diverged):
        steps(trainer, 4, **PAIRS)
    trainer.save(tmp_path / "file")
    for hook in hooks:
        hook.remove()
    trainer.load(tmp_path / "file")
    assert all(map(math.isfinite, steps(trainer, 2, **PAIRS)))


def test_clip_learns_to_match_captions_and_pictures():
    captions = ("red", "green", "blue")
    images = torch.eye(3)[:, :, None, None].expand(3, 3, 16, 16)
    trainer = ClipTrainer(clip(), lr=3e-3)
    losses = steps(trainer, 30, captions, images)
    similarity = trainer.embed_text(captions)[0] @ trainer.embed_image(images)[0].T
    assert losses[-1] < losses[0] / 5
    assert similarity.argmax(dim=1).tolist() == [0, 1, 2]


def test_the_gradient_penalty_comes_at_every_fourth_step_for_the_trainer_and_for_fit(tmp_path, monkeypatch):
    vae = VQGanVAE(dim=8, image_size=4, layers=1, use_attn=False, perceptual_loss_weight=0, discr_layers=1)
    kind, asked = type(vae.discriminator_loss()), []
    forward = kind.forward

    def spy(self, images, add_gradient_penalty):
        asked.append(add_gradient_penalty)
        return forward(self, images, add_gradient_penalty)

    monkeypatch.setattr(kind, "forward", spy)
    steps(VQGanVAETrainer(vae), 5, torch.rand(2, 3, 4, 4))
    engines = VQGanVAETrainer(vae, setup=Setup(make_runtime("fp32"), EngineConfig())).engines
    stream = Stream(on_batch=lambda _, batch: batch.sigmoid())
    train(tmp_path, 5, engine=engines.pop("vqgan"), stream=stream, partners=engines)
    assert asked == [True, False, False, False, True] * 2


def test_the_vqgans_two_players_learn_alone_or_together_and_resume(tmp_path):
    def new():
        sizes = {"dim": 8, "image_size": 16, "layers": 1, "vq_codebook_size": 8, "vq_codebook_dim": 4}
        vae = VQGanVAE(**sizes, use_attn=False, perceptual_loss_weight=0, gan_loss_weight=0.01)
        return VQGanVAETrainer(vae, lr=(1e-2, 1e-3))

    images = torch.rand(4, 3, 1, 1).expand(4, 3, 16, 16)
    trainer = new()
    for flag, idle in (("return_loss", "discriminator"), ("return_discr_loss", "autoencoder")):
        before = snapshot(getattr(trainer.vae, idle))
        steps(trainer, 1, images, **{flag: True})
        assert_same(getattr(trainer.vae, idle).state_dict(), before)
    error, critic = (trainer.ema_vae(images) - images).abs().mean(), snapshot(trainer.vae.discriminator)
    steps(trainer, 30, images)
    assert (trainer.ema_vae(images) - images).abs().mean() < error / 2
    assert any(not torch.equal(critic[k], v) for k, v in trainer.vae.discriminator.state_dict().items())
    trainer.save(tmp_path / "a.pt")
    (resumed := new()).load(tmp_path / "a.pt")
    for each in (trainer, resumed):
        torch.manual_seed(0)
        steps(each, 2, images)
    assert_same(resumed.vae.state_dict(), trainer.vae.state_dict())
