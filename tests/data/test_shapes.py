from itertools import combinations

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from dalle2_data import open_source
from dalle2_data.shapes import scenes, scoring
from diffusion_core import InputError


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    scenes.write_shapes(folder, len(scenes.SEEN_PROMPTS))
    return next(open_source(folder).scan(1000, image_size=32))


def share(images, prompts):
    return scoring.score(images, prompts).float().mean().item()


def test_a_tenth_is_withheld_yet_every_pair_of_attributes_is_seen(drawn):
    assert sorted(drawn.captions) == sorted(scenes.SEEN_PROMPTS)
    assert len(scenes.UNSEEN_PROMPTS) == 36 and len(scenes.SEEN_PROMPTS) == 324
    seen, unseen = (
        {scoring._parse(p) for p in side} for side in (scenes.SEEN_PROMPTS, scenes.UNSEEN_PROMPTS)
    )
    assert not seen & unseen
    pairs = {pair for words in seen for pair in combinations(words, 2)}
    assert all(pair in pairs for words in unseen for pair in combinations(words, 2))


def test_the_rule_reads_drawn_and_slightly_blurred_images(drawn):
    assert [scoring.read_scene(image).prompt for image in drawn.images] == drawn.captions
    blurred = gaussian_blur(drawn.images[:100], 5, 0.8)
    assert share(blurred + 0.02 * torch.randn_like(blurred), drawn.captions[:100]) > 0.97
    assert share(drawn.images[:100], drawn.captions[100:200]) < 0.05


@pytest.mark.parametrize("size", [24, 64])
def test_each_attribute_is_checked_at_any_size(size):
    scene = scenes.Scene("red", "circle", "top left", "grey")
    image = torch.tensor(np.array(scenes.draw(scene, size, np.random.default_rng(0)))).permute(2, 0, 1) / 255
    changes = [{}, {"colour": "purple"}, {"shape": "square"}, {"place": "centre"}]
    prompts = [scene._replace(**change).prompt for change in changes]
    assert scoring.score(image.expand(4, -1, -1, -1), prompts).tolist() == [True, False, False, False]


def test_noise_blobs_and_clutter_score_nothing(drawn):
    images, prompts = drawn.images[:60], drawn.captions[:60]
    assert share(torch.rand_like(images), prompts) == share(images * 0, prompts) == 0
    assert share(images * torch.nan, prompts) == 0
    assert share(gaussian_blur(images, 13, 3.0), prompts) == 0
    assert share((images + images.roll(15, -1) - images[..., :1, :1]).clamp(0, 1), prompts) == 0


def test_writing_is_seeded_and_overwrites_nothing(tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        scenes.write_shapes(tmp_path / name, 3, seed=seed)
    a, b, c = (open_source(tmp_path / name).fingerprint for name in "abc")
    assert a == b != c
    with pytest.raises(InputError, match="new folder"):
        scenes.write_shapes(tmp_path / "a", 1, seed=5)
    assert open_source(tmp_path / "a").fingerprint == a
