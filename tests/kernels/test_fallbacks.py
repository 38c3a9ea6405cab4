"""Whatever torch can do with plain layers, it can do with our networks, and with the same result."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.func import functional_call, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor

from dalle2_unet.blocks import NormAct, padded_conv
from diffusion_core.layers import Linear

from ..unet.tiny import decoder, embeds, seed
from .networks import assert_agree, build, plain

pytestmark = [
    pytest.mark.usefixtures("kernels_at_any_size"),
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit", "ignore:There is a perf"
    ),
]
every_network = pytest.mark.parametrize("name", ["classic", "upsampler", "prior", "vqgan"])


@pytest.fixture(autouse=True)
def attention_with_all_derivatives():
    """Torch's own fused attention has only a first, reverse-mode derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True, **options)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_these_tests_compare_every_kernel_with_none():
    def kernels_in(output):
        seen, waiting = set(), [output.grad_fn]
        while waiting:
            if (node := waiting.pop()) and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
        return {node.name() for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)}

    model, x = build("classic")
    assert len(kernels_in(model(x))) == 4
    with plain():
        assert not kernels_in(model(x))


@every_network
def test_second_derivatives(name):
    model, x = build(name)

    def gradient_of_a_penalty():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return gradients(slope.square().sum(), model)

    with plain():
        expected = gradient_of_a_penalty()
    assert_agree(gradient_of_a_penalty(), expected)


def test_the_fused_norm_has_the_numerical_second_derivatives():
    inputs = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in ((2, 4, 2, 3), (2, 8))]
    assert torch.autograd.gradgradcheck(NormAct(2, 4).double(), inputs)


@every_network
def test_batched_gradients(name):
    model, x = build(name)
    y = model(x.requires_grad_())
    directions = torch.randn(2, *y.shape)
    expected = [torch.autograd.grad(y, x, direction, retain_graph=True)[0] for direction in directions]
    assert_agree(torch.autograd.grad(y, x, directions, is_grads_batched=True), expected)


@every_network
def test_per_sample_gradients_by_torch_func(name):
    model, x = build(name)
    inputs = torch.stack((x, 1 - x))
    per_sample = vmap(grad(lambda weights, x: functional_call(model, weights, x).sin().sum()), (None, 0))
    found = per_sample(dict(model.named_parameters()), inputs)
    for index, x in enumerate(inputs):
        assert_agree([each[index] for each in found.values()], gradients(model(x).sin().sum(), model))


@every_network
def test_forward_mode(name):
    model, x = build(name)
    tangent = torch.randn_like(x)
    with plain():
        expected = torch.autograd.functional.jvp(model, x, tangent)[1]
    assert_agree(jvp(model, (x,), (tangent,))[1], expected)
    with torch.no_grad(), forward_ad.dual_level():
        assert_agree(forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent, expected)


def by_jit(model, x, folder):
    torch.jit.trace(model, x, check_trace=False).save(folder / "traced.pt")  # Refuses Python operations.
    return torch.jit.load(folder / "traced.pt")


TRACERS = {
    "jit": by_jit,
    "make_fx": lambda model, x, _: make_fx(model)(x),
    "export": lambda model, x, _: torch.export.export(model, (x,), strict=False).module(),
    "compile": lambda model, x, _: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["standardized", "prior", "vqgan"])
def test_tracing(name, tracer, tmp_path):
    model, x = build(name)
    traced = TRACERS[tracer](model, x, tmp_path)
    assert "mkldnn" not in str(getattr(traced, "graph", ""))
    assert_agree(traced(1 - x), model(1 - x))


def test_symbolic_tracing_of_the_layers():
    layers, x = nn.Sequential(padded_conv(4, 4, 3), NormAct(2, 4), Linear(8, 8)), torch.randn(2, 4, 8, 8)
    assert_agree(torch.fx.symbolic_trace(layers)(x), layers(x))


@pytest.mark.parametrize("name", ["classic", "prior"])
def test_tensor_subclasses_as_weights(name):
    model, x = build(name)
    weights = {
        key: TwoTensor(weight.detach(), 0.9 * weight.detach()) for key, weight in model.named_parameters()
    }
    with torch.no_grad():
        found = functional_call(model, weights, x)
        assert_agree(found.a, model(x))
        assert_agree(found.b, functional_call(model, {key: both.b for key, both in weights.items()}, x))


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


def halve_by_parametrization(layer):
    parametrize.register_parametrization(layer, "weight", Halve())


def halve_by_hook(layer):
    layer.register_forward_pre_hook(lambda _, args: (args[0] / 2,))


def halve_by_a_new_forward(layer):
    forward = layer.forward
    layer.forward = lambda x: forward(x / 2)


@pytest.mark.parametrize("halve", [halve_by_parametrization, halve_by_hook, halve_by_a_new_forward])
def test_a_change_to_each_layer_reaches_the_samples(halve):
    changed, expected = (decoder(each={}) for _ in range(2))
    for layer, twin in zip(list(changed.modules()), expected.modules(), strict=True):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            halve(layer)
            twin.weight.data /= 2
    assert_agree(*(model.sample(image_embed=embeds(), generator=seed(0)) for model in (changed, expected)))
