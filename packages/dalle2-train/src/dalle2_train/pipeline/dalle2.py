"""The pipeline: CLIP, prior and decoder, with the image manipulations of Ramesh et al. (2022)."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.prompt import check_count
from diffusion_core.checks import check_pixel_range, check_tensor
from diffusion_core.clip import Clip
from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from .config import (
    EDIT_STRENGTH,
    INTERPOLATION_FRAMES,
    RESAMPLE_TIMES,
    VARIATION_ETA,
    DALLE2Config,
    write_pipeline,
)
from .images import padded, to_pil
from .loading import load_model
from .parts import Models, check_parts, save_models
from .sampling import (
    ConditionEncoder,
    Options,
    Prompts,
    decode,
    invert,
    resolve,
)

_INVERSION_STEPS = 50  # For a decoder without sample_timesteps.


class DALLE2(nn.Module):
    """Generates images from text, and edits given images. `defaults` are the fields of `DALLE2Config`.

    Images are (batch, channels, height, width) in [0, 1]; given ones are cropped or padded, and scaled.
    A text is a string for the whole batch, a list with one per image, token ids, or the result of the
    CLIP's `embed_text`. Every method takes the `Options`.
    """

    def __init__(self, *, prior: DiffusionPrior | None = None, decoder: Decoder, **defaults: Any) -> None:
        super().__init__()
        check_parts(prior, decoder)
        self.prior, self.decoder = prior, decoder
        self.config = DALLE2Config(**defaults)
        self._named_words: set[str] = set()

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        *,
        prior: PathLike | None = None,
        clip: Clip | PathLike | None = None,
        classes: Sequence[type] = (),
        adapter: PathLike | None = None,
        image_size: int | tuple[int, int] | None = None,
    ) -> Self:
        """Load a run, an export or a released model, from a folder or a Hub id.

        `prior` names another such model, whose prior is used. `clip`, a model or its name, replaces its own.
        `classes` are your own backbones, autoencoders and CLIP adapters, if the model has any.
        `adapter` is a LoRA to merge into it. `image_size`, a side or (height, width), replaces the model's.
        """
        models, defaults = load_model(
            source,
            prior=prior,
            clip=clip,
            classes=classes,
            adapter=adapter,
            image_size=image_size,
            needs_decoder=True,
        )
        assert models.decoder
        return cls(prior=models.prior, decoder=models.decoder, **dict(defaults)).eval()

    def save_pretrained(self, folder: PathLike) -> None:
        """Save each part in a subfolder that its own package can load, beside the defaults for sampling."""
        save_models(Path(folder), Models(self.clip, self.prior, self.decoder))
        write_pipeline(folder, self.config)

    def offload(self, device: torch.device | str) -> Self:
        """For a small GPU: keep weights on the host, and move the prior and each Unet to `device` in turn.

        The CLIP runs on the host.
        """
        self.decoder._sampling_device = torch.device(device)
        return self.to("cpu")

    def compile(self, *args: Any, **options: Any) -> None:
        """Put the prior's network and each Unet through `torch.compile`. The sampler loop stays in Python."""
        for backbone in self._backbones:
            backbone.compile(*args, **options)

    @property
    def clip(self) -> Clip | None:
        return (self.prior.clip if self.prior else None) or self.decoder.clip

    @property
    def prior_num_samples(self) -> int:
        return self.config.prior_num_samples

    @prior_num_samples.setter
    def prior_num_samples(self, count: int) -> None:
        self.config = self.config.replace(prior_num_samples=count)

    @torch.no_grad()
    def forward(
        self,
        text: Prompts | None = None,
        cond_scale: float | Sequence[float] | None = None,
        prior_cond_scale: float | None = None,
        return_pil_images: bool = False,
        *,
        negative_text: Prompts | None = None,
        batch_size: int | None = None,
        prior_timesteps: int | None = None,
        **options: Any,
    ) -> Any:
        """Generate an image for each text, or `batch_size` images for one text or for none.

        A single string, or a single row of token ids, gives one image without a batch axis.
        """
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise InputError(f"batch_size is {batch_size!r}, but should be a whole number of at least 1.")
        check_count("batch_size", batch_size or 1, self.decoder.config)
        if text is None and not self.decoder.config.unconditional:
            raise InputError("The prompt is missing: this model generates from text. Give one or more.")
        embedded = None if text is None else self._encoder.embed_text("text", text, batch_size)
        batch = len(embedded.text_embed) if embedded else batch_size or 1
        options = resolve(options | {"cond_scale": cond_scale}, self.config, batch, self.forward)
        conditions = self._encoder.from_text(
            embedded, negative_text, prior_cond_scale, options, prior_timesteps
        )
        images = decode(self.decoder, batch_size=batch, **conditions, **options)
        results = to_pil(images) if return_pil_images else images
        alone = batch_size is None and batch == 1 and isinstance(text, str | Tensor)
        return results[0] if alone else results

    @torch.no_grad()
    def variations(
        self,
        images: Tensor,
        *,
        eta: float = VARIATION_ETA,
        text: Prompts | None = None,
        from_inversion: bool | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """Generate the same content again (section 3.1). `eta` 0 returns the image, and 1 varies it most.

        Without `from_inversion`, the default of released models, only the image's embedding is used.
        """
        images = self._checked(images)
        if text is not None and not self.decoder.condition_on_text_encodings:
            raise InputError("A text is given, but this model's decoder reads no text. Leave it out.")
        if not (self.config.invert_variations if from_inversion is None else from_inversion):
            if eta != VARIATION_ETA:
                raise InputError("eta needs the image's own noise. Add --invert, or from_inversion=True.")
            settings = resolve(options, self.config, len(images), self.variations)
            conditions = self._encoder.from_images(images, text)
            return decode(self.decoder, batch_size=len(images), **conditions, **settings)
        settings = self._ddim(options, len(images), self.variations)
        rows = torch.arange(len(images))
        if text is None or isinstance(text, str):  # Repeats of an image share one inversion.
            images, rows = images.unique_consecutive(return_inverse=True, dim=0)
        conditions = self._encoder.from_images(images, text)
        start = conditions | {"noise": invert(self.decoder, images, conditions, settings)}
        repeated = {name: value[rows.to(value.device)] for name, value in start.items()}
        return decode(self.decoder, eta=eta, **repeated, **settings)

    @torch.no_grad()
    def interpolate(
        self, start: Tensor, end: Tensor, frames: int = INTERPOLATION_FRAMES, **options: Unpack[Options]
    ) -> Tensor:
        """Blend the image `start` into the image `end` in `frames` steps, both included (section 3.2)."""
        if not isinstance(frames, int) or frames < 2:
            raise InputError(f"frames is {frames!r}, but should be at least 2, for the two ends.")
        check_count("frames", frames, self.decoder.config)
        settings = self._ddim(options, 1, self.interpolate)
        shares, ends = torch.linspace(0, 1, frames), []
        for name, image in (("start", start), ("end", end)):
            image = image[None] if isinstance(image, Tensor) and image.ndim == 3 else image
            check_tensor(name, image, (1, self.decoder.config.channels, "height", "width"))
            check_pixel_range(self, name, image)
            image = self._fitted(image)
            conditions = self._encoder.from_images(image, None)
            ends.append(conditions | {"noise": invert(self.decoder, image, conditions, settings)})
        between = {name: slerp(ends[0][name], ends[1][name], shares) for name in ends[0]}
        # The upsamplers get the same noise in every frame, or their detail would flicker.
        seed = settings["generator"][0].initial_seed()
        settings["generator"] = [torch.Generator().manual_seed(seed) for _ in shares]
        return decode(self.decoder, eta=0.0, **between, **settings)

    @torch.no_grad()
    def edit(
        self,
        images: Tensor,
        source_text: Prompts,
        target_text: Prompts,
        *,
        strength: float = EDIT_STRENGTH,
        eta: float = VARIATION_ETA,
        **options: Unpack[Options],
    ) -> Tensor:
        """Edit images that show `source_text` so that they show `target_text` (section 3.3)."""
        if not 0 <= strength <= 1:
            raise InputError(f"strength is {strength}, but should be from 0 to 1.")
        images = self._checked(images)
        before = self._encoder.from_images(images, source_text)
        source = self._encoder.embed_text("source_text", source_text, len(images))
        target = self._encoder.embed_text("target_text", target_text, len(images))
        length = before["image_embed"].norm(dim=-1, keepdim=True)  # A released model's embeddings are raw.
        difference = F.normalize(target.text_embed, dim=-1) - F.normalize(source.text_embed, dim=-1)
        if (difference.norm(dim=-1) < 1e-4).any():
            raise InputError(
                "The CLIP cannot tell the two texts apart. Let them differ in words that it knows."
            )
        turned = slerp(before["image_embed"], F.normalize(difference, dim=-1) * length, strength)
        after = self._encoder.encodings(target) | {"image_embed": turned}
        settings = self._ddim(options, len(images), self.edit)
        noise = invert(self.decoder, images, before, settings)
        return decode(self.decoder, noise=noise, eta=eta, **after, **settings)

    @torch.no_grad()
    def inpaint(
        self,
        images: Tensor,
        mask: Tensor,
        text: Prompts | None = None,
        *,
        negative_text: Prompts | None = None,
        prior_cond_scale: float | None = None,
        prior_timesteps: int | None = None,
        resample_times: int = RESAMPLE_TIMES,
        **options: Unpack[Options],
    ) -> Tensor:
        """Fill in where `mask`, (batch, height, width), is False. `text` describes the whole result.

        Without a text, the hole is filled to suit the given image's embedding, hole included.
        """
        given, images = images, self._checked(images)
        mask = self._fitted(check_tensor("mask", mask, (len(given), *given.shape[2:]), "bool"))
        settings = resolve(options, self.config, len(images), self.inpaint)
        embedded = None if text is None else self._encoder.embed_text("text", text, len(images))
        conditions = self._encoder.from_text(
            embedded, negative_text, prior_cond_scale, settings, prior_timesteps
        )
        return decode(
            self.decoder,
            inpaint_image=images,
            inpaint_mask=mask,
            inpaint_resample_times=resample_times,
            **(conditions or self._encoder.from_images(images, None)),
            **settings,
        )

    @torch.no_grad()
    def upscale(self, images: Tensor, text: Prompts | None = None, **options: Unpack[Options]) -> Tensor:
        """Enlarge images to the final size, starting after the largest stage whose size they reach."""
        images = self._checked(images)
        sizes, (height, width) = [stage.size for stage in self.decoder.config.stages], images.shape[2:]
        if len(sizes) == 1:
            raise InputError("This model has one Unet and no upsampler. To upscale, train a cascade.")
        filled = sum(height >= size[0] and width >= size[1] for size in sizes)
        if filled == len(sizes):
            raise InputError(
                f"The image is {width} by {height} pixels, but should be smaller than the {sizes[-1][1]} "
                f"by {sizes[-1][0]} that this model enlarges to."
            )
        first = max(filled, 1)
        upsamplers = self.decoder.config.unets[first:]
        reads_text = any(unet.cond_on_text_encodings for unet in upsamplers)
        if text is not None and not reads_text:
            raise InputError("A text is given, but this model's upsamplers read none. Leave it out.")
        if reads_text or any(unet.cond_on_image_embeds for unet in upsamplers):
            conditions, config = self._encoder.from_images(images, text), self.config
        else:
            conditions, config = {}, DALLE2Config()
        settings = resolve(options, config, len(images), self.upscale)
        return decode(self.decoder, image=images, start_at_unet_number=first + 1, **conditions, **settings)

    @property
    def _backbones(self) -> nn.ModuleList:
        return nn.ModuleList([*([self.prior.net] if self.prior else []), *self.decoder.unets])

    @property
    def _encoder(self) -> ConditionEncoder:
        return ConditionEncoder(self.clip, self.prior, self.decoder, self.config, self._named_words)

    def _checked(self, images: Tensor) -> Tensor:
        check_tensor("images", images, ("batch", self.decoder.config.channels, "height", "width"))
        if not len(images):
            raise InputError("images is empty, but should hold at least one image.")
        check_pixel_range(self, "images", images)
        return self._fitted(images)

    def _fitted(self, images: Tensor) -> Tensor:
        """Cropping is left to the CLIP and the decoder."""
        return padded(images, self.decoder.config.stages[-1].size) if self.config.fit == "pad" else images

    def _ddim(self, given: Options, batch: int, method: Callable[..., Tensor]) -> dict[str, Any]:
        """The options for a method that inverts its images, and then samples from that noise."""
        config = self.decoder.config
        # Unguided by default: the noise found under guidance is too wide, and holds the image's colours.
        options = resolve(given, self.config.replace(cond_scale=1.0), batch, method)
        if (sampler := options.setdefault("sampler", "ddim")) != "ddim" and not callable(sampler):
            raise InputError(f"sampler is {sampler!r}, but only 'ddim' or your own can retrace an inversion.")
        steps = [stage.sample_timesteps or min(_INVERSION_STEPS, config.timesteps) for stage in config.stages]
        return {"timesteps": steps} | options


def slerp(start: Tensor, end: Tensor, share: float | Tensor) -> Tensor:
    """Spherical interpolation, which keeps embeddings at unit length and noise at its variance."""
    a, b = start.flatten(1).float(), end.flatten(1).float()
    share = torch.as_tensor(share, device=a.device, dtype=a.dtype).reshape(-1, 1)
    unit_a, unit_b = F.normalize(a, dim=1), F.normalize(b, dim=1)
    # The angle in half turns. Unlike the arc cosine, this form and sinc stay exact as it nears zero.
    apart, together = ((unit_a + sign * unit_b).norm(dim=1, keepdim=True) for sign in (-1, 1))
    angle = (2 / torch.pi * torch.atan2(apart, together)).clamp(max=0.999)
    weight_a, weight_b = (s * torch.sinc(s * angle) / torch.sinc(angle) for s in (1 - share, share))
    return (weight_a * a + weight_b * b).unflatten(1, start.shape[1:])
