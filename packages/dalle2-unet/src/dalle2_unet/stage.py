"""One resolution of a cascade: a backbone, with its loss and its sampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.backbone import Condition, conditioned, join
from diffusion_core.checks import check_pixel_range, check_tensor
from diffusion_core.diffusion import Diffusion, Network, warn_if_unstable
from diffusion_core.errors import InputError
from diffusion_core.guidance import UNGUIDED, Guidance, dynamic_threshold, static_threshold
from diffusion_core.layers import Standardizer
from diffusion_core.pretrained import device_of, dtype_of
from diffusion_core.sampling import (
    Callback,
    Denoiser,
    Inpainting,
    Sampler,
    default_sampler,
    for_stage,
    invert,
    sample,
)
from diffusion_core.scheduler import NoiseScheduler
from diffusion_core.seeds import randn

from .config.decoder import DecoderConfig, StagePlan
from .images import deblock, degrade, enlarge, grow_hole, random_crop, random_masks, resize, resize_mask
from .prompt import Prompt, condition_for


class DecoderStage(nn.Module):
    """`unet` is any `Backbone`, and `vae` is any `Autoencoder` or `None`.

    Images enter and leave in the user's range. Diffusion sees them in [-1, 1], or as latents.
    """

    def __init__(self, config: DecoderConfig, plan: StagePlan, unet: Any, vae: Any) -> None:
        super().__init__()
        self.config, self.plan, self.unet = config, plan, unet
        device = device_of(unet)
        self.vae: Any = vae.to(device).requires_grad_(False).eval() if vae is not None else None
        scheduler = NoiseScheduler(
            plan.beta_schedule,
            config.timesteps,
            config.loss_type,
            plan.p2_loss_weight_gamma,
            config.p2_loss_weight_k,
            min_snr_gamma=config.min_snr_gamma,
            min_snr_offset=config.min_snr_offset,
            **dict(plan.scheduler or {}),
        )
        self.diffusion = Diffusion(
            scheduler,
            plan.objective,
            self_cond=unet.config.self_cond,
            learned_variance=plan.learned_variance,
            constrain_variance=config.learned_variance_constrain_frac,
            vb_loss_weight=config.vb_loss_weight,
            pixels=vae is None,
        ).to(device)
        self.lowres_scheduler = NoiseScheduler("linear").to(device) if plan.noise_lowres else None
        self.threshold: Callable[[Tensor], Tensor] | None = None
        if config.clip_denoised and vae is None and (plan.use_dynamic_thres or not plan.scheduler):
            dynamic = partial(dynamic_threshold, percentile=config.dynamic_thres_percentile)
            self.threshold = dynamic if plan.use_dynamic_thres else static_threshold
        self.standardizer = None
        if config.standardize_embeds and unet.config.cond_on_image_embeds and unet.config.image_embed_dim:
            self.standardizer = Standardizer(unet.config.image_embed_dim).to(device)
        if hasattr(unet, "bind"):
            unet.bind(self.diffusion)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.vae is not None:
            self.vae.eval()
        return self

    def forward(
        self,
        images: Tensor | None = None,
        image_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        *,
        latents: Tensor | None = None,
        times: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """The loss on `images`, at least as large as this stage's, or on the `latents` that `encode` gave."""
        if latents is None:
            clean, lowres, level = self._example(self._check_images(images))
        else:
            clean, lowres, level = check_tensor("latents", latents, ("batch", *self.sample_shape)), None, None
        batch = len(clean)
        condition = condition_for(
            self.unet.config,
            batch,
            image_embed=self._standardize(image_embed, batch),
            text_encodings=text_encodings,
            lowres_cond_img=lowres,
            lowres_noise_level=level,
            image_cond_drop_prob=self.config.image_cond_drop_prob,
            text_cond_drop_prob=self.config.text_cond_drop_prob,
        )
        if self.inpaints:
            condition = _showing(condition, Inpainting(clean, random_masks(clean)))
        plain = times is None and noise is None
        if self.training and plain and getattr(self.unet, "has_own_loss", False):
            return self.unet.loss(self.diffusion, condition, clean)
        times = None if times is None else check_tensor("times", times, (batch,), "integer")
        noise = None if noise is None else check_tensor("noise", noise, clean.shape)
        return self.diffusion.loss(self._network(condition), clean, times=times, noise=noise)

    def encode(self, images: Tensor) -> Tensor:
        """What is diffused for these images. A first stage can train on it, so it is computed only once."""
        return self._encode(resize(images, self.plan.size))

    def sample(
        self,
        items: range,
        generators: Sequence[torch.Generator],
        prompt: Prompt,
        inpainting: Inpainting | None,
        lowres: Tensor | None,
        noise: Tensor | None,
        *,
        guidance: Guidance,
        sampler: Sampler | None,
        timesteps: int,
        eta: float | None,
        progress: bool,
        callback: Callback | None,
    ) -> Tensor:
        """One chunk of `Decoder.sample`. `inpainting` holds images of any size, not yet latents."""
        scheduler, batch, level = self.diffusion.scheduler, len(generators), None
        if lowres is not None and self.plan.lowres_size:
            small = resize(lowres, self.plan.lowres_size)
            lowres = self._encode(enlarge(small, self.plan.size, self.plan.bicubic_lowres))
            if self.lowres_scheduler:
                steps = self.lowres_scheduler.num_timesteps
                step = min(int(self.config.lowres_noise_sample_level * steps), steps - 1)
                level = torch.full((batch,), step, device=lowres.device)
                lowres_noise = randn(lowres.shape, generators, level.device)
                lowres = self.lowres_scheduler.q_sample(lowres, level, lowres_noise)
        if inpainting:
            known = resize(inpainting.known, self.plan.size)
            keep = resize_mask(inpainting.keep, self.plan.size)
            coarse = (grow_hole if self.inpaints else resize_mask)(keep, self.sample_shape[1:])
            repeats = 1 if self.inpaints else inpainting.resample_times
            inpainting = Inpainting(self._encode(known), coarse, repeats)

        if not self.threshold:
            warn_if_unstable(self.diffusion, timesteps)
        fallback = default_sampler(scheduler, timesteps) if eta is None else "ddim"
        sampler = sampler or self.config.sampler or fallback
        denoiser = partial(self._denoiser, batch, prompt, guidance, lowres, level, inpainting)
        clean = sample(
            denoiser(),
            scheduler,
            (batch, *self.sample_shape) if noise is None else noise,
            sampler=sampler,
            timesteps=timesteps,
            eta=self.config.ddim_sampling_eta if eta is None and sampler == "ddim" else eta,
            generator=generators,
            inpainting=inpainting,
            progress=progress,
            callback=for_stage(callback, f"unet{self.plan.number}", items, self._decode),
            last_denoise=denoiser(self.unet.last_step) if self.has_last_step else None,
            fixed_noise=self.inpaints,
        )
        pixel_range = 1 if self.config.auto_normalize_img else 2
        images = deblock(self._decode(clean), self.config.deblock * pixel_range)
        # Neither an autoencoder nor the change of range returns the kept pixels exactly.
        return torch.where(keep, known, images) if inpainting else images

    def invert(self, items: range, prompt: Prompt, images: Tensor, guidance: Guidance, **loop: Any) -> Tensor:
        """One chunk of `Decoder.invert`. `loop` holds the keywords of the inverse sampler loop."""
        clean = self.encode(images)
        loop["callback"] = for_stage(loop["callback"], f"unet{self.plan.number}", items, self._decode)
        return invert(self._denoiser(len(images), prompt, guidance), self.diffusion.scheduler, clean, **loop)

    def steps(self, timesteps: int | None) -> int:
        """The number of sampling steps that was asked for, or else this stage's default."""
        return (self.plan.sample_timesteps or self.config.timesteps) if timesteps is None else timesteps

    @property
    def inpaints(self) -> bool:
        """Whether the backbone is shown what inpainting keeps."""
        return getattr(self.unet.config, "inpaints", False)

    @property
    def has_last_step(self) -> bool:
        """Whether the backbone holds another, `last_step`, for the last step of sampling."""
        return hasattr(self.unet, "last_step")

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of what is diffused."""
        downscale = self.plan.vae.downscale if self.plan.vae else 1
        return self.unet.config.channels, self.plan.size[0] // downscale, self.plan.size[1] // downscale

    def _example(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The clean sample; for an upsampler also its low-resolution input, and the noise level of that."""
        target, level = resize(images, self.plan.size), None
        if not self.plan.lowres_size:
            return self._encode(target), None, None
        small = degrade(target, self.plan.lowres_size, self.config, self.plan.blur_lowres)
        lowres = enlarge(small, self.plan.size, self.plan.bicubic_lowres)
        if self.plan.crop_size:
            both = random_crop(torch.cat((target, lowres), dim=1), self.plan.crop_size)
            target, lowres = both.chunk(2, dim=1)
        lowres = self._encode(lowres)
        if self.lowres_scheduler:
            level = self.lowres_scheduler.sample_random_times(len(images))
            lowres = self.lowres_scheduler.q_sample(lowres, level)
        return self._encode(target), lowres, level

    def _check_images(self, images: Tensor | None) -> Tensor:
        images = check_tensor("images", images, ("batch", self.config.channels, "height", "width"))
        if not len(images) or images.shape[2] < self.plan.size[0] or images.shape[3] < self.plan.size[1]:
            raise InputError(
                f"images has shape {tuple(images.shape)}, but Unet {self.plan.number} needs one or more "
                f"pictures of at least {self.plan.size[0]} by {self.plan.size[1]} pixels."
            )
        check_pixel_range(self.unet, "images", images if self.config.auto_normalize_img else (images + 1) / 2)
        return images

    def _denoiser(
        self,
        batch: int,
        prompt: Prompt,
        guidance: Guidance,
        lowres: Tensor | None = None,
        level: Tensor | None = None,
        inpainting: Inpainting | None = None,
        net: Any = None,
    ) -> Denoiser:
        config, options = self.config, self.unet.config
        condition = partial(condition_for, options, batch, lowres_cond_img=lowres, lowres_noise_level=level)
        image, text, negative_image, negative_text = prompt
        passes = [condition(image_embed=self._standardize(image, batch), text_encodings=text)]
        # A condition that training never dropped has no learned null value, so it stays in both passes.
        drops_image = negative_image is None and config.image_cond_drop_prob > 0
        drops_text = negative_text is None and config.text_cond_drop_prob > 0
        guides_image = options.cond_on_image_embeds and (drops_image or negative_image is not None)
        guides_text = options.cond_on_text_encodings and (drops_text or negative_text is not None)
        if guidance.active and (guides_image or guides_text):
            away = condition(
                image_embed=self._standardize(image if negative_image is None else negative_image, batch),
                text_encodings=text if negative_text is None else negative_text,
                image_cond_drop_prob=float(drops_image),
                text_cond_drop_prob=float(drops_text),
            )
            passes.append(away)
        elif guidance.active and options.cond_on_image_embeds:
            raise InputError(
                f"cond_scale is {guidance.scale}, but should be 1: the training of Unet {self.plan.number} "
                "never drops its conditions. Train with image_cond_drop_prob above 0, or give a negative."
            )
        else:
            guidance = UNGUIDED
        if self.inpaints:  # With nothing to keep, the whole image is the hole.
            blank = torch.zeros(batch, *self.sample_shape, device=device_of(self.unet))
            passes = [_showing(each, inpainting or Inpainting(blank, blank[:, :1].bool())) for each in passes]
        return self.diffusion.denoiser(self._network(join(passes, batch), net), guidance, self.threshold)

    def _network(self, condition: Condition, net: Any = None) -> Network:
        channels_out = self.sample_shape[0] * (1 + self.plan.learned_variance)
        return conditioned(self.unet if net is None else net, condition, channels_out)

    def _standardize(self, image_embed: Tensor | None, batch: int) -> Tensor | None:
        if not self.standardizer:
            return image_embed
        width = len(self.standardizer.mean)
        return self.standardizer(check_tensor("image_embed", image_embed, (batch, width)))

    def _encode(self, images: Tensor) -> Tensor:
        unit_range = self.config.auto_normalize_img
        if self.vae is None:
            return images.float() * 2 - 1 if unit_range else images.float()
        with torch.no_grad():
            latents = self.vae.encode((images if unit_range else (images + 1) / 2).to(dtype_of(self.vae)))
        sides = (side // self.vae.config.downscale for side in images.shape[2:])
        shape = (len(images), self.sample_shape[0], *sides)
        return check_tensor("The result of vae.encode", latents, shape).float()

    def _decode(self, clean: Tensor) -> Tensor:
        unit_range = self.config.auto_normalize_img
        if self.vae is None:
            return (clean + 1) / 2 if unit_range else clean
        shape = (len(clean), self.config.channels, *self.plan.size)
        decoded = self.vae.decode(clean.to(dtype_of(self.vae)))
        images = check_tensor("The result of vae.decode", decoded, shape).float().clamp(0, 1)
        return images if unit_range else images * 2 - 1


def _showing(condition: Condition, inpainting: Inpainting) -> Condition:
    mask = inpainting.keep.to(inpainting.known.dtype)
    return condition._replace(inpaint_image=inpainting.known * mask, inpaint_mask=mask)
