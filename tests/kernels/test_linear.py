import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from diffusion_core._kernels import linear


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("width", "width_out"), [(96, 256), (256, 96)])
def test_large_products_agree_with_torch_up_to_second_derivatives(width, width_out, bias):
    x = torch.randn(width, 5, 40).permute(1, 2, 0).requires_grad_()
    weight = (torch.randn(width_out, width) / width**0.5).requires_grad_()
    inputs = (x, weight, torch.randn(width_out, requires_grad=True))[: 2 + bias]

    def results(product):
        y = product(*inputs)
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), inputs)

    assert_close(results(linear), results(F.linear), atol=1e-3, rtol=1e-4)
    with torch.no_grad():
        assert_close(linear(*inputs), F.linear(*inputs))


def test_the_output_may_be_changed_in_place():
    weight = torch.randn(256, 256, requires_grad=True)
    linear(torch.ones(2, 64, 256), weight).mul_(2).sum().backward()
    assert_close(weight.grad, torch.full_like(weight, 256))
