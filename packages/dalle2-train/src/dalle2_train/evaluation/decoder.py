"""The final scores of the decoder and of the whole pipeline, and the images that they rest on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_unet.images import resize
from diffusion_core.clip import EmbeddedText

from ..engine.ranks import on_main
from ..engine.runtime import Runtime
from ..layout import DECODER, VQGAN, unet_stage
from ..pipeline.dalle2 import DALLE2
from ..pipeline.sampling import DecoderInputs, reconstruct
from . import batches
from .batches import Results, compared, gathered, generators, identities, pairs_of, take
from .collection import Collection, Drawings
from .config import EvaluationConfig
from .metrics import clip_score, cosines, match_rate, non_finite, numbered, pixel_scores
from .networks import NetworkMetric, score_features
from .record import PIPELINE, Comparison, Gallery, Parts, Scores, write_images
from .sampling import from_text

IMAGES_PER_PROMPT = 4


@dataclass(frozen=True)
class DecoderEvaluator:
    """`samples` are those of `source`, with their embeddings. Every process must make the same calls."""

    pipeline: DALLE2
    source: Source
    samples: Batch
    config: EvaluationConfig
    runtime: Runtime

    @property
    def conditional(self) -> bool:
        return not self.pipeline.decoder.config.unconditional

    def from_captions(self, batch: Batch) -> Tensor:
        """What a user gets for the captions, or for no prompt from an unconditional decoder."""
        return self._from_captions(batch)[0]

    def _from_captions(self, batch: Batch) -> tuple[Tensor, DecoderInputs]:
        text = self._text(batch) if self.conditional else None
        return from_text(self.pipeline, text, len(batch), generator=generators(batch, "caption"))

    def from_embeddings(self, batch: Batch, unet_number: int | None = None) -> Tensor:
        """What the cascade, or one Unet alone, generates from the real images' embeddings."""
        assert batch.images is not None
        decoder, conditions = self.pipeline.decoder, {}
        if self.conditional and batch.image_embed is not None:
            conditions["image_embed"] = batch.image_embed
        if decoder.condition_on_text_encodings:
            conditions["text_encodings"] = self._text(batch).text_encodings
        defaults, seeds = self.pipeline.config, generators(batch, "reconstruction")
        return reconstruct(decoder, defaults, batch.images, conditions, unet_number, generator=seeds)

    @cached_property
    def comparisons(self) -> Results | None:
        """A few real images, with a column of generated ones for each part that is scored."""
        stages, results = list(self.pipeline.decoder.stages), []
        for batch in self._scan(batches.at_most(self.source, self.config.pictures)):
            assert batch.images is not None
            generated = self._end_to_end(batch)
            for number in range(1, len(stages) + 1):
                alone = self.from_embeddings(batch, number) if len(stages) > 1 else generated[DECODER]
                generated[unet_stage(number)] = alone
            if latent := next((stage for stage in stages if stage.plan.vae), None):
                real = resize(batch.images.to(self.runtime.device), latent.plan.size)
                generated[VQGAN] = latent.vae.decode(latent.vae.encode(real)).float()
            results.append(Results(batch, generated))
        return gathered(results)

    def drawings(self, with_embeddings: bool = False) -> Drawings | None:
        """An image for each of `evaluation.prompts` captions and, if asked, one for each real embedding."""
        results = []
        for batch in self._scan(batches.at_most(self.source, self.config.prompt_count)):
            images, conditions = self._from_captions(batch)
            columns = {"from_caption": images}
            if with_embeddings and self.conditional:
                columns["from_embedding"] = self.from_embeddings(batch, 1)
                columns["prior_embed"] = conditions["image_embed"].float()
            results.append(Results(batch, columns))
        everyone = gathered(results)
        return everyone and Drawings(everyone.samples, **everyone.columns)

    def scores(self, metrics: list[NetworkMetric]) -> Parts:
        if not self.comparisons:
            return {}
        batch, generated = self.comparisons
        assert batch.images is not None
        parts: Parts = {}
        for number, stage in enumerate(self.pipeline.decoder.stages, start=1):
            name, real = unet_stage(number), resize(batch.images, stage.plan.size)
            if stage.plan.vae and VQGAN not in parts:
                # The Unet can do no better than its autoencoder, so each is scored for its own share.
                parts[VQGAN] = pixel_scores(generated[VQGAN], real)
                parts[VQGAN] |= self._image_match(batch, generated[VQGAN], real, by_clip=False)
                real = generated[VQGAN].nan_to_num()
            parts[name] = pixel_scores(generated[name], real)
            if self.conditional or number > 1:
                parts[name] |= self._image_match(batch, generated[name], real, by_clip=number == 1)
        for name in (DECODER, PIPELINE):
            if name in generated:
                parts[name] = non_finite(generated[name]) | self._caption_scores(batch, generated[name])
        for (part, name), value in self._network_scores(metrics).items():
            parts[part][name] = value
        return parts

    def write_comparisons(self, run: Path, collection: Collection | None) -> list[Comparison]:
        if not self.comparisons:
            return []
        samples, generated = self.comparisons
        columns = {"real": samples.images, "drawn": generated.get(PIPELINE)}
        columns["reconstruction"] = generated[DECODER] if self.conditional else None
        files = {kind: write_images(run, images) for kind, images in columns.items() if images is not None}
        rows = [
            Comparison(caption=caption, **{kind: names[row] for kind, names in files.items()})
            for row, (_, caption) in enumerate(identities(samples))
        ]
        if collection and PIPELINE in generated:
            return collection.with_nearest(run, rows, generated[PIPELINE])
        return rows

    def _network_scores(self, metrics: list[NetworkMetric]) -> dict[tuple[str, str], float]:
        """Scores by part and metric. They take all the samples, of which only the features are kept."""
        chosen = {(DECODER, each.name): each for each in metrics if self.conditional or not each.paired}
        if self.pipeline.prior:
            chosen |= {(PIPELINE, each.name): each for each in metrics if not each.paired}
        results = []
        for batch in self._scan(self.source) if chosen else ():
            assert batch.images is not None
            real, generated = batch.images.to(self.runtime.device), self._end_to_end(batch)
            features = {key: metric.features(generated[key[0]], real).cpu() for key, metric in chosen.items()}
            results.append(Results(replace(batch, images=None), features))
        everyone = gathered(results)
        return score_features(chosen, everyone.columns) if everyone else {}

    def write_galleries(self, run: Path) -> list[Gallery]:
        """Several images for each of a few captions, or one set of images if the decoder takes none."""
        count = self.config.pictures
        if self.pipeline.prior:
            row_of = {caption: row for row, caption in enumerate(self.samples.captions or self.samples.keys)}
            rows = list(row_of.values())[: math.ceil(count / IMAGES_PER_PROMPT)]
            wanted = take(self.samples, rows * min(IMAGES_PER_PROMPT, count))
        elif self.conditional:
            return []
        else:
            wanted = Batch(images=None, captions=None, image_embed=None, text_embed=None, keys=[""] * count)
        # Each image's seed comes from its key.
        wanted = replace(wanted, keys=[str(number) for number in range(len(wanted))])
        share = batches.own_share(wanted, self.config.batch_size, self.runtime)
        everyone = gathered([Results(batch, {PIPELINE: self.from_captions(batch)}) for batch in share])
        assert everyone
        prompts, images = [prompt for _, prompt in identities(everyone.samples)], everyone.columns[PIPELINE]
        sets = {prompt: images[[each == prompt for each in prompts]] for prompt in prompts}
        return on_main(lambda: [Gallery(prompt=x, pictures=write_images(run, sets[x])) for x in sets])

    def _end_to_end(self, batch: Batch) -> dict[str, Tensor]:
        generated = {DECODER: self.from_embeddings(batch)}
        return generated | {PIPELINE: self.from_captions(batch)} if self.pipeline.prior else generated

    def _text(self, batch: Batch) -> EmbeddedText:
        return batches.embedded_text(batch, self.pipeline.clip.embed_text if self.pipeline.clip else None)

    def _scan(self, source: Source) -> Iterator[Batch]:
        """This process's share, with images of the decoder's size and the embeddings made before."""
        config = self.pipeline.decoder.config
        reading = {"image_size": config.stages[-1].size, "channels": config.channels}
        rows = {sample: row for row, sample in enumerate(identities(self.samples))}
        for batch in batches.own_scan(source, self.config.batch_size, self.runtime, **reading):
            embedded = take(self.samples, [rows[sample] for sample in identities(batch)])
            yield replace(embedded, images=batch.images)

    def _embed(self, images: Tensor) -> Tensor:
        clip, chunks = self.pipeline.clip, images.split(self.config.batch_size)
        assert clip
        return torch.cat([batches.embed_images(clip, chunk.to(self.runtime.device)) for chunk in chunks])

    def _image_match(self, batch: Batch, generated: Tensor, real: Tensor, by_clip: bool) -> Scores:
        """How often a generated image is nearer to its real one than to the others."""
        if by_clip and self.pipeline.clip:
            similarity = cosines(self._embed(generated), self._embed(real))
        else:
            similarity = cosines(generated - real.mean(0), real - real.mean(0))
        images, captions = numbered(batch.keys), numbered(batch.captions or batch.keys)
        rivals = images[:, None] != images
        # Images with one caption may be nearly the same, so they are rivals only if there are no others.
        if captions.any():
            rivals &= captions[:, None] != captions
        return match_rate("picture_match", similarity, torch.arange(len(batch)), rivals)

    def _caption_scores(self, batch: Batch, generated: Tensor) -> Scores:
        """The CLIP score and the match rate, of the generated images and of the real ones."""
        if not self.pipeline.clip or batch.text_embed is None or batch.images is None:
            return {}
        pairs = pairs_of(batches.joined([replace(batch, images=None), compared(self.samples)]))
        assert pairs
        scores: Scores = {}
        for prefix, embed in ("", self._embed(generated)), ("real_", self._embed(batch.images)):
            scores[f"{prefix}clip_score"] = clip_score(embed, batch.text_embed)
            scores |= pairs.match(embed, f"{prefix}match") | pairs.first_of_100(
                embed, f"{prefix}first_of_100"
            )
        return scores
