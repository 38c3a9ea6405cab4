import pytest
import torch
from torch.testing import assert_close

from dalle2_clip_adapters import load_clip, save_clip
from diffusion_core import CheckpointError, InputError

from .homemade import HomemadeClip


class Plain:
    """Not a module, so only its class can bring it back."""

    def __init__(self, identity="plain"):
        self.identity = identity


def test_it_comes_back_with_its_options_and_weights(tmp_path):
    clip = HomemadeClip(dim_latent=5)
    save_clip(clip, tmp_path)
    state = torch.get_rng_state()
    loaded = load_clip(tmp_path, classes=[Plain, HomemadeClip])
    assert torch.get_rng_state().equal(state) and not loaded.training
    assert_close(loaded.embed_text("a cat"), clip.embed_text("a cat"))
    with pytest.raises(CheckpointError, match=r"pass classes=\[HomemadeClip\], or .* clip="):
        load_clip(tmp_path)


def test_one_that_is_rebuilt_differently_is_refused(tmp_path):
    save_clip(Plain(), tmp_path)
    assert load_clip(tmp_path, classes=[Plain]).identity == "plain"
    save_clip(Plain("other"), tmp_path)
    with pytest.raises(InputError, match="different CLIPs"):
        load_clip(tmp_path, classes=[Plain])


def test_saving_says_what_to_pass_if_it_cannot_be_rebuilt(tmp_path):
    class Wrapping(HomemadeClip):
        def __init__(self, model):
            super().__init__()

    with pytest.warns(UserWarning, match="pass it as clip="):
        save_clip(Wrapping(None), tmp_path)
    with pytest.raises(CheckpointError, match="In Python, build it yourself"):
        load_clip(tmp_path, classes=[Wrapping])
