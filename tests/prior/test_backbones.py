"""A user's backbone in the prior."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from diffusion_core import Cancelled, ConfigError

from .fakes import WIDTH, FakeClip, make_prior, seed, texts, unit_vectors
from .mlp import MLP


def mlp_prior(**options):
    torch.manual_seed(0)
    return DiffusionPrior(MLP(image_embed_dim=WIDTH, dim=64), timesteps=20, cond_drop_prob=0.1, **options)


def test_it_learns_each_texts_embedding():
    prior, text, image = mlp_prior(), unit_vectors(4, 1), unit_vectors(4, 2)
    optimizer = torch.optim.Adam(prior.parameters(), 5e-3)
    for _ in range(300):
        optimizer.zero_grad()
        prior(text_embed=text.repeat(16, 1), image_embed=image.repeat(16, 1)).backward()
        optimizer.step()
    found = prior.sample(text_embed=text, cond_scale=1.5, generator=seed(0))
    assert F.cosine_similarity(found, image).min() > 0.95


def test_it_gets_a_row_for_each_candidate_of_each_pass():
    prior, text, seen = mlp_prior(), unit_vectors(2), []
    prior.net.prepare = lambda condition: seen.append(condition) or MLP.prepare(prior.net, condition)
    prior.sample(text_embed=text, num_samples_per_batch=3, cond_scale=2)
    (condition,) = seen
    assert_close(condition.text_embed, torch.cat((text.repeat_interleave(3, 0), torch.zeros(6, WIDTH))))
    assert [each.batch for each in condition.passes] == [2, 1]


def test_it_is_saved_and_loaded_with_its_class(tmp_path):
    prior = mlp_prior(clip=FakeClip())
    prior.save_pretrained(tmp_path)
    loaded = DiffusionPrior.from_pretrained(tmp_path, clip=prior.clip, classes=[MLP])
    assert_close(*(model.sample(["a", "b"], generator=seed(0)) for model in (loaded, prior)))
    with pytest.raises(ConfigError, match=r"'mlp'.*pass classes=\["):
        DiffusionPrior.from_pretrained(tmp_path)


def test_a_config_fits_itself_to_a_clips_widths():
    ours = PriorConfig(net={"dim": 8, "depth": 1}, image_embed_dim=6).fitted(6, 5)
    theirs = PriorConfig(net={"kind": "mlp"}).resolved([MLP]).fitted(6, 5)
    assert [(each.net.image_embed_dim, each.net.text_encodings_dim) for each in (ours, theirs)] == [
        (6, 5),
        (6, None),
    ]
    with pytest.raises(ConfigError, match=r"net\.image_embed_dim is 6, but the CLIP .* give 7"):
        ours.fitted(7, 5)


def test_a_module_without_the_protocol_is_told_what_to_add():
    with pytest.raises(ConfigError, match=r"net is a Linear.*PriorBackboneConfig.*method prepare"):
        DiffusionPrior(nn.Linear(1, 1))


def test_the_callback_sees_the_candidates_and_can_cancel():
    prior, seen = make_prior(sample_timesteps=2), []
    found = prior.p_sample_loop((3, WIDTH), texts(), callback=seen.append, max_batch_size=2)
    assert [(now.stage, now.items, now.step) for now in seen] == [
        ("prior", items, step) for items in (range(2), range(2, 3)) for step in (1, 2)
    ]
    assert_close(seen[-1].preview(), found[2:])
    with pytest.raises(Cancelled):
        prior.sample(**texts(), sampler=lambda step: step.clean, callback=lambda now: False)
    assert prior.training
