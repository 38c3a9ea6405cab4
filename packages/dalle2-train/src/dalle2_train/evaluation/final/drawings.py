"""The final scores of the decoder and of the whole chain, and the pictures that they rest on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_unet.images import resize

from ...layout import unet_stage
from ..batches import Results, at_most, gathered, identities, joined, own_scan, own_share, take
from ..config import EvaluationConfig
from ..images import embed_pictures
from ..metrics.matching import clip_score, cosines, match_rate, non_finite, numbered
from ..metrics.networks import NetworkMetric, score_features
from ..metrics.pixels import pixel_scores
from ..record import Parts, Scores
from .embeddings import compared, pairs_of
from .models import Models

PICTURES_PER_PROMPT = 4


@dataclass(frozen=True)
class Drawings:
    """`samples` are those of `source`, embedded. Every process must make the same calls."""

    models: Models
    source: Source
    samples: Batch
    config: EvaluationConfig

    def redraw(self) -> Results | None:
        """A few real pictures, with what each Unet alone draws for them, and what the whole chain does."""
        results = []
        for batch in self._scan(at_most(self.source, self.config.pictures)):
            cascade = self.models.from_embeddings(batch)
            drawn = {unet_stage(1): cascade[0], "decoder": cascade[-1]}
            for stage in self.models.stages[1:]:
                alone = self.models.draw(stage, batch, batch.image_embed, batch.images, "alone")
                drawn[unet_stage(stage.plan.number)] = alone
            if self.models.prior:
                drawn["pipeline"] = self.models.from_captions(batch)
            if latent := self.models.latent_stage:
                drawn["vqgan"] = self.models.autoencoded(latent, batch)
            results.append(Results(batch, drawn))
        return gathered(results)

    def scores(self, redrawn: Results) -> Parts:
        batch, drawn = redrawn
        assert batch.images is not None
        parts = {}
        for stage in self.models.stages:
            name, real = unet_stage(stage.plan.number), resize(batch.images, stage.plan.size)
            if stage is self.models.latent_stage:
                # The Unet can do no better than its autoencoder, so each answers for its own part.
                parts["vqgan"] = pixel_scores(drawn["vqgan"], real)
                parts["vqgan"] |= self._picture_match(batch, drawn["vqgan"], real, by_clip=False)
                real = drawn["vqgan"].nan_to_num()
            parts[name] = pixel_scores(drawn[name], real)
            upsamples = bool(stage.plan.lowres_size)
            if self.models.conditional or upsamples:
                parts[name] |= self._picture_match(batch, drawn[name], real, by_clip=not upsamples)
        for name in ("decoder", "pipeline"):
            if name in drawn:
                parts[name] = non_finite(drawn[name]) | self._caption_scores(batch, drawn[name])
        return parts

    def network_scores(self, metrics: list[NetworkMetric]) -> Parts:
        """Over all the samples, of which only the features are kept."""
        models = self.models
        chosen = {("decoder", each.name): each for each in metrics if models.conditional or not each.paired}
        if models.prior:
            chosen |= {("pipeline", each.name): each for each in metrics if not each.paired}
        if not chosen:
            return {}
        results = []
        for batch in self._scan(self.source):
            assert batch.images is not None
            real = batch.images.to(models.accelerator.device)
            drawn = {"decoder": models.from_embeddings(batch)[-1]}
            if models.prior:
                drawn["pipeline"] = models.from_captions(batch)
            features = {
                (part, name): metric.features(drawn[part], real).cpu()
                for (part, name), metric in chosen.items()
            }
            results.append(Results(replace(batch, images=None), features))
        parts: Parts = {}
        if everyone := gathered(results):
            for (part, name), score in score_features(chosen, everyone.columns).items():
                parts.setdefault(part, {})[name] = score
        return parts

    def galleries(self) -> list[tuple[str | None, Tensor]]:
        """Several pictures for each of a few captions, or one set of pictures if the decoder takes none."""
        count = self.config.pictures
        if self.models.prior:
            row_of = {caption: row for row, caption in enumerate(self.samples.captions or self.samples.keys)}
            rows = list(row_of.values())[: math.ceil(count / PICTURES_PER_PROMPT)]
            wanted = take(self.samples, rows * min(PICTURES_PER_PROMPT, count))
        elif self.models.conditional:
            return []
        else:
            wanted = Batch(images=None, captions=None, image_embed=None, text_embed=None, keys=[""] * count)
        # Each picture's noise comes from its key.
        wanted = replace(wanted, keys=[str(number) for number in range(len(wanted))])
        share = own_share(wanted, self.config.batch_size, self.models.accelerator)
        everyone = gathered([Results(batch, {"drawn": self.models.from_captions(batch)}) for batch in share])
        assert everyone
        prompts = [prompt for _, prompt in identities(everyone.samples)]
        drawn = everyone.columns["drawn"]
        return [(prompt, drawn[[each == prompt for each in prompts]]) for prompt in dict.fromkeys(prompts)]

    @cached_property
    def _rows(self) -> dict[tuple[str, str | None], int]:
        return {sample: row for row, sample in enumerate(identities(self.samples))}

    def _scan(self, source: Source) -> Iterator[Batch]:
        """This process's share, with pictures of the decoder's size and the embeddings made before."""
        last = self.models.stages[-1]
        reading = {"image_size": last.plan.size, "channels": last.config.channels}
        for batch in own_scan(source, self.config.batch_size, self.models.accelerator, **reading):
            embedded = take(self.samples, [self._rows[sample] for sample in identities(batch)])
            yield replace(embedded, images=batch.images)

    def _embed(self, pictures: Tensor) -> Tensor:
        assert self.models.clip
        chunks = pictures.split(self.config.batch_size)
        return torch.cat([embed_pictures(self.models.clip, chunk) for chunk in chunks])

    def _picture_match(self, batch: Batch, drawn: Tensor, real: Tensor, by_clip: bool) -> Scores:
        """Whether each drawn picture is nearer to its real one than to the others."""
        if by_clip and self.models.clip:
            similarity = cosines(self._embed(drawn), self._embed(real))
        else:
            similarity = cosines(drawn - real.mean(0), real - real.mean(0))
        pictures, captions = numbered(batch.keys), numbered(batch.captions or batch.keys)
        rivals = pictures[:, None] != pictures
        # Pictures with one caption may be all but alike, so they are rivals only if there are no others.
        if captions.any():
            rivals &= captions[:, None] != captions
        return match_rate("picture_match", similarity, torch.arange(len(batch)), rivals)

    def _caption_scores(self, batch: Batch, drawn: Tensor) -> Scores:
        """CLIP score and the match rate."""
        if not self.models.clip or batch.text_embed is None or batch.images is None:
            return {}
        pairs = pairs_of(joined([replace(batch, images=None), compared(self.samples)]))
        assert pairs
        scores: Scores = {}
        for prefix, embed in ("", self._embed(drawn)), ("real_", self._embed(batch.images)):
            scores[f"{prefix}clip_score"] = clip_score(embed, batch.text_embed)
            scores |= pairs.match(embed, f"{prefix}match")
        return scores
