"""What the model draws for captions, set against the training images themselves."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_unet import Decoder
from dalle2_unet.images import resize

from ..engine.runtime import Runtime
from .batches import Results, at_most, gathered, own_scan, take
from .likeness import Texture, distances, means, recognition
from .metrics import RIVALS, estimate, numbered
from .record import Comparison, Scores, write_images

MOST_SEARCHED = 20_000
LARGEST_SIDE = 32
# A caption that has at most this many images says which image is meant.
MOST_PER_OWN_CAPTION = 4
_MOST_FOR_TEXTURE, _SMALLEST_TEXTURED_SIDE = 512, 16


class Drawings(NamedTuple):
    """Real samples with their images, and a row of generated results for each."""

    samples: Batch
    from_caption: Tensor
    from_embedding: Tensor | None = None  # By the first Unet alone.
    prior_embed: Tensor | None = None


@dataclass(frozen=True)
class Collection:
    """The training samples in a mixed order, with small copies of their images as bytes."""

    samples: Batch
    pixels: Tensor
    is_whole: bool

    @classmethod
    def read(cls, train: Source, decoder: Decoder, size: int, runtime: Runtime) -> "Collection | None":
        """Every process calls this. The first Unet's size is read, since training has cached that."""
        sides, results = decoder.config.stages[0].size, []
        shrink = max(max(sides) / LARGEST_SIDE, 1)
        small = max(round(sides[0] / shrink), 1), max(round(sides[1] / shrink), 1)
        reading = {"image_size": sides, "channels": decoder.config.channels}
        for batch in own_scan(at_most(train, MOST_SEARCHED), size, runtime, **reading):
            assert batch.images is not None
            captions = None if decoder.config.unconditional else batch.captions
            named = Batch(images=None, captions=captions, image_embed=None, text_embed=None, keys=batch.keys)
            results.append(Results(named, {"pixels": _levels(batch.images, small).round().byte()}))
        everyone = gathered(results)
        return everyone and cls(everyone.samples, everyone.columns["pixels"], train.count <= MOST_SEARCHED)

    @cached_property
    def has_own_captions(self) -> bool:
        """Whether most captions name one image, and the images are few enough for a model to learn each."""
        if not (self.is_whole and self.samples.captions):
            return False
        labels = numbered(self.samples.captions)
        return labels.bincount()[labels].median().item() <= MOST_PER_OWN_CAPTION and bool(labels.any())

    def scores(self, drawn: Drawings) -> Scores:
        """Of images for training captions, or for no prompt."""
        scores: Scores = {"pictures": len(drawn.samples), "searched": len(self.samples)}
        for prefix, images in ("", drawn.from_caption), ("reconstruction_", drawn.from_embedding):
            if images is not None and min(self.pixels.shape[2:]) >= _SMALLEST_TEXTURED_SIDE:
                scores |= self._texture.scores(f"{prefix}texture_distance", self._levels(images) / 255)
        if not self.has_own_captions or drawn.from_embedding is None:
            return scores | self._neighbours(drawn)
        whole, alone = (
            self._recognition(drawn.samples, x) for x in (drawn.from_caption, drawn.from_embedding)
        )
        scores |= means(whole) | means(alone, "reconstruction_") | self._prior(drawn)
        return scores | estimate("lost_by_prior", alone["recognisable"] - whole["recognisable"], (-1, 1))

    def held_out_scores(self, drawn: Drawings) -> Scores:
        """Of images for held-out captions. One that a training image has too is not new, and is left out."""
        is_new = ~self._same(drawn.samples, "captions").any(1)
        if not is_new.any():
            return {}
        samples = take(drawn.samples, is_new.nonzero()[:, 0].tolist())
        columns = self._recognition(samples, drawn.from_caption[is_new])
        known = {word for caption in self.samples.captions or () for word in _words(caption)}
        is_known = torch.tensor([_words(caption) <= known for caption in samples.captions or ()])
        scores = {"pictures": len(samples), "new_words": 1 - is_known.double().mean().item()}
        if is_known.any():
            scores |= means({"recognisable": columns["recognisable"][is_known]}, "known_words_")
        return scores | means(columns)

    def write(self, run: Path, drawn: Drawings, count: int) -> list[Comparison]:
        """`count` rows that span the range from the best to the worst, or else from the likeliest copy."""
        if self.has_own_captions:
            order = self._recognition(drawn.samples, drawn.from_caption)["distance"].argsort()
        else:
            order = self._distances(drawn.from_caption).amin(1).argsort()
        rows = order[torch.linspace(0, len(order) - 1, min(count, len(order))).round().long()]
        columns = {"drawn": drawn.from_caption}
        # A shared caption does not ask for the image that it came with.
        if self.has_own_captions and drawn.samples.images is not None and drawn.from_embedding is not None:
            columns |= {"real": drawn.samples.images, "reconstruction": drawn.from_embedding}
        files = {kind: write_images(run, images[rows]) for kind, images in columns.items()}
        captions = self.samples.captions and drawn.samples.captions
        shown = [
            Comparison(
                caption=captions[row] if captions else None, **{kind: files[kind][at] for kind in files}
            )
            for at, row in enumerate(rows.tolist())
        ]
        return self.with_nearest(run, shown, drawn.from_caption[rows])

    def with_nearest(self, run: Path, rows: list[Comparison], images: Tensor) -> list[Comparison]:
        """Adds to each row the training image that is nearest to its one of `images`."""
        nearest, captions = self._distances(images).argmin(1), self.samples.captions
        files = write_images(run, self.pixels[nearest] / 255)
        return [
            row.replace(nearest=file, nearest_caption=captions[index] if captions else None)
            for row, file, index in zip(rows, files, nearest.tolist(), strict=True)
        ]

    def _recognition(self, samples: Batch, images: Tensor) -> dict[str, Tensor]:
        """Any training image with the same caption is right too."""
        assert samples.images is not None
        real, generated = self._levels(samples.images).round(), self._levels(images)
        to_all, fits = self._distances(images), self._same(samples, "captions")
        is_rival = ~(fits | self._same(samples, "keys"))
        is_rival &= is_rival.cumsum(1) <= RIVALS
        to_own, which = torch.cat(
            [distances(generated, real).diagonal()[:, None], to_all.masked_fill(~fits, torch.inf)], dim=1
        ).min(1)
        own = torch.where((which > 0)[:, None, None, None], self.pixels[which - 1], real)
        from_mean = distances(own, self._mean[None])[:, 0]
        return recognition(to_own, to_all.masked_fill(~is_rival, torch.inf).amin(1), from_mean)

    def _prior(self, drawn: Drawings) -> Scores:
        """The same distance among embeddings, which shows a poor prior even before a poor Unet."""
        real, sampled, captions = drawn.samples.image_embed, drawn.prior_embed, drawn.samples.captions
        if real is None or sampled is None or not captions or len(real) < 2:
            return {}
        is_single = self._same(drawn.samples, "captions").sum(1) == 1
        shares = (sampled.nan_to_num(0, 0, 0) - real).norm(dim=1) / (real - real.mean(0)).norm(dim=1)
        return estimate("prior_distance", shares[is_single]) if is_single.any() else {}

    def _neighbours(self, drawn: Drawings) -> Scores:
        """Compares the nearest training image of each generated image with that of each real one."""
        samples = drawn.samples
        assert samples.images is not None
        generated = self._distances(drawn.from_caption).min(1)
        real = self._distances(samples.images).masked_fill(self._same(samples, "keys"), torch.inf).min(1)
        scores = estimate("novelty", generated.values / real.values.mean())
        if self.samples.captions and not (fits := self._same(samples, "captions")).all():
            for prefix, nearest in ("", generated), ("real_", real):
                agrees = fits.take_along_dim(nearest.indices[:, None], dim=1)[:, 0]
                scores |= means({"neighbour_agrees": agrees.double()}, prefix)
        return scores

    def _same(self, samples: Batch, field: str) -> Tensor:
        """(samples, training samples): whether they have the same value of `field`."""
        labels = numbered([*getattr(samples, field), *getattr(self.samples, field)])
        return labels[: len(samples), None] == labels[len(samples) :]

    def _levels(self, images: Tensor) -> Tensor:
        return _levels(images, (self.pixels.shape[2], self.pixels.shape[3]))

    def _distances(self, images: Tensor) -> Tensor:
        return distances(self._levels(images), self.pixels)

    @cached_property
    def _mean(self) -> Tensor:
        return sum((chunk.sum(0) for chunk in self.pixels.split(1000)), torch.zeros(())) / len(self.pixels)

    @cached_property
    def _texture(self) -> Texture:
        return Texture(self.pixels[:_MOST_FOR_TEXTURE] / 255)


def _levels(images: Tensor, size: tuple[int, int]) -> Tensor:
    """From 0 to 255. Generated images may not be finite."""
    return resize(images.nan_to_num().clamp(0, 1), size) * 255


def _words(caption: str) -> set[str]:
    return set(re.findall(r"\w+", caption.casefold()))
