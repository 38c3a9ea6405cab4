import pytest
import torch


@pytest.fixture(autouse=True)
def kernels_on_any_processor(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("diffusion_core._kernels._MOST_ROWS", 10_000)
    monkeypatch.setattr("dalle2_unet._kernels.winograd._TRAINING_GAINS", True)


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    """Lets tiny models take every kernel that large ones take."""
    monkeypatch.setattr("diffusion_core._kernels._SMALLEST_PRODUCT", 1)
    in_training = "_NARROWEST_IN_TRAINING", "_FEWEST_TRAINING_TILES", "_SMALLEST_TRAINING_PRODUCT"
    for limit in ("_NARROWEST", "_TILES_AT_ONCE", "_VALUES_AT_ONCE", "_TILES_IN_ALL", *in_training):
        monkeypatch.setattr(f"dalle2_unet._kernels.winograd.{limit}", 1)
