import pytest
import torch

from dalle2_train.engine.optimizers import orthogonalise


@pytest.mark.parametrize("shape", [(32, 288), (288, 32), (32, 40)])
@pytest.mark.parametrize("decades", [0, 4, 9])
def test_each_singular_value_goes_five_times_through_the_quintic(shape, decades):
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.double), full_matrices=False)
    sizes = torch.logspace(0, -decades, min(shape), dtype=torch.double)
    expected = sizes / sizes.norm()
    for _ in range(5):
        expected = 3.4445 * expected - 4.775 * expected**3 + 2.0315 * expected**5
    found = orthogonalise((left * sizes @ right).float()[None], torch.float32)[0]
    torch.testing.assert_close(found.double(), left * expected @ right, atol=1e-3, rtol=0)
