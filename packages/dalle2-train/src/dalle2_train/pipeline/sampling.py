"""The steps of a pipeline call: its options, the decoder's conditions, and decoding them into images."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from dalle2_clip_adapters import CLIP
from dalle2_clip_adapters.trainable.model import unknown_words
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config.decoder import per_unet
from diffusion_core.clip import Clip, EmbeddedText, Text
from diffusion_core.errors import InputError, unknown_name
from diffusion_core.layers import visiting
from diffusion_core.sampling import Callback, Sampler
from diffusion_core.seeds import Generators, item_generators

from .config import DALLE2Config

_MOST_NAMED_WORDS = 6
Prompts = Text | EmbeddedText
Settings = dict[str, Any]  # The options as keywords of `Decoder.sample`.
DecoderInputs = dict[str, Tensor]  # Its conditions, also as keywords.


class Options(TypedDict, total=False):
    """Each is as in `Decoder.sample`. One that is left out or `None` takes the model's default.

    `sampler` and `timesteps` are for the decoder alone, and `callback` sees the steps of every model.
    """

    cond_scale: float | Sequence[float] | None
    guidance_rescale: float | None
    generator: Generators
    sampler: Sampler | None
    timesteps: int | Sequence[int | None] | None
    max_batch_size: int | None
    one_unet_in_gpu_at_time: bool
    progress: bool
    callback: Callback | None


def resolve(given: Mapping[str, Any], config: DALLE2Config, batch: int, method: Callable) -> Settings:
    """Turn the options given to `method` into keywords for `Decoder.sample`, with a generator per image."""
    if unknown := given.keys() - Options.__annotations__:
        known = {*Options.__annotations__, *inspect.signature(method).parameters} - {"options"}
        raise InputError(unknown_name("keyword", min(unknown), known))
    options = {name: value for name, value in given.items() if value is not None}
    options.setdefault("cond_scale", config.cond_scale)
    options.setdefault("guidance_rescale", config.guidance_rescale if _is_guided(options) else 0.0)
    return options | {"generator": item_generators(options.get("generator"), batch)}


def _is_guided(options: Settings) -> bool:
    scale = options["cond_scale"]
    return any(each != 1 for each in (scale if isinstance(scale, Sequence) else [scale]))


def _shared(options: Settings, stage: str) -> Settings:
    """The options that the prior and the inversion share with the decoder. The callback is told `stage`."""
    keywords: Settings = {name: options[name] for name in ("max_batch_size", "progress") if name in options}
    if callable(callback := options.get("callback")):
        keywords["callback"] = lambda progress: callback(progress._replace(stage=stage))
    return keywords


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
        negative: Prompts | None,
        scale: float | None,
        options: Settings,
        steps: int | None = None,
    ) -> DecoderInputs:
        """`scale` and `steps` are the prior's. A negative text acts in each model that is guided."""
        if text is None:
            if negative is not None or scale is not None or steps is not None:
                raise InputError(
                    "A negative prompt and the prior's guidance and steps need a prompt. Give one too."
                )
            return {}
        batch = len(text.text_embed)
        scale = self.config.prior_cond_scale if scale is None else scale
        away = None if negative is None else self.embed_text("negative_text", negative, batch)
        if away and scale == 1 and not _is_guided(options):
            raise InputError("A negative prompt acts through guidance, which is off. Set a scale above 1.")
        if (prior := self.prior) is None:
            raise InputError(
                "Generating from text needs a prior. Train or import one, or name one: --prior NAME."
            )
        reads = prior.config.reads_text_encodings
        # The prior has generators of its own, so that a negative text leaves the decoder's noise as it is.
        generators = item_generators(options["generator"], batch)

        def sample(stage: str, text: EmbeddedText, scale: float, away: EmbeddedText | None) -> DecoderInputs:
            text, away = _moved(text, prior.device), _moved(away, prior.device) if away else None
            image_embed = prior.sample(
                text_embed=text.text_embed,
                text_encodings=text.text_encodings if reads else None,
                negative_text_embed=away.text_embed if away else None,
                negative_text_encodings=away.text_encodings if away and reads else None,
                num_samples_per_batch=self.config.prior_num_samples,
                cond_scale=scale,
                timesteps=self.config.prior_timesteps if steps is None else steps,
                generator=generators,
                **_shared(options, stage),
            )
            return {"image_embed": image_embed, **self.encodings(text)}

        with visiting(prior, self.decoder._sampling_device):
            conditions = sample("prior", text, scale, None if scale == 1 else away)
            negatives = sample("negative_prior", away, 1.0, None) if away and _is_guided(options) else {}
        return conditions | {f"negative_{name}": value for name, value in negatives.items()}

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
            embed, encodings = _moved(text, self.decoder.device)
        else:
            text = text.to(self.decoder.device) if isinstance(text, Tensor) else text
            embed, encodings = self._needed_clip().embed_text(text)
            if isinstance(self.clip, CLIP) and not isinstance(text, Tensor):
                self._warn_once(unknown_words(self.clip, text))
        batch = batch or len(embed)
        if len(embed) not in (1, batch):
            raise InputError(f"{name} has {len(embed)} items, but should have 1 or {batch}.")
        return EmbeddedText(embed.expand(batch, -1), encodings.expand(batch, -1, -1))

    def encodings(self, text: EmbeddedText) -> DecoderInputs:
        return {"text_encodings": text.text_encodings} if self.decoder.condition_on_text_encodings else {}

    def _warn_once(self, unknown: Iterable[str]) -> None:
        if words := [word for word in unknown if word not in self.named_words]:
            self.named_words.update(words)
            named = ", ".join(repr(word[:40]) for word in words[:_MOST_NAMED_WORDS])
            named += f" and {more:,} more words" if (more := len(words) - _MOST_NAMED_WORDS) > 0 else ""
            message = f"This model never saw {named} in training, and cannot know what that means."
            warnings.warn(f"{message} Use the words of its captions.", stacklevel=2)

    def _needed_clip(self) -> Clip:
        if self.clip is None:
            raise InputError(
                "This model has no CLIP. Give the one that it was trained with: --clip NAME, such as "
                "ViT-L-14/openai, or in Python a name or your own adapter as clip=."
            )
        return self.clip


def _moved(text: EmbeddedText, device: torch.device) -> EmbeddedText:
    return EmbeddedText(*(tensor.to(device) for tensor in text))


def _to_decoder_range(decoder: Decoder, images: Tensor) -> Tensor:
    return images if decoder.config.auto_normalize_img else images * 2 - 1


def decode(decoder: Decoder, **keywords: Any) -> Tensor:
    """Call `Decoder.sample`, and refuse a result that would be saved as black pixels."""
    images = decode_unchecked(decoder, **keywords)
    if not images.is_meta and not images.isfinite().all():
        raise InputError(
            "The model generated pixels that are not finite numbers. If its training diverged, use "
            "`dalle2-train export RUN --best` or train with a lower learning rate. Else lower the guidance, "
            "and use fp32 or bf16."
        )
    return images.clamp(0, 1)


def decode_unchecked(decoder: Decoder, **keywords: Any) -> Tensor:
    """In [0, 1] but not clamped, whichever range of pixel values the decoder was trained on."""
    for name in keywords.keys() & {"image", "inpaint_image"}:
        keywords[name] = _to_decoder_range(decoder, keywords[name])
    images = decoder.sample(**keywords)
    return images if decoder.config.auto_normalize_img else (images + 1) / 2


def invert(decoder: Decoder, images: Tensor, conditions: DecoderInputs, options: Settings) -> Tensor:
    """The noise from which the first Unet generates `images` again."""
    keywords: Settings = {name: options[name] for name in ("cond_scale", "timesteps")} | conditions
    return decoder.invert(_to_decoder_range(decoder, images), **keywords, **_shared(options, "inversion"))


def reconstruct(
    decoder: Decoder,
    defaults: DALLE2Config,
    images: Tensor,
    conditions: dict[str, Tensor],
    unet_number: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Generate `images` again from their own `conditions`, in place of the prior's output.

    With `unet_number`, only that Unet runs. An upsampler then enlarges a small copy of the images.
    """
    keywords: dict[str, Any] = {**conditions, "batch_size": len(images)}
    if unet_number is not None:
        unet = decoder.config.unets[unet_number - 1]
        guided = unet.cond_on_image_embeds or unet.cond_on_text_encodings
        scale = per_unet("cond_scale", defaults.cond_scale, len(decoder.stages))[unet_number - 1]
        defaults = defaults.replace(cond_scale=scale if guided else 1.0)
        keywords |= {"start_at_unet_number": unet_number, "stop_at_unet_number": unet_number}
        keywords |= {"image": images} if unet_number > 1 else {}
    # It serves validation, where a result that is not finite is a finding and must not end the training.
    return decode_unchecked(
        decoder, **keywords, **resolve(options, defaults, len(images), reconstruct)
    ).clamp(0, 1)
