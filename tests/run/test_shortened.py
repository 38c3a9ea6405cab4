"""The prior also learns captions that lack some of their words."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dalle2_train import train
from dalle2_train.stages.prior import shortened

from .test_plan import planned


@given(st.lists(st.sampled_from(["a", "red", "fox,", "猫"]), max_size=8), st.integers(0, 99))
def test_a_shortened_caption_keeps_some_words_in_their_order(words, seed):
    random.seed(seed)
    kept, rest = shortened(" ".join(words)).split(), iter(words)
    assert all(word in rest for word in kept)
    assert kept == words if len(words) < 2 else 0 < len(kept) < len(words)


def test_a_run_from_nothing_shortens_unless_it_has_options_for_the_transformer(pictures):
    prior = planned(pictures).prior
    assert prior.shortened_share and prior.model.net.kind == "residual-mlp"
    for prior in planned(pictures, "prior.model.net.heads=2").prior, planned(pictures, command="clip").prior:
        assert not prior.shortened_share and (prior.model.net.kind, prior.model.net.dim) == (
            "transformer",
            96,
        )


@pytest.mark.parametrize("embeddings", ["once", "on_the_fly"])
def test_a_prompt_without_a_colour_gets_one_or_the_other(tmp_path, embeddings):
    (data := tmp_path / "data").mkdir()
    for number, colour in enumerate(["red", "blue"] * 16):
        Image.new("RGB", (16, 16), colour).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text(f"{colour} paint")
    options = {"prior.train.steps": 200, "data.embeddings": embeddings}
    options |= {"clip.train.steps": 10, "evaluation.prompts": 0}
    model = train(data, tmp_path / "run", steps=1, image_size=16, set=options | {"evaluation.pictures": 2})
    ends = model.clip.embed_image(torch.eye(3)[[0, 2], :, None, None].expand(2, 3, 32, 32))[0]
    sampled = model.prior.sample(
        ["paint"] * 128, num_samples_per_batch=1, generator=torch.Generator().manual_seed(0)
    )
    away, which = (torch.cdist(sampled, ends) / torch.dist(*ends)).min(1)
    assert (away < 0.2).float().mean() > 0.8 and 16 <= which.sum() <= 112
