"""The prior's network without attention."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from diffusion_core import ConfigError

from .fakes import WIDTH, seed, unit_vectors

NET = {"kind": "residual-mlp", "dim": 48, "depth": 2, "image_embed_dim": WIDTH}


def test_it_learns_both_embeddings_of_a_text_and_not_their_mean(tmp_path):
    torch.manual_seed(0)
    prior = DiffusionPrior.from_config(PriorConfig(net=NET, sample_timesteps=16, cond_drop_prob=0.1))
    text, image = unit_vectors(2, 1).repeat(32, 1), unit_vectors(4, 2)
    optimizer = torch.optim.Adam(prior.parameters(), 5e-3)
    for _ in range(300):
        optimizer.zero_grad()
        prior(text_embed=text, image_embed=image.repeat(16, 1)).backward()
        optimizer.step()
    prior.save_pretrained(tmp_path)
    found, again = (
        each.sample(text_embed=text, num_samples_per_batch=1, generator=seed(0))
        for each in (prior, DiffusionPrior.from_pretrained(tmp_path))
    )
    assert_close(found, again)
    cosines, nearest = (F.normalize(found) @ image.T).max(1)
    assert cosines.mean() > 0.95
    assert [set(nearest[first::2].tolist()) for first in (0, 1)] == [{0, 2}, {1, 3}]


@pytest.mark.parametrize("name", ["max_text_len", "num_timesteps", "self_cond"])
def test_an_input_that_it_lacks_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name} is for the transformer"):
        PriorConfig(net=NET | {name: name == "self_cond" or 1000}).resolved()
