"""The decoder's conditions, made from texts by the prior or from images by the CLIP."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dalle2_clip_adapters import CLIP
from dalle2_clip_adapters.trainable.model import unknown_words
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.clip import Clip, EmbeddedText, Text
from diffusion_core.errors import InputError
from diffusion_core.seeds import item_generators

from .config import DALLE2Config
from .options import HOST, is_guided, shared

Prompts = Text | EmbeddedText
DecoderInputs = dict[str, Tensor]  # Keywords of `Decoder.sample`.


@dataclass(frozen=True)
class ConditionEncoder:
    clip: Clip | None
    prior: DiffusionPrior | None
    decoder: Decoder
    config: DALLE2Config
    named_words: set[str]  # The unknown words that a warning has named already.

    def from_text(
        self,
        text: EmbeddedText | None,
        negative_text: Prompts | None,
        scale: float | None,
        options: dict[str, Any],
    ) -> DecoderInputs:
        """`scale` is the prior's CFG scale. A negative text acts in each model that is guided."""
        if text is None:
            if negative_text is not None or scale is not None:
                raise InputError("A negative prompt and the prior's guidance need a prompt. Give one too.")
            return {}
        batch = len(text.text_embed)
        scale = self.config.prior_cond_scale if scale is None else scale
        away = None if negative_text is None else self.embed_text("negative_text", negative_text, batch)
        if away and scale == 1 and not is_guided(options):
            raise InputError("A negative prompt acts through guidance, which is off. Set a scale above 1.")
        # The prior has generators of its own, so that a negative text leaves the decoder's noise as it is.
        generators = item_generators(options["generator"], batch, HOST)
        image_embed = self._sample_prior(text, generators, options, scale, None if scale == 1 else away)
        conditions = {"image_embed": image_embed, **self.encodings(text)}
        if away and is_guided(options):
            image_embed = self._sample_prior(away, generators, options, stage="negative_prior")
            negatives = {"image_embed": image_embed, **self.encodings(away)}
            conditions |= {f"negative_{name}": value for name, value in negatives.items()}
        return conditions

    def from_images(self, images: Tensor, text: Prompts | None) -> DecoderInputs:
        if self.decoder.config.unconditional and text is None:
            return {}
        encodings = self.encodings(self.embed_text("text", "" if text is None else text, len(images)))
        if text is None:  # A Unet sees a dropped text as all padding.
            encodings = {name: torch.zeros_like(value) for name, value in encodings.items()}
        image_embed, _ = self._needed_clip().embed_image(images.to(self.decoder.device))
        return {"image_embed": image_embed, **encodings}

    def embed_text(self, name: str, text: Prompts, batch: int | None) -> EmbeddedText:
        """Return `batch` rows, from one text for all of them or from one text each."""
        if self.decoder.config.unconditional:
            raise InputError("This model was trained without captions, so it takes no prompt. Leave it out.")
        if isinstance(text, EmbeddedText):
            embed, encodings = (tensor.to(self.decoder.device) for tensor in text)
        else:
            text = text.to(self.decoder.device) if isinstance(text, Tensor) else text
            embed, encodings = self._needed_clip().embed_text(text)
            self._warn_of_unknown_words(text)
        batch = batch or len(embed)
        if len(embed) not in (1, batch):
            raise InputError(f"{name} has {len(embed)} items, but should have 1 or {batch}.")
        return EmbeddedText(embed.expand(batch, -1), encodings.expand(batch, -1, -1))

    def encodings(self, text: EmbeddedText) -> DecoderInputs:
        return {"text_encodings": text.text_encodings} if self.decoder.condition_on_text_encodings else {}

    def _sample_prior(
        self,
        text: EmbeddedText,
        generators: Sequence[torch.Generator],
        options: dict[str, Any],
        scale: float = 1.0,
        away: EmbeddedText | None = None,
        stage: str = "prior",
    ) -> Tensor:
        if self.prior is None:
            raise InputError(
                "Generating from text needs a prior, which this model lacks. Train or import one."
            )
        reads = self.prior.config.reads_text_encodings
        return self.prior.sample(
            text_embed=text.text_embed,
            text_encodings=text.text_encodings if reads else None,
            negative_text_embed=away.text_embed if away else None,
            negative_text_encodings=away.text_encodings if away and reads else None,
            num_samples_per_batch=self.config.prior_num_samples,
            cond_scale=scale,
            generator=generators,
            **shared(options, stage),
        )

    def _warn_of_unknown_words(self, text: Text) -> None:
        if isinstance(text, Tensor) or not isinstance(self.clip, CLIP):
            return
        if words := [word for word in unknown_words(self.clip, text) if word not in self.named_words]:
            self.named_words.update(words)
            warnings.warn(
                f"This model never saw {', '.join(repr(word[:40]) for word in words)} in training, and "
                "cannot know what that means. Use the words of its captions.",
                stacklevel=2,
            )

    def _needed_clip(self) -> Clip:
        if self.clip is None:
            raise InputError(
                "This model has no CLIP. Give the one that it was trained with: --clip NAME, such as "
                "ViT-L-14/openai, or in Python a name or your own adapter as clip=."
            )
        return self.clip
