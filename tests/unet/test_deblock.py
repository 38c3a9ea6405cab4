import torch
from hypothesis import given
from hypothesis import strategies as st

from dalle2_unet import Decoder, Unet
from dalle2_unet.images import deblock

GRID = torch.tensor([[0.006, -0.002], [0.0, -0.004]]).repeat(1, 3, 8, 8)


def test_a_faint_grid_goes_and_ramps_and_edges_stay():
    assert torch.allclose(deblock(0.5 + GRID, 0.02), torch.tensor(0.5))
    ramp = torch.linspace(0, 1, 16).expand(1, 3, 16, 16)
    assert torch.allclose(deblock(ramp + GRID, 0.02)[..., 2:-2], ramp[..., 2:-2], atol=1e-6)
    for sharp in (ramp > 0.5).float(), 0.5 + 20 * GRID:
        assert torch.equal(deblock(sharp, 0.02), sharp)


@given(st.integers(0, 999), st.floats(0.001, 1), st.integers(1, 9))
def test_no_pixel_moves_by_more_than_half_the_limit_or_leaves_the_range(seed, contrast, side):
    images = contrast * torch.rand(2, 3, side, 7, generator=torch.Generator().manual_seed(seed))
    smoothed = deblock(images, 0.02)
    assert (smoothed - images).abs().max() <= 0.01 + 1e-6 and 0 <= smoothed.min() <= smoothed.max() <= 1


def test_a_decoder_deblocks_what_it_generates():
    def generated(limit):
        options = {"unconditional": True, "predict_x_start": True, "learned_variance": False, "timesteps": 2}
        decoder = Decoder(Unet(8, dim_mults=(1,), patch_size=2), image_size=16, deblock=limit, **options)
        decoder.unets[0].head.conv.bias.data = 2 * GRID[0, :, :2, :2].flatten()
        return decoder.sample(batch_size=1, progress=False)

    assert torch.allclose(generated(0), 0.5 + GRID) and torch.allclose(generated(0.02), torch.tensor(0.5))
