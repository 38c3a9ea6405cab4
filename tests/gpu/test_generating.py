import copy

import pytest
import torch

from dalle2_train.pipeline.placement import set_precision
from diffusion_core.seeds import item_generators, randn

from ..pipeline.models import seeds, tiny_dalle2

pytestmark = pytest.mark.cuda

IMAGES = 0.25 + 0.5 * torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
KEEP = torch.ones(2, 16, 16, dtype=torch.bool).tril()
METHODS = {
    **{
        sampler: lambda model, seeds, sampler=sampler: model(
            ["a cat", "a dog"], sampler=sampler, generator=seeds
        )
        for sampler in ("ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde")
    },
    "negative": lambda model, seeds: model(["a cat", "a dog"], negative_text="red", generator=seeds),
    "variations": lambda model, seeds: model.variations(IMAGES, generator=seeds),
    "interpolate": lambda model, seeds: model.interpolate(*IMAGES, 3, generator=seeds[0]),
    "edit": lambda model, seeds: model.edit(IMAGES, "a cat", "a dog", generator=seeds),
    "inpaint": lambda model, seeds: model.inpaint(IMAGES, KEEP, "a cat", resample_times=2, generator=seeds),
    "upscale": lambda model, seeds: model.upscale(IMAGES[..., ::2, ::2], generator=seeds),
}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(1)
    return tiny_dalle2({"cond_scale": 2.0, "prior_num_samples": 1}, sizes=(8, 16), reads_text=True).eval()


def test_a_seed_gives_the_same_noise(device):
    there, here = (
        randn((2, 3, 8), item_generators(seeds(1, 2), 2), d) for d in (device, torch.device("cpu"))
    )
    assert torch.equal(there.cpu(), here)


def assert_near_the_cpu(method, placed, model):
    """Rounding must matter far less than the seed does."""
    exact, other = (METHODS[method](model, seeds(*numbers)) for numbers in [(1, 2), (3, 4)])
    error = (METHODS[method](placed, seeds(1, 2)).cpu() - exact).abs().mean()
    assert error < 0.02 * (other - exact).abs().mean()


@pytest.mark.parametrize("method", METHODS)
def test_a_method_gives_the_cpus_images(model, method, device, precision):
    placed = copy.deepcopy(model)
    set_precision(placed, precision, device)
    assert_near_the_cpu(method, placed.to(device), model)


@pytest.mark.parametrize("method", ["ddpm", "edit", "inpaint"])
def test_so_does_a_model_that_visits_the_device_in_parts(model, method, device):
    placed = copy.deepcopy(model)
    set_precision(placed, "auto", device)
    assert_near_the_cpu(method, placed.offload(device), model)
