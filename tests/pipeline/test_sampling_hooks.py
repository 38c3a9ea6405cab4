"""`sampler=` as a step rule, and `callback=`, on every method."""

import pytest
import torch
from torch.testing import assert_close

from diffusion_core import Cancelled, InputError
from diffusion_core.sampling import ddim

from .models import differ, seeds

IMAGES = torch.rand(2, 3, 8, 8, generator=seeds(0)[0])
KEEP = torch.arange(8).expand(2, 8, 8) < 4
UNETS = ["unet1", "unet2", "unet3"]
# Each call, with the stages that it runs.
CALLS = {
    "generate": (lambda model, **kw: model("a cat", **kw), ["prior", *UNETS]),
    "negative": (
        lambda model, **kw: model("a", negative_text="b", **kw),
        ["prior", "negative_prior", *UNETS],
    ),
    "variations": (lambda model, **kw: model.variations(IMAGES, **kw), ["inversion", *UNETS]),
    "interpolate": (lambda model, **kw: model.interpolate(*IMAGES, 2, **kw), ["inversion"] * 2 + UNETS),
    "edit": (lambda model, **kw: model.edit(IMAGES, "a cat", "a dog", **kw), ["inversion", *UNETS]),
    "inpaint": (
        lambda model, **kw: model.inpaint(IMAGES, KEEP, "a", resample_times=2, **kw),
        ["prior", *UNETS],
    ),
    "upscale": (lambda model, **kw: model.upscale(IMAGES, **kw), ["unet3"]),
}
each_method = pytest.mark.parametrize(("call", "stages"), CALLS.values(), ids=CALLS)


@each_method
def test_the_callback_sees_every_step_of_every_stage_and_changes_nothing(cascade, call, stages):
    seen = []
    watched = call(cascade, callback=seen.append, generator=seeds(0)[0])
    steps = [(stage, step + 1) for stage in stages for step in range(2 if "prior" in stage else 4)]
    assert [(each.stage, each.step) for each in seen] == steps
    assert torch.equal(watched, call(cascade, generator=seeds(0)[0]))


@each_method
def test_the_callback_cancels_in_any_stage_and_the_model_stays_as_it_was(cascade, call, stages):
    before = call(cascade, generator=seeds(0)[0])
    for stage in set(stages):
        seen = []
        with pytest.raises(Cancelled):
            call(cascade, callback=lambda now, at=stage, seen=seen: seen.append(now) or now.stage != at)
        assert (seen[-1].stage, seen[-1].step) == (stage, 1)
    assert torch.equal(before, call(cascade, generator=seeds(0)[0]))


@each_method
def test_a_step_rule_samples_the_unets_and_not_the_prior(cascade, call, stages):
    ranks = set()

    def rule(step):
        ranks.add(step.noisy.ndim)
        return ddim(step, step.eta or 0)

    named = call(cascade, sampler="ddim", generator=seeds(0)[0])
    assert_close(call(cascade, sampler=rule, generator=seeds(0)[0]), named)
    assert ranks == {4}
    assert differ(call(cascade, sampler=lambda step: step.clean, generator=seeds(0)[0]), named)


def test_a_callback_that_is_no_function_is_refused(model):
    with pytest.raises(InputError, match="should be a function"):
        model("a cat", callback=True)
