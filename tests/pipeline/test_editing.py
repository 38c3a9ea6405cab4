import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dalle2_train.pipeline.dalle2 import DALLE2, slerp
from diffusion_core import InputError

from .models import differ, seeds, tiny_dalle2, tiny_decoder

FINE = {"timesteps": 20}


def distance(a, b):
    return (a - b).square().mean().sqrt()


@given(st.floats(0, 3), st.floats(0, 1))
def test_slerp_turns_by_its_share_of_the_angle(angle, share):
    def at(turn):
        return 5 * torch.tensor([[math.cos(turn), math.sin(turn)]])

    assert_close(slerp(at(0), at(angle), share), at(angle * share), atol=1e-3, rtol=0)


def test_slerp_keeps_the_variance_of_noise_and_is_finite_between_opposites():
    a, b = torch.randn(2, 1, 3, 64, 64)
    assert_close(slerp(a, b, torch.linspace(0, 1, 5)).std((1, 2, 3)), torch.ones(5), atol=0.03, rtol=0)
    assert slerp(a, -a, 0.3).isfinite().all()


def test_variations_return_the_image_at_eta_0_and_stray_more_with_more(model, images):
    strays = [
        distance(model.variations(images, eta=eta, generator=seeds(0, 1), **FINE), images)
        for eta in (0, 0.3, 1)
    ]
    assert strays[0] < 0.005 < strays[1] < strays[2]


def test_variations_need_no_caption_even_if_the_decoder_reads_one(images):
    model = tiny_dalle2(reads_text=True)
    plain = model.variations(images, generator=seeds(0, 1))
    assert differ(plain, model.variations(images, text="a cat", generator=seeds(0, 1)))


def test_an_unconditional_model_varies_blends_and_inpaints(images):
    model = DALLE2(decoder=tiny_decoder(None, unconditional=True))
    assert distance(model.variations(images, eta=0, **FINE), images) < 0.005
    assert distance(model.interpolate(*images, 2, **FINE), images) < 0.005
    assert differ(model.inpaint(images, torch.rand(2, 8, 8) < 0.5), images)


def test_interpolation_goes_steadily_from_one_image_to_the_other(model, images):
    frames = model.interpolate(images[0], images[1:], 5, **FINE)
    assert distance(frames[[0, -1]], images) < 0.005
    away = torch.stack([distance(frame, images[0]) for frame in frames])
    assert (away.diff() > 0).all()


def test_interpolation_gives_upsamplers_the_same_noise_in_each_frame(cascade, images):
    frames = cascade.interpolate(images[0], images[0], 3)
    assert_close(frames, frames[:1].expand_as(frames), atol=1e-3, rtol=0)


def test_an_edit_grows_with_its_strength_from_nothing(model, images):
    changes = [
        distance(model.edit(images, "a cat", "a dog", strength=s, eta=0, **FINE), images) for s in (0, 0.5, 1)
    ]
    assert changes[0] < 0.005
    assert changes[0] < changes[1] < changes[2]


def test_inverting_methods_are_unguided_unless_asked_and_an_edit_takes_eta(model, images):
    guided = DALLE2(prior=model.prior, decoder=model.decoder, cond_scale=3.0)

    def edit(dalle2, **options):
        return dalle2.edit(images, "a cat", "a dog", generator=seeds(0, 1), **options)

    plain = edit(guided)
    assert torch.equal(plain, edit(guided, cond_scale=1.0))
    assert differ(plain, edit(guided, cond_scale=3.0))
    assert differ(plain, edit(guided, eta=0))


def test_inpainting_changes_the_hole_alone_and_follows_its_options(model, images):
    keep = torch.ones(2, 8, 8, dtype=torch.bool)
    keep[:, 2:5, 3:] = False
    plain = model.inpaint(images, keep, generator=seeds(0, 1))
    assert torch.equal((plain != images).any(1), ~keep)
    assert differ(plain, model.inpaint(images, keep, resample_times=1, generator=seeds(0, 1)))
    cat, dog = (model.inpaint(images, keep, text, generator=seeds(0, 1)) for text in ("a cat", "a dog"))
    assert differ(cat, dog)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("side", "numbers"), [(2, {2, 3}), (4, {2, 3}), (7, {2, 3}), (8, {3}), (15, {3})])
def test_upscaling_enters_the_cascade_at_the_images_size(cascade, side, numbers):
    ran = set()
    unets = enumerate(cascade.decoder.unets, 1)
    hooks = [unet.register_forward_hook(lambda *_, n=number: ran.add(n)) for number, unet in unets]
    assert cascade.upscale(torch.rand(1, 3, side, side)).shape == (1, 3, 16, 16)
    for hook in hooks:
        hook.remove()
    assert ran == numbers


def test_wrong_arguments_are_named(model, cascade, images):
    keep = torch.ones(2, 8, 8, dtype=torch.bool)
    for call, message in [
        (lambda: model.variations(images[:, :2]), r"images is float32 of shape \(2, 2, 8, 8\)"),
        (lambda: model.variations(images, eta=2), "eta is 2"),
        (lambda: model.variations(images, sampler="ddpm"), "only 'ddim'"),
        (lambda: model.variations(images, text="a cat"), "reads no text"),
        (lambda: model.interpolate(images, images[0]), "start is float32"),
        (lambda: model.interpolate(*images, frames=1), "frames is 1"),
        (lambda: model.edit(images, "a", ["a", "b", "c"]), "target_text has 3 items"),
        (lambda: model.edit(images, "a cat", "A  cat"), "cannot tell the two texts apart"),
        (lambda: model.edit(images, "a", "b", strength=-1), "strength is -1"),
        (lambda: model.inpaint(images, keep.float()), "mask is float32.*bool"),
        (lambda: model.inpaint(images, keep, negative_text="a"), "need a prompt"),
        (lambda: model.upscale(images), "no upsampler"),
        (lambda: cascade.upscale(torch.rand(1, 3, 16, 20)), "20 by 16 pixels"),
        (lambda: cascade.upscale(images, "a cat"), "read none"),
        (lambda: DALLE2(decoder=model.decoder)("a cat"), "needs a prior"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
