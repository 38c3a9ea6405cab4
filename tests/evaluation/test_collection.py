"""Verdicts on drawings with known faults: made by hand, and by a small run that learns its collection."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from dalle2_data import Batch, open_source
from dalle2_prior import DiffusionPrior
from dalle2_train.evaluation.collection import Collection, Drawings
from dalle2_train.evaluation.likeness import Texture
from dalle2_train.evaluation.report.advice import Advice
from dalle2_train.evaluation.report.diagnosis import DRAWS, GENERALISES, diagnose, summary
from dalle2_train.evaluation.report.page import conclusion, write_report
from dalle2_train.evaluation.run import evaluate_run
from dalle2_unet import Decoder
from dalle2_unet.images import resize

from .test_run import change
from .toy import CONFIG, SIZE, new_decoder, train_run

COUNT = 96


def mosaics(count):
    return F.interpolate(torch.randint(256, (count, 3, 6, 6)) / 255, size=32)


def blobs(images):
    return resize(resize(images, (8, 8)), (32, 32))


def batch(images, captions, name="image"):
    keys = [f"{name} {row}" for row in range(len(images))]
    return Batch(images=images, captions=captions, image_embed=None, text_embed=None, keys=keys)


def world(captions, is_whole=True):
    """A collection, and its first samples."""
    images = mosaics(len(captions))
    collection = Collection(batch(images, captions), (255 * images).round().byte(), is_whole)
    return collection, batch(images[:COUNT], captions[:COUNT])


def judged(scores, **options):
    advice = Advice(steps={"prior": 10, "unet1": 10}, **options)
    unet = {"pictures": 0, "roughness": 0.1, "real_roughness": 0.1}
    return diagnose({"prior": {}, "unet1": unet, "collection": scores}, advice)


@pytest.fixture
def own():
    return world([f"subject {row}" for row in range(300)])


def spoiled(collection, images, share):
    """The first `share` of them have become the mean image."""
    is_spoiled = torch.arange(len(images))[:, None, None, None] < share * len(images)
    return torch.where(is_spoiled, collection.pixels.float().mean(0) / 255, images)


def test_the_real_image_has_distance_0_and_the_mean_image_1(own):
    collection, real = own
    mean = spoiled(collection, real.images, 1)
    scores = collection.scores(Drawings(real, mean, real.images))
    assert (scores["distance"], scores["reconstruction_distance"]) == pytest.approx((1, 0), abs=1e-3)
    assert (scores["recognisable"], scores["reconstruction_recognisable"], scores["lost_by_prior"]) == (
        0,
        1,
        1,
    )
    assert scores["nearest_is_right"] < 0.1


def test_a_faint_likeness_is_nearest_to_the_right_image_but_not_recognisable(own):
    collection, real = own
    faint = 0.2 * real.images + 0.8 * spoiled(collection, real.images, 1)
    scores = collection.scores(Drawings(real, faint, faint))
    assert scores["distance"] == pytest.approx(0.8, abs=1e-3)
    assert scores["nearest_is_right"] > 0.8 and scores["recognisable"] == 0


@pytest.mark.parametrize(
    ("by_both", "by_unet", "words", "command"),
    [
        (0, 0, "draws your collection.", None),
        (0.5, 0.05, "only part of your collection. The weak link is the prior", "prior"),
        (0.5, 0.5, "only part of your collection. The weak link is Unet 1", "decoder"),
        (1, 0.6, "does not draw your collection. The weak link is Unet 1", "decoder"),
        (0.14, 0.08, "most of your collection. The most is to be gained in Unet 1", "decoder"),
        (0.14, 0.06, "most of your collection. The most is to be gained in the prior", "prior"),
    ],
)
def test_the_stage_that_spoils_more_images_is_named(own, by_both, by_unet, words, command):
    collection, real = own
    drawn = (spoiled(collection, real.images, share) for share in (by_both, by_unet))
    said = summary(judged(collection.scores(Drawings(real, *drawn))))[1]
    assert words in said
    assert said.endswith(f"dalle2-train {command} DATA --out RUN --steps 40" if command else words)


def test_any_image_of_a_caption_is_right_for_it():
    collection, real = world([f"subject {row // 2}" for row in range(300)])
    twins = real.images.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    assert collection.scores(Drawings(real, twins, twins))["recognisable"] == 1


def test_a_run_that_is_meant_to_vary_its_images_is_not_held_to_their_pixels(own):
    collection, real = own
    scores = collection.scores(Drawings(real, real.images.flip(3), real.images.flip(3)))
    assert judged(scores)[DRAWS].level == "weak"
    assert judged(scores, varies=True)[DRAWS].verdict.endswith("(but not the images themselves)")


def test_a_collection_too_large_to_search_is_not_expected_by_heart():
    collection, real = world([f"subject {row}" for row in range(300)], is_whole=False)
    assert judged(collection.scores(Drawings(real, mosaics(COUNT), mosaics(COUNT))))[DRAWS].level == "good"


def test_a_held_out_caption_that_was_also_trained_on_is_no_sign_of_generalising(own):
    collection, real = own
    captions = (
        real.captions[:8] + [f"{row} subject" for row in range(8)] + [f"thing {row}" for row in range(24)]
    )
    new = batch(mosaics(40), captions, "new")
    drawn = torch.cat([real.images[:8], new.images[8:16], mosaics(24)])
    scores = collection.held_out_scores(Drawings(new, drawn))
    names = "pictures", "new_words", "recognisable", "known_words_recognisable"
    assert [scores[name] for name in names] == [32, 0.75, 0.25, 1]


def test_only_a_clip_from_elsewhere_may_vouch_for_held_out_captions(own):
    collection, real = own
    new = batch(mosaics(40), [f"thing {row}" for row in range(40)], "new")
    first = {"first_of_100": 0.9, "first_of_100_error": 0.02}
    parts = {
        "pipeline": first | {f"real_{name}": value for name, value in first.items()},
        "collection": collection.scores(Drawings(real, real.images, real.images)),
        "new_captions": collection.held_out_scores(Drawings(new, mosaics(40))),
    }
    assert diagnose(parts, Advice(own_clip=True))[GENERALISES].level == "weak"
    assert diagnose(parts, Advice(own_clip=False))[GENERALISES].level == "good"


def test_shared_captions_tell_new_images_from_copies_and_blobs():
    collection, real = world(["a mosaic"] * 300)

    def verdicts(images):
        findings = judged(collection.scores(Drawings(real, images, images)))
        return [findings[title].verdict for title in (DRAWS, GENERALISES) if title in findings]

    assert verdicts(mosaics(COUNT)) == [
        "draws images like your collection",
        "does not copy its training images",
    ]
    assert verdicts(real.images + 0.01)[1] == "copies its training images"
    for bad in blobs(mosaics(COUNT)), torch.rand_like(real.images), real.images * torch.nan:
        assert verdicts(bad) == ["draws images that are unlike your collection"]


@pytest.mark.parametrize("count", [16, 200])
def test_the_texture_distance_does_not_depend_on_the_number_of_images(count):
    texture = Texture(mosaics(512))
    assert texture.scores("distance", mosaics(count))["distance"] < 0.2
    assert texture.scores("distance", blobs(mosaics(count)))["distance"] == pytest.approx(1, abs=0.1)


def test_faint_grain_on_a_flat_ground_is_no_fault():
    flat = F.pad(resize(mosaics(608), (12, 12)), (10, 10, 10, 10), value=0.5)
    grainy = flat[512:] + 0.01 * torch.randn_like(flat[512:])
    assert Texture(flat[:512]).scores("distance", grainy)["distance"] < 0.2


def test_the_images_shown_run_from_the_best_to_the_worst_beside_the_nearest(own, tmp_path):
    collection, real = own
    drawn = real.images.clone()
    drawn[5] = real.images[9]
    first, _, last = collection.write(tmp_path, Drawings(real, drawn, real.images), 3)
    assert first.real == first.drawn == first.nearest
    assert (last.caption, last.nearest_caption, last.nearest) == ("subject 5", "subject 9", last.drawn)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A run on mosaics of four colours, each with a caption that says nothing of it."""
    folder, random = tmp_path_factory.mktemp("mosaics"), np.random.default_rng(0)
    (folder / "data").mkdir()
    for number in range(32):
        pixels = random.integers(0, 256, (2, 2, 3), np.uint8).repeat(SIZE // 2, 0).repeat(SIZE // 2, 1)
        Image.fromarray(pixels).save(folder / f"data/{number}.png")
        (folder / f"data/{number}.txt").write_text(f"{'abcdef'[number % 6]} {'uvwxyz'[number // 6]}")
    splits = open_source(folder / "data").split(12)
    train_run(folder / "run", *splits)
    return folder / "run", *splits


@pytest.fixture
def conclude(learned, tmp_path, runtime):
    _, train, held_out = learned
    shutil.copytree(learned[0], tmp_path / "run")

    def conclude():
        evaluate_run(tmp_path / "run", held_out, CONFIG, runtime, train=train)
        return conclusion(tmp_path / "run")

    return conclude


def test_a_run_that_draws_its_collection_is_not_faulted_for_overfitting(conclude, tmp_path):
    said = conclude()
    assert said.startswith("The model draws your collection, but it does not generalise to new captions.")
    page = write_report(tmp_path / "run").read_text(encoding="utf-8")
    assert "weak link" not in page and "it is overfitting" not in page
    assert "learning the training images by heart" in page
    assert page.count('alt="nearest training image"') == 16 + 12


def test_a_shuffled_prior_is_named(conclude, monkeypatch):
    sample = DiffusionPrior.sample
    monkeypatch.setattr(DiffusionPrior, "sample", lambda *one, **options: sample(*one, **options).roll(1, 0))
    assert "The weak link is the prior" in conclude()


def test_an_untrained_unet_is_named(conclude, tmp_path):
    untrained = new_decoder((4, SIZE)).stages[0].unet.state_dict()
    change(Decoder, tmp_path / "run/decoder", lambda decoder: decoder.unets[0].load_state_dict(untrained))
    said = conclude()
    assert "The weak link is Unet 1" in said and said.endswith("--out RUN --unet 1 --steps 800")
