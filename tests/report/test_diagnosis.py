"""Verdicts on simulated stages, with few captions and with free text, on little data and on much."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from dalle2_train.evaluation.metrics import Pairs, pixel_scores
from dalle2_train.evaluation.report.diagnosis import diagnose, summary
from dalle2_train.evaluation.report.findings import Finding

WIDTH, TRIALS = 64, 20
DATA = pytest.mark.parametrize(("count", "captions"), [(10, 3), (10, 10), (300, 3), (300, 300)])


def world(count, captions, gap):
    """Real pairs, and the true prior. With a `gap`, texts and images fill two cones, as in a large CLIP."""
    labels = torch.arange(count) % captions
    meanings, cones = torch.randn(captions, WIDTH), gap * torch.randn(2, WIDTH)

    def draw(labels=labels):
        return F.normalize(meanings[labels] + 0.8 * torch.randn(count, WIDTH) + cones[0], dim=1)

    text = F.normalize(meanings[labels] + cones[1], dim=1)
    return Pairs(draw(), text, list(map(str, range(count))), list(map(str, labels.tolist()))), draw


def prior_finding(pairs, first, second):
    scores = pairs.match(first) | pairs.match(pairs.image_embed, "real_match")
    return diagnose({"prior": scores | pairs.similarities(first) | pairs.spread(first, second)})["Prior"]


@DATA
@pytest.mark.parametrize("gap", [0, 1])
def test_verdicts_on_priors(count, captions, gap):
    levels = {name: Counter() for name in ("true", "echo", "deaf")}
    for _ in range(TRIALS if count < 100 else 2):
        pairs, draw = world(count, captions, gap)
        deaf = [draw(torch.randint(captions, (count,))) for _ in range(2)]
        for name, draws in {"true": [draw(), draw()], "echo": [pairs.text_embed] * 2, "deaf": deaf}.items():
            levels[name][prior_finding(pairs, *draws).level] += 1
    assert set(levels["true"]) == {"good"}
    assert set(levels["echo"]) == {"weak"}
    if count > 100:
        assert set(levels["deaf"]) == {"weak"}
    assert levels["deaf"]["weak"] + levels["deaf"]["unclear"] >= 0.9 * levels["deaf"].total()


@DATA
def test_verdicts_on_clips(count, captions):
    levels = Counter()
    for _ in range(TRIALS):
        pairs, _ = world(count, captions, gap=1)
        assert diagnose({"clip": pairs.match(pairs.image_embed)})["CLIP"].level == "good"
        levels[diagnose({"clip": pairs.match(torch.randn(count, WIDTH))})["CLIP"].level] += 1
    assert levels["weak"] >= (TRIALS if count > 100 else TRIALS / 2)
    assert levels["weak"] + levels["unclear"] >= TRIALS - 1


def test_a_prior_that_beats_most_rivals_but_seldom_all_is_weak():
    pairs, _ = world(300, 300, gap=0)
    vague = pairs.image_embed + 0.36 * torch.randn(300, WIDTH)
    scores = pairs.match(vague) | pairs.match(pairs.image_embed, "real_match")
    scores |= pairs.first_of_100(vague) | pairs.first_of_100(pairs.image_embed, "real_first_of_100")
    assert scores["match"] > 0.88
    assert diagnose({"prior": scores})["Prior"].level == "weak"


def test_many_samples_just_below_the_threshold_are_not_called_too_few():
    assert diagnose({"clip": {"match": 0.764, "match_error": 0.025}})["CLIP"].level == "fair"


def test_a_clip_that_overfits_is_told_to_get_data_and_its_prior_is_not_blamed():
    clip = {"match": 0.55, "match_error": 0.09, "training_match": 1.0, "training_match_error": 0.01}
    prior = {"match": 0.5, "match_error": 0.01, "real_match": 0.55, "real_match_error": 0.09}
    findings = diagnose({"clip": clip, "prior": prior})
    assert (findings["CLIP"].level, findings["Prior"].level) == ("weak", "unclear")
    assert "Add images" in findings["CLIP"].remedy


def test_ten_held_out_of_200_images_with_free_text_convict_nobody():
    """A real run's figures: its CLIP is far better on training images, but ten samples cannot prove it."""
    clip = {"match": 0.725, "match_error": 0.104, "training_match": 0.961, "training_match_error": 0.007}
    real = {"real_match": 0.725, "real_match_error": 0.104}
    texture = {
        "roughness": 0.038,
        "roughness_error": 0.003,
        "real_roughness": 0.046,
        "real_roughness_error": 0.005,
    }
    findings = diagnose(
        {
            "clip": clip,
            "prior": real | {"match": 0.95, "match_error": 0.083},
            "unet1": texture | {"pictures": 10, "picture_match": 0.956, "picture_match_error": 0.083},
            "pipeline": real | {"match": 0.788, "match_error": 0.097},
        }
    )
    assert [finding.level for finding in findings.values()] == ["unclear", "unclear", "good", "unclear"]
    assert summary(findings)[1] == "No stage is clearly weak, but CLIP cannot be judged on so few samples."


def textured(count, grain):
    """Smooth images under more or less detail: flat outputs, or photographs."""
    smooth = F.interpolate(torch.rand(count, 3, 2, 2), size=32, mode="bilinear")
    return (smooth + grain * torch.randn(count, 3, 32, 32)).clamp(0, 1)


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize("grain", [0, 0.07])
def test_verdicts_on_pixels(count, grain):
    real = textured(count, grain)
    outputs = {
        "about the texture": textured(count, grain),
        "generates noise": torch.rand_like(real),
        "grainy": textured(count, 1.5 * grain + 0.03),
        "nearly blank": real.mean((2, 3), keepdim=True).expand_as(real),
        "nearly the same image": real[:1].expand_as(real),
        "non-finite": real / (torch.arange(count) > 0)[:, None, None, None],
    }
    for words, drawn in outputs.items():
        assert words in diagnose({"unet1": pixel_scores(drawn, real)})["Unet 1"].verdict


def test_the_summary_names_the_first_of_the_worst():
    levels = {"CLIP": "fair", "Prior": "weak", "Unet 1": "weak"}
    findings = {title: Finding(level, f"is {level}", "") for title, level in levels.items()}
    assert summary(findings) == ("weak", "The weak link is the prior: it is weak.")
