"""The cascade: from a CLIP image embedding to an image, with one backbone per resolution."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core._kernels.kept import fixed_kernels
from diffusion_core.backbone import Autoencoder, Backbone, check_autoencoder, checked_backbone
from diffusion_core.checks import check_tensor, refuse_unknown, warn_once
from diffusion_core.clip import Clip, ClipConditioned, Text
from diffusion_core.config import stated
from diffusion_core.errors import ConfigError, InputError
from diffusion_core.guidance import Guidance
from diffusion_core.layers import visiting
from diffusion_core.pretrained import device_of, evaluating
from diffusion_core.sampling import Callback, Inpainting, Sampler, in_chunks
from diffusion_core.seeds import Generators, item_generators

from .completion import completed, configure
from .config.decoder import AUTOENCODERS, BACKBONES, DecoderConfig, per_unet
from .prompt import Prompt, batch_of, check_count, encodings_for, prompt_for
from .stage import DecoderStage
from .student import StudentStage


class Decoder(ClipConditioned):
    """Takes one backbone or several, and the options of `DecoderConfig`. They count as Unets, from 1."""

    config_class = DecoderConfig
    config: DecoderConfig
    _sampling_device: torch.device | None = None  # If set, each stage goes there only for its turn.

    def __init__(
        self,
        unet: Backbone | Sequence[Backbone],
        *,
        clip: Clip | None = None,
        vae: Autoencoder | Sequence[Autoencoder | None] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        unets = [checked_backbone("unet", net, BACKBONES) for net in _listed(unet)]
        if len(set(unets)) < len(unets):
            raise ConfigError("unet holds one network twice, but should be a tuple of different Unets.")
        vaes = [None if part is None else _frozen_copy(part) for part in _listed(vae)]
        vae_configs = tuple(part and part.config for part in vaes)
        self.config = DecoderConfig(unets=tuple(net.config for net in unets), vae=vae_configs, **options)
        self.config = self.config.resolved()
        self.attach_clip(clip)
        if not self.config.clip_x_start:
            warn_once(
                self, "clip_x_start has no effect. To leave estimates unclamped, turn off clip_denoised."
            )
        self.config = completed(self.config, clip)
        configure(unets, self.config)
        parts = zip(self.config.stages, unets, vaes + [None] * len(unets), strict=False)
        stages = nn.ModuleList(
            (StudentStage if plan.distilled else DecoderStage)(self.config, plan, *nets)
            for plan, *nets in parts
        )
        self.stages = cast(Sequence[DecoderStage], stages)

    @classmethod
    def from_config(cls, config: DecoderConfig, *, classes: Sequence[type] = (), **parts: Any) -> Self:
        """Build it with fresh weights. `classes` holds the backbones and autoencoders that are not ours."""
        if "vae" in parts:
            config = config.replace(vae=[vae and vae.config for vae in _listed(parts["vae"])])
        config = config.resolved(classes)
        if "vae" not in parts:
            parts["vae"] = [vae and AUTOENCODERS.build(vae, classes) for vae in _listed(config.vae)]
        # A backbone that has `configure` is built as stated, so that a seed gives it the same weights here
        # as when a script builds it. Any other is built with its completed options.
        unets = []
        for own, whole in zip(config.unets, completed(config, parts.get("clip")).unets, strict=True):
            configurable = hasattr(BACKBONES.find(own.kind, classes), "configure")
            unets.append(BACKBONES.build(own if configurable else whole, classes))
        return cls(unets, **stated(config, without=("unets", "vae")), **parts)

    @property
    def unets(self) -> nn.ModuleList:
        return nn.ModuleList(stage.unet for stage in self.stages)

    @property
    def condition_on_text_encodings(self) -> bool:
        return any(unet.cond_on_text_encodings for unet in self.config.unets)

    def fit_embed_statistics(self, image_embed: Tensor) -> None:
        """Measure the mean and deviation that `standardize_embeds` uses. Call it before training."""
        standardizers = [stage.standardizer for stage in self.stages if stage.standardizer]
        if not standardizers:
            raise InputError("fit_embed_statistics needs a conditional Decoder with standardize_embeds=True.")
        for standardizer in standardizers:
            standardizer.fit(image_embed, "image_embed")

    def forward(
        self,
        images: Tensor | None = None,
        text: Text | None = None,
        image_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        unet_number: int | None = None,
        *,
        image: Tensor | None = None,
        times: Tensor | None = None,
        noise: Tensor | None = None,
        **unknown: object,
    ) -> Tensor:
        """One Unet's loss on `images` (or `image`). The CLIP computes any embedding that is not given."""
        refuse_unknown(unknown, self.forward)
        only = unet_number is None and len(self.stages) == 1
        stage = self.stages[0 if only else self._index("unet_number", unet_number)]
        images = self._check_images("images", image if images is None else images)
        prompt = prompt_for(self, [stage.unet.config], image_embed, text, text_encodings, images)
        return stage(images, prompt.image_embed, prompt.text_encodings, times=times, noise=noise)

    def sample(
        self,
        image_embed: Tensor | None = None,
        text: Text | None = None,
        text_encodings: Tensor | None = None,
        batch_size: int | None = None,
        cond_scale: float | Sequence[float] = 1.0,
        *,
        negative_image_embed: Tensor | None = None,
        negative_text: Text | None = None,
        negative_text_encodings: Tensor | None = None,
        guidance_rescale: float = 0.0,
        image: Tensor | None = None,
        start_at_unet_number: int = 1,
        stop_at_unet_number: int | None = None,
        inpaint_image: Tensor | None = None,
        inpaint_mask: Tensor | None = None,
        inpaint_resample_times: int = 5,
        noise: Tensor | None = None,
        generator: Generators = None,
        sampler: Sampler | None = None,
        timesteps: int | Sequence[int | None] | None = None,
        eta: float | None = None,
        max_batch_size: int | None = None,
        one_unet_in_gpu_at_time: bool = False,
        progress: bool = False,
        callback: Callback | None = None,
        distributed: bool = False,
        **unknown: object,
    ) -> Tensor:
        """Generate images, (batch, channels, height, width).

        `cond_scale` (the CFG scale) and `timesteps` take one value, or one per Unet. Guidance steers away
        from a negative, of which there is one for all items or one for each. To start at a later Unet, pass
        the `image` that it should enlarge. `noise` is where the first Unet that runs starts from.
        `inpaint_mask`, (batch, height, width), is True where `inpaint_image` is kept. `sampler` and
        `callback` are those of `diffusion_core.sample`.
        """
        refuse_unknown(unknown, self.sample)
        if distributed:
            warn_once(self, "distributed has no effect. Give each process its own share of the batch.")
        stages = self._stages_between(start_at_unet_number, stop_at_unet_number, image)
        scales = per_unet("cond_scale", cond_scale, len(self.stages))
        steps = per_unet("timesteps", timesteps, len(self.stages))
        if len(stages) > 1 and not isinstance(timesteps, Sequence):  # Karlo's upsampler is made for seven.
            steps = [None if stage.has_last_step else timesteps for stage in self.stages]
        guidances = [Guidance(scales[stage.plan.number - 1], guidance_rescale) for stage in stages]
        unets = [stage.unet.config for stage in stages]
        negative = encodings_for(self, unets, "negative_text", negative_text, negative_text_encodings)
        prompt = prompt_for(self, unets, image_embed, text, text_encodings)
        batch = batch_of(batch_size, *prompt, image, inpaint_image, noise)
        check_count("batch_size", batch, self.config)
        prompt = Prompt(prompt.image_embed, prompt.text_encodings, negative_image_embed, negative)
        prompt = prompt.checked(unets, batch)
        prompt.warn_if_unused(self, any(guidance.active for guidance in guidances), guidance_rescale)
        if image is not None:
            self._check_images("image", image, batch)
        if noise is not None:
            check_tensor("noise", noise, (batch, *stages[0].sample_shape))
        inpainting = None
        if inpaint_image is not None or inpaint_mask is not None:
            known = self._check_images("inpaint_image", inpaint_image, batch)
            keep = check_tensor("inpaint_mask", inpaint_mask, (batch, *known.shape[2:]), "bool")
            inpainting = Inpainting(known, keep[:, None], inpaint_resample_times)
            if stages[0].inpaints and inpaint_resample_times not in (1, 5):
                warn_once(self, "Resampling has no effect on a Unet that was trained to inpaint.")

        device = self._sampling_device or self.device
        per_item = item_generators(generator, batch), prompt, inpainting
        loop: dict[str, Any] = {"sampler": sampler, "eta": eta, "progress": progress, "callback": callback}
        with evaluating(self):
            for stage, guidance in zip(stages, guidances, strict=True):
                count = stage.steps(steps[stage.plan.number - 1])
                run = partial(stage.sample, guidance=guidance, timesteps=count, **loop)
                alone = self.one_unet_in_gpu(stage.plan.number) if one_unet_in_gpu_at_time else nullcontext()
                with alone, visiting(stage, self._sampling_device), fixed_kernels(stage.unet):
                    images = in_chunks(run, batch, max_batch_size, device, *per_item, image, noise)
                image, noise = images, None
        return images

    def invert(
        self,
        images: Tensor,
        *,
        image_embed: Tensor | None = None,
        text: Text | None = None,
        text_encodings: Tensor | None = None,
        cond_scale: float | Sequence[float] = 1.0,
        timesteps: int | Sequence[int | None] | None = None,
        max_batch_size: int | None = None,
        progress: bool = False,
        callback: Callback | None = None,
        **unknown: object,
    ) -> Tensor:
        """The `noise` from which `sample`, with ddim, no eta and these arguments, gives `images` again.

        Only the first Unet is inverted. The noise holds the details that the embedding leaves open.
        """
        refuse_unknown(unknown, self.invert)
        stage, count = self.stages[0], len(self.stages)
        images = self._check_images("images", images).to(self.device)
        device = self._sampling_device or self.device
        prompt = prompt_for(self, [stage.unet.config], image_embed, text, text_encodings, images)
        prompt = prompt.checked([stage.unet.config], len(images))
        steps = stage.steps(per_unet("timesteps", timesteps, count)[0])
        guidance = Guidance(per_unet("cond_scale", cond_scale, count)[0])
        run = partial(stage.invert, guidance=guidance, timesteps=steps, progress=progress, callback=callback)
        with evaluating(self), visiting(stage, self._sampling_device), fixed_kernels(stage.unet):
            return in_chunks(run, len(images), max_batch_size, device, prompt, images)

    @contextmanager
    def one_unet_in_gpu(self, unet_number: int) -> Iterator[None]:
        """Keep all other Unets in host memory for a while."""
        busy = self.stages[self._index("unet_number", unet_number)]
        with ExitStack() as returns:
            for stage in self.stages:
                if stage is not busy and device_of(stage).type != "meta":
                    returns.callback(stage.to, device_of(stage))
                    stage.to("cpu")
            yield

    def _check_images(self, name: str, images: object, batch: int | str = "batch") -> Tensor:
        return check_tensor(name, images, (batch, self.config.channels, "height", "width"))

    def _index(self, name: str, number: object) -> int:
        if not isinstance(number, int) or not 1 <= number <= len(self.stages):
            raise InputError(
                f"{name} is {number!r}, but should be a whole number from 1 to {len(self.stages)}."
            )
        return number - 1

    def _stages_between(self, start: int, stop: int | None, image: Tensor | None) -> list[DecoderStage]:
        first = self._index("start_at_unet_number", start)
        last = len(self.stages) - 1 if stop is None else self._index("stop_at_unet_number", stop)
        if last < first:
            raise InputError(
                f"stop_at_unet_number is {stop}, but should be at least start_at_unet_number, {start}."
            )
        if first and image is None:
            raise InputError(f"image is missing, but should be the pictures for Unet {start} to enlarge.")
        if image is not None and not first:
            raise InputError("image is given, so start_at_unet_number should be 2 or more, but it is 1.")
        return list(self.stages)[first : last + 1]


def _frozen_copy(vae: Any) -> Any:
    """The autoencoder that a Decoder keeps. `copy_for_eval` may leave out what only training needs."""
    check_autoencoder("vae", vae, AUTOENCODERS)
    return vae.copy_for_eval() if hasattr(vae, "copy_for_eval") else copy.deepcopy(vae)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence | nn.ModuleList) else [value]
