"""A GPU is compared with the CPU in fp32. `DALLE2_TEST_DEVICE=cpu` puts the CPU in the GPU's place."""

import os

import pytest
import torch

from ..run.commands import offline, pictures  # noqa: F401 (fixtures)


@pytest.fixture(scope="session")
def device():
    device = torch.device(os.environ.get("DALLE2_TEST_DEVICE", "cuda"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("this test needs a GPU")
    return device


@pytest.fixture(params=["bf16", "fp16"])
def precision(request, device):
    if request.param == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bf16")
    return request.param
