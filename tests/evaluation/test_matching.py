import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dalle2_train.evaluation.metrics import Pairs


def pairs(image_embed, text_embed, captions=None, keys=None):
    return Pairs(image_embed, text_embed, keys or [str(row) for row in range(len(image_embed))], captions)


def test_repeated_captions_are_not_each_others_rivals():
    kinds = torch.arange(300) % 3
    text = torch.eye(8)[kinds]
    perfect = pairs(text + 0.05 * torch.randn(300, 8), text, [str(kind) for kind in kinds.tolist()])
    scores = perfect.retrieval()
    assert scores["image_to_text_recall_at_1"] == scores["text_to_image_recall_at_1"] == 1
    assert "image_to_text_recall_at_5" not in scores
    assert perfect.match(perfect.image_embed)["match"] == 1


def test_equal_text_embeddings_count_as_one_caption_where_there_are_no_captions():
    text = torch.eye(4)[torch.arange(40) % 4]
    assert pairs(text, text).retrieval()["image_to_text_recall_at_1"] == 1


def test_every_caption_of_a_image_is_right_for_it():
    images = torch.eye(10).repeat_interleave(5, dim=0)
    keys = [str(row // 5) for row in range(50)]
    five_each = pairs(images, images + 0.05 * torch.randn(50, 10), [str(row) for row in range(50)], keys)
    assert set(five_each.retrieval().values()) == {1}
    assert five_each.match(images)["match"] == 1


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_embedding_everything_alike_earns_nothing(value):
    alike = pairs(torch.full((20, 8), value), torch.ones(20, 8), [str(row) for row in range(20)])
    assert set(alike.retrieval().values()) == {0}
    assert alike.match(alike.image_embed)["match"] == 0.5


def test_one_caption_gives_no_figure_that_could_not_fail():
    same = pairs(torch.randn(9, 4), torch.ones(9, 4), ["a photo"] * 9)
    assert same.retrieval() == same.match(same.image_embed) == {}
    assert "control_similarity" not in same.similarities(torch.randn(9, 4))


@given(count=st.integers(10, 400), kinds=st.integers(2, 400), seed=st.integers(0, 999))
def test_chance_is_a_half_for_any_number_of_samples_and_captions(count, kinds, seed):
    torch.manual_seed(seed)
    labels = torch.arange(count) % kinds
    unrelated = pairs(torch.randn(count, 16), torch.randn(kinds, 16)[labels], list(map(str, labels.tolist())))
    scores = unrelated.match(unrelated.image_embed)
    assert abs(scores["match"] - 0.5) < 4 * scores["match_error"]


def test_recall_and_match_rate_by_hand():
    images = torch.tensor([[1.0, 0.5, 0.0], [0.9, 0.5, 0.0], [0.9, 0.5, 0.1]])
    three = pairs(images, torch.eye(3), ["a", "b", "c"])
    assert three.retrieval() == pytest.approx(
        {"image_to_text_recall_at_1": 1 / 3, "text_to_image_recall_at_1": 1}
    )
    assert three.match(images)["match"] == pytest.approx((1 + 0.5 + 0) / 3)


def test_similarities_by_hand():
    images, texts = torch.eye(4)[:2], torch.tensor([[0.6, 0, 0.8, 0], [0, 0.6, 0, 0.8]])
    draws = 3 * torch.tensor([[0.8, 0.6, 0, 0], [0, 1.0, 0, 0]])
    assert pairs(images, texts, ["a", "b"]).similarities(draws) == pytest.approx(
        {
            "similarity_to_image": 0.9,
            "similarity_to_text": 0.54,
            "baseline_similarity": 0.6,
            "similarity_to_unrelated_image": 0.3,
            "control_similarity": 0.3,
        }
    )


def test_a_perfect_prior_beats_the_text_even_where_its_cosine_does_not():
    text = F.normalize(torch.randn(500, 32), dim=1)
    images, first, second = (text + 0.15 * torch.randn(500, 32) for _ in range(3))
    amid = pairs(images, text)
    cosines, spread = amid.similarities(first), amid.spread(first, second)
    assert cosines["similarity_to_image"] < cosines["baseline_similarity"] - 0.1
    assert spread["gain_over_text"] > 0.25
    assert spread["variety"] == pytest.approx(1, abs=0.03)
    assert amid.spread(text, text) == pytest.approx(
        {"gain_over_text": 0, "gain_over_text_error": 0, "variety": 0}
    )
