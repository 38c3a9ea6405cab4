import pytest
import torch

from .models import tiny_dalle2


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(1)
    return tiny_dalle2()


@pytest.fixture(scope="module")
def cascade():
    torch.manual_seed(1)
    return tiny_dalle2({"cond_scale": 2.0}, sizes=(4, 8, 16))


@pytest.fixture
def images():
    return 0.25 + 0.5 * torch.rand(2, 3, 8, 8)
