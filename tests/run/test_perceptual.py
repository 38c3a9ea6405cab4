"""The first Unet's loss in the features of the run's CLIP."""

import pytest
import torch

from dalle2_clip_adapters import CLIP
from dalle2_clip_adapters.trainable.perceptual import perceptual_distance
from dalle2_data import open_source
from dalle2_train import train
from dalle2_train.workflow.request import Request
from diffusion_core import InputError, NoiseScheduler
from diffusion_core.diffusion import OBJECTIVES, Diffusion

from .test_plan import planned


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_loss_gains_the_distance_of_the_clean_estimate_where_the_input_is_clear(objective):
    torch.manual_seed(0)
    scheduler, clean, times = NoiseScheduler("cosine"), torch.randn(4, 3), torch.tensor([100, 500, 950, 999])
    diffusion, noise = Diffusion(scheduler, objective), torch.randn(4, 3)
    noisy, estimate = scheduler.q_sample(clean, times, noise), clean + 0.5
    output = OBJECTIVES[objective].target(
        scheduler, estimate, times, scheduler.predict_noise_from_start(noisy, times, estimate)
    )

    def loss():
        return diffusion.loss(lambda *_: output, clean, times=times, noise=noise).item()

    plain, diffusion.perceptual = loss(), lambda a, b: 8 * (a - b).square().mean(1)
    assert loss() - plain == pytest.approx(8 * 0.5**2 * 2 / 4, abs=1e-3)


@pytest.mark.parametrize("kind", [{"visual_type": "conv"}, {"visual_patch_size": 4}])
@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 24, 40)])
def test_the_distance_grows_with_the_damage_and_leaves_the_clip_alone(kind, shape):
    torch.manual_seed(0)
    sizes = {"dim_image": 32, "dim_text": 16, "visual_enc_depth": 1, "text_enc_depth": 1}
    clip = CLIP(visual_image_size=16, **kind, **sizes)
    identity, distance = clip.identity, perceptual_distance(clip)
    images, other = torch.rand(2, 3, *shape)
    damaged = images.lerp(other, torch.tensor([0, 0.2, 1])[:, None, None, None]).requires_grad_()
    same, near, far = found = distance(damaged, images)
    assert same < 1e-9 < near < far < 4
    found.sum().backward()
    assert damaged.grad[1].any() and all(weight.grad is None for weight in clip.parameters())
    assert clip.training and clip.identity == identity


@pytest.mark.parametrize(
    ("option", "has_it"),
    [
        ("seed=1", True),
        ("vqgan.unets=[2]", True),
        ("vqgan.unets=[1]", False),
        ("vqgan.train.steps=5", False),
        ("preset=collection", False),
    ],
)
def test_a_run_from_nothing_has_it_unless_its_first_unet_works_in_latents(pictures, option, has_it):
    assert bool(planned(pictures, "preset=tiny", option, image_size=64).decoder.perceptual_weight) == has_it


def test_a_vqgan_that_is_added_later_turns_it_off(pictures):
    stored = planned(pictures, "preset=tiny").model_dump(mode="json")
    vqgan = planned(pictures, "preset=tiny", "vqgan.unets=[1]").model_dump(mode="json")["vqgan"]
    assert (
        Request("run", str(pictures), (), None).laid_on(stored | {"vqgan": vqgan}).decoder.perceptual_weight
        == 0
    )


def test_it_brings_the_estimates_nearer_in_those_features(pictures, tmp_path):
    def distance_after_training(weight):
        options = {"decoder.perceptual_weight": weight, "decoder.train.steps": 40, "decoder.train.lr": 3e-3}
        model = train(pictures, tmp_path / str(weight), preset="debug", steps=5, set=options)
        stage, distance = model.decoder.stages[0].train(), perceptual_distance(model.clip)
        images = next(open_source(pictures).scan(8, image_size=stage.plan.size)).images

        def loss():
            torch.manual_seed(0)
            return stage(images, model.clip.embed_image(images)[0]).item()

        plain, stage.diffusion.perceptual = loss(), lambda a, b: distance(a / 2 + 0.5, b / 2 + 0.5)
        return loss() - plain

    assert 0 < distance_after_training(20) < 0.9 * distance_after_training(0)


def test_it_is_refused_without_a_clip(uncaptioned, tmp_path):
    with pytest.raises(InputError, match="perceptual_weight needs a CLIP"):
        train(uncaptioned, tmp_path / "run", preset="debug", set={"decoder.perceptual_weight": 1})
    assert not (tmp_path / "run").exists()
