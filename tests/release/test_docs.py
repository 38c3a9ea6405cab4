"""Every Python example in the manual and the READMEs runs, and every relative link leads somewhere."""

import re
import shutil
from urllib.parse import unquote

import pytest
import torch
import torch.nn.functional as F

from benchmarks.extending import transformer
from dalle2_data import open_source, write_shapes
from dalle2_data.shapes.scoring import score
from dalle2_train import DecoderTrainer
from dalle2_unet import Decoder

from .projects import PACKAGES, ROOT
from .store import STORED

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(PACKAGES.glob("*/README.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# What an example says that it learns, from the names that it leaves behind.
CLAIMS = {
    "diffusion-core": lambda samples, **_: (samples.mean(0) - torch.tensor([1, -1])).abs().max() < 0.2,
    "dalle2-unet": lambda samples, images, **_: (samples - images).abs().mean() < 0.08,
    "dalle2-prior": lambda samples, image_embed, **_: (
        F.cosine_similarity(samples, image_embed[:8]).mean() > 0.8
    ),
    "dalle2-clip-adapters": lambda clip, images, text_embed, **_: (
        (clip.embed_image(images).image_embed @ text_embed[0]).argmax() == 1
    ),
}


def examples(page):
    return [
        code for language, code in FENCE.findall(page.read_text(encoding="utf-8")) if language == "python"
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page's examples are one program. It finds a run at RUN or runs/demo, and pictures at DATA."""
    for place, source in ("RUN", "run"), ("runs/demo", "run"), ("DATA", "run/data"):
        shutil.copytree(STORED / "0.1" / source, tmp_path / place)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = {}
    for code in examples(page):
        exec(compile(code, name(page), "exec"), names)
    if claim := CLAIMS.get(page.parent.name):
        assert claim(**names)


def test_the_manuals_transformer_learns_the_shapes(tmp_path):
    """From counts of the captions' words, so that no CLIP or prior has to train first."""
    write_shapes(tmp_path / "shapes", 1000)
    (batch,) = open_source(tmp_path / "shapes").scan(1000, image_size=32)
    words = sorted({word for caption in batch.captions for word in caption.split()})
    embeds = torch.tensor([[float(word in each.split()) for word in words] for each in batch.captions])
    network = transformer()(image_embed_dim=len(words))
    decoder = Decoder(network, image_size=32, predict_x_start=True, standardize_embeds=True)
    decoder.fit_embed_statistics(embeds)
    trainer = DecoderTrainer(decoder, optimizer="muon", lr=4e-3, cosine_decay_max_steps=900, use_ema=False)
    for rows in torch.randint(1000, (900, 32)):
        trainer(batch.images[rows], image_embed=embeds[rows])
        trainer.update()
    images = decoder.sample(embeds[:64], cond_scale=2, timesteps=8)
    assert score(images, batch.captions[:64]).float().mean() > 0.5  # Shuffled prompts score under 0.01.


def test_every_package_has_an_example():
    assert [page.parent.name for page in PACKAGES.glob("*/README.md") if not examples(page)] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
