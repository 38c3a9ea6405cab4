"""The diffusion prior: its loss, and sampling."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self

from diffusion_core import sampling
from diffusion_core._kernels.kept import fixed_kernels
from diffusion_core.backbone import Backbone, Condition, checked_backbone, conditioned, join, rows_of
from diffusion_core.checks import check_tensor, refuse_unknown, warn_once
from diffusion_core.clip import Clip, ClipConditioned, Text
from diffusion_core.config import stated
from diffusion_core.diffusion import OBJECTIVES, Diffusion, Network, warn_if_unstable
from diffusion_core.errors import InputError, unknown_name
from diffusion_core.guidance import Guidance
from diffusion_core.options import clip_size
from diffusion_core.pretrained import device_of, evaluating
from diffusion_core.sampling import Sampler, in_chunks
from diffusion_core.scheduler import NoiseScheduler
from diffusion_core.seeds import Generators, item_generators, randn

from .config import BACKBONES, PriorConfig, check_embed_dim
from .inputs import EmbeddingScaling, embed_image, embed_text, text_condition, without_text

TEXT_COND_KEYS = ("text_embed", "text_encodings")


class DiffusionPrior(ClipConditioned):
    """Generates CLIP image embeddings for a text. It takes a backbone and the options of `PriorConfig`."""

    config_class = PriorConfig
    config: PriorConfig

    def __init__(self, net: Backbone, *, clip: Clip | None = None, **options: Any) -> None:
        super().__init__()
        self.net = checked_backbone("net", net, BACKBONES)
        if options.pop("image_cond_drop_prob", None):
            warnings.warn(
                "image_cond_drop_prob has no effect: the noisy input is never dropped.", stacklevel=2
            )
        self.config = config = PriorConfig(net=self.net.config, **options)
        check_embed_dim(config, "image_embed_dim", config.image_embed_dim)
        self.scaling = EmbeddingScaling(config).to(device_of(self.net))
        scheduler = NoiseScheduler(
            config.beta_schedule,
            config.timesteps,
            config.loss_type,
            min_snr_gamma=config.min_snr_gamma,
            **dict(config.scheduler or {}),
        )
        self.diffusion = Diffusion(scheduler, config.objective, self_cond=config.net.self_cond)
        self.diffusion.to(device_of(self.net))
        self.attach_clip(clip)

    @classmethod
    def from_config(cls, config: PriorConfig, *, classes: Sequence[type] = (), **parts: Any) -> Self:
        """Build it with fresh weights. `classes` holds the backbones that are not ours."""
        net = BACKBONES.build(config.resolved(classes).net, classes)
        return cls(net, **stated(config, without=("net",)), **parts)

    @property
    def noise_scheduler(self) -> NoiseScheduler:
        return self.diffusion.scheduler

    @property
    def image_embed_dim(self) -> int:
        return self.config.net.embed_dim

    def attach_clip(self, clip: Clip | None) -> None:
        check_embed_dim(self.config, "The CLIP's embedding width", clip_size(self.config, clip, "dim_latent"))
        for name in ("image_size", "image_channels"):
            own, theirs = getattr(self.config, name), clip_size(self.config, clip, name)
            if own and theirs not in (None, own):
                warn_once(self, f"{name} is {own}, but pictures are converted to the CLIP's, {theirs}.")
        super().attach_clip(clip)

    def fit_embed_statistics(self, image_embed: Tensor, text_embed: Tensor) -> None:
        """Measure each feature's mean and spread on training embeddings. Call it before training."""
        if not self.scaling.image:
            raise InputError("This prior keeps no statistics. Build it with standardize_embeds=True.")
        self.scaling.image.fit(image_embed, "image_embed")
        if self.scaling.text:
            self.scaling.text.fit(text_embed, "text_embed")

    def forward(
        self,
        text: Text | None = None,
        image: Tensor | None = None,
        text_embed: Tensor | None = None,
        image_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        *,
        times: Tensor | None = None,
        noise: Tensor | None = None,
        teacher: Backbone | None = None,
        **unknown: object,
    ) -> Tensor:
        """The loss, from texts and images or from their embeddings.

        With `teacher`, a frozen backbone like this prior's, the target is that one's prediction.
        """
        refuse_unknown(unknown, self.forward)
        text_embed, text_encodings = embed_text(self, text, text_embed, text_encodings)
        batch = len(text_embed)
        clean = self.scaling(embed_image(self, batch, image, image_embed))
        times = None if times is None else check_tensor("times", times, (batch,), "integer")
        noise = None if noise is None else check_tensor("noise", noise, clean.shape)
        condition = self._condition(text_embed, text_encodings, self.config.drop_prob)

        def network_of(net: Backbone) -> Network:
            network = conditioned(net, condition, self.image_embed_dim)
            clamps = self.config.training_clamp_l2norm
            return partial(self._predict_unit_length, network) if clamps else network

        taught = None if teacher is None else network_of(teacher)
        return self.diffusion.loss(network_of(self.net), clean, times=times, noise=noise, teacher=taught)

    def sample(
        self,
        text: Text | None = None,
        num_samples_per_batch: int = 2,
        cond_scale: float = 1.0,
        timesteps: int | None = None,
        *,
        text_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        negative_text: Text | None = None,
        negative_text_embed: Tensor | None = None,
        negative_text_encodings: Tensor | None = None,
        guidance_rescale: float = 0.0,
        generator: Generators = None,
        sampler: Sampler | None = None,
        max_batch_size: int | None = None,
        progress: bool = False,
        callback: sampling.Callback | None = None,
        **unknown: object,
    ) -> Tensor:
        """One image embedding per text: the nearest to the text of `num_samples_per_batch` candidates.

        Guidance steers away from the negative text (one, or one per item), or else from no text at all.
        `max_batch_size` counts texts. `callback` sees all candidates, those of one text in adjacent rows.
        """
        refuse_unknown(unknown, self.sample)
        if not isinstance(num_samples_per_batch, int) or num_samples_per_batch < 1:
            raise InputError(f"num_samples_per_batch is {num_samples_per_batch!r}, but should be 1 or more.")
        guidance = Guidance(cond_scale, guidance_rescale)
        text_embed, text_encodings = embed_text(self, text, text_embed, text_encodings)
        batch, condition = len(text_embed), self._condition(text_embed, text_encodings)
        away = self._unguided(
            condition, guidance, negative_text, negative_text_embed, negative_text_encodings
        )
        run = partial(
            self._best_candidates,
            [condition, away] if guidance.active else [condition],
            guidance,
            num_samples_per_batch,
            sampler=sampler or self.config.sampler,
            timesteps=self.config.sample_timesteps if timesteps is None else timesteps,
            progress=progress,
            callback=callback,
        )
        generators = item_generators(generator, batch)
        with evaluating(self):
            return in_chunks(run, batch, max_batch_size, self.device, text_embed, generators)

    def p_sample_loop(self, shape: Sequence[int], text_cond: Mapping[str, Tensor], **options: Any) -> Tensor:
        """One sample per item of `text_cond`, without ranking. `options` are those of `sample`."""
        for key in text_cond.keys() - TEXT_COND_KEYS:
            raise InputError(f"text_cond has an {unknown_name('key', key, TEXT_COND_KEYS)}")
        embed, encodings = text_cond.get("text_embed"), text_cond.get("text_encodings")
        expected = tuple(check_tensor("text_embed", embed, ("batch", self.image_embed_dim)).shape)
        if tuple(shape) != expected:
            raise InputError(f"shape is {tuple(shape)}, but should be that of text_embed, {expected}.")
        return self.sample(text_embed=embed, text_encodings=encodings, num_samples_per_batch=1, **options)

    def _best_candidates(
        self,
        passes: list[Condition],
        guidance: Guidance,
        count: int,
        items: range,
        text_embed: Tensor,
        generators: list[torch.Generator],
        callback: sampling.Callback | None,
        **loop: Any,
    ) -> Tensor:
        config, shape = self.config, (len(items) * count, self.image_embed_dim)
        passes = [rows_of(each, slice(items.start, items.stop)) for each in passes]
        network = conditioned(self.net, join(passes, shape[0]), self.image_embed_dim)
        threshold = self.scaling.to_unit_length if config.sampling_clamp_l2norm else None
        if not threshold:
            warn_if_unstable(self.diffusion, loop["timesteps"])

        # The candidates of an item draw from its generator in turn, so they too depend on no other item.
        generators = [generator for generator in generators for _ in range(count)]
        start = randn(shape, generators, self.device)
        if config.init_image_embed_l2norm:
            start = F.normalize(start, dim=-1) * self.scaling.length
        denoise = self.diffusion.denoiser(network, guidance, threshold)
        loop["callback"] = sampling.for_stage(callback, "prior", items, self.scaling.undo)
        with fixed_kernels(self.net):
            scaled = sampling.sample(denoise, self.noise_scheduler, start, generator=generators, **loop)

        candidates = self.scaling.undo(scaled).unflatten(0, (-1, count))
        if config.sampling_final_clamp_l2norm:
            candidates = F.normalize(candidates, dim=-1)
        nearest = F.cosine_similarity(candidates, text_embed[:, None], dim=-1).argmax(dim=1)
        return candidates.take_along_dim(nearest[:, None, None], dim=1)[:, 0].to(self.dtype)

    def _condition(self, embed: Tensor, encodings: Tensor | None, drop_prob: float = 0.0) -> Condition:
        return text_condition(self.scaling.text(embed) if self.scaling.text else embed, encodings, drop_prob)

    def _predict_unit_length(
        self, network: Network, noisy: Tensor, t: Tensor, previous: Tensor | None
    ) -> Tensor:
        """The output that would have given the network's own estimate at unit length."""
        objective, scheduler = OBJECTIVES[self.config.objective], self.noise_scheduler
        output = network(noisy, t, previous).to(noisy.dtype)
        clean = self.scaling.to_unit_length(objective.to_clean(scheduler, noisy, t, output))
        return objective.target(scheduler, clean, t, scheduler.predict_noise_from_start(noisy, t, clean))

    def _unguided(
        self,
        condition: Condition,
        guidance: Guidance,
        text: Text | None,
        embed: Tensor | None,
        encodings: Tensor | None,
    ) -> Condition:
        """What guidance steers away from: the negative text, or else no text."""
        if text is None and embed is None and encodings is None:
            if guidance.active and not self.config.drop_prob:
                raise InputError(
                    f"cond_scale is {guidance.scale}, but should be 1: this prior never learned to predict "
                    "without text. Train it with cond_drop_prob above 0, or give negative_text."
                )
            return without_text(condition)
        embed, encodings = embed_text(self, text, embed, encodings, "negative_text")
        if len(embed) not in (1, condition.batch):
            raise InputError(f"negative_text has {len(embed)} items, but should have 1 or {condition.batch}.")
        if not guidance.active:
            warn_once(self, "The prior's negative text has no effect while its cond_scale is 1.")
        return self._condition(embed, encodings)
