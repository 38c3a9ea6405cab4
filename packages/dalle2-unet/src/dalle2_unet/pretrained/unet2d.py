"""Any pixel `UNet2DModel` as a decoder's backbone, with embedding conditioning that starts at zero."""

import json
from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.backbone import Condition, cast
from diffusion_core.diffusion import OBJECTIVES, Diffusion
from diffusion_core.errors import ConfigError
from diffusion_core.hub import Origin
from diffusion_core.pretrained import Pretrained
from diffusion_core.ranks import coin
from diffusion_core.weights import load_outside

from .classifier import EmbeddingClassifier, differentiable
from .config import DiffusersUnet2DConfig
from .layers import diffusers, speed_up
from .side import SideNetwork


class Prepared(NamedTuple):
    lowres: Tensor | None = None
    embedding: Tensor | None = None  # (batch, width): what is added to the time embedding.
    side: Any = None
    # For the classifier, the embeddings of each guidance pass that has any. The base runs once for all.
    passes: Sequence[Tensor | None] = ()
    base: Any = None
    classifier: Any = None


def plain_config(module: Any) -> dict[str, Any]:
    """The options that diffusers built the module with, as JSON's types."""
    taken = signature(type(module)).parameters
    return {name: value for name, value in json.loads(module.to_json_string()).items() if name in taken}


class DiffusersUnet2D(Pretrained):
    """Takes the options of `DiffusersUnet2DConfig`, and diffusers' `module` if it is built already."""

    config_class: type[DiffusersUnet2DConfig] = DiffusersUnet2DConfig
    config: DiffusersUnet2DConfig
    diffusion: Diffusion
    new_modules = ("embedder", "side", "classifier")

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__()
        config = self.config_class(**options)
        self.module = speed_up(module or diffusers.UNet2DModel.from_config(config.network))
        self.embedder: nn.Sequential | None = None
        self.side: SideNetwork | None = None
        self.classifier: EmbeddingClassifier | None = None
        self.configure(config)

    @classmethod
    def load(cls, origin: Origin, **options: Any) -> Self:
        """From the folder that holds the `UNet2DModel`."""
        module = load_outside(diffusers.UNet2DModel, origin)
        channels = module.config.in_channels // (1 + options.get("lowres_cond", False))
        return cls(module, **{"network": plain_config(module), "channels": channels} | options)

    def configure(self, config: DiffusersUnet2DConfig) -> None:
        """Apply the options that a Decoder filled in. The layers for an embedding are built once."""
        own, channels_in = self.module.config, config.channels * (1 + config.lowres_cond)
        if own.in_channels != channels_in or config.channels_out not in (None, own.out_channels):
            raise ConfigError(
                f"This UNet2DModel has {own.in_channels} channels in and {own.out_channels} out, but should "
                f"have {channels_in} and {config.channels_out or config.channels}. Check channels, "
                "lowres_cond and learned_variance."
            )
        self.config = config.replace(channels_out=own.out_channels)
        if not (config.cond_on_image_embeds and config.image_embed_dim) or self.side or self.embedder:
            return
        if config.side:
            inputs = {"channels": config.channels, "image_embed_dim": config.image_embed_dim}
            self.side = SideNetwork(config.side.unet.replace(cond_on_image_embeds=True, **inputs))
            self.classifier = EmbeddingClassifier(self.module, config.image_embed_dim)
            self.module.lr_scale = config.side.base_lr_scale
        else:
            width = self.module.time_embedding.linear_2.out_features
            last = nn.Linear(width, width, bias=False)
            nn.init.zeros_(last.weight)
            self.embedder = nn.Sequential(nn.Linear(config.image_embed_dim, width), nn.SiLU(), last)
            # The module then adds its class_labels to the time embedding.
            self.module.class_embedding = nn.Identity()
        for new in filter(None, (self.embedder, self.side, self.classifier)):
            new.to(self.module.device, self.module.dtype)

    def bind(self, diffusion: Diffusion) -> None:
        """The side networks need to know what the base predicts, and at which noise levels."""
        if self.config.side and not self.side:
            raise ConfigError("side is given, but this Unet takes no image embedding. Leave it out.")
        if self.side:
            self.diffusion = diffusion

    def prepare(self, condition: Condition) -> Prepared:
        if self.side:
            assert condition.image_embed is not None
            embeds = condition.image_embed.chunk(len(condition.passes) or 1)
            # Zeros steer nowhere, but finding them would wait for a GPU.
            passes = [None if embed.is_cpu and not embed.any() else embed for embed in embeds]
            base, classifier = differentiable(self.module), differentiable(self.classifier)
            side = self.side.unet.prepare(condition)
            return Prepared(side=side, passes=passes, base=base, classifier=classifier)
        if self.embedder and condition.keep_image is not None:
            embedding = self.embedder(condition.image_embed) * condition.keep_image[:, None]
            return Prepared(condition.lowres_image, embedding)
        return Prepared(condition.lowres_image)

    def forward(self, x: Tensor, times: Tensor, *, condition: Prepared) -> Tensor:
        if self.side:
            return self._steered(x, times, condition)
        stacked = x if condition.lowres is None else torch.cat((x, condition.lowres), dim=1)
        return self.module(stacked, times, condition.embedding).sample.contiguous()

    @property
    def has_own_loss(self) -> bool:
        return self.side is not None

    def loss(self, diffusion: Diffusion, condition: Condition, clean: Tensor) -> Tensor:
        """The losses of the small Unet and the classifier, and now and then the base's on a few images."""
        side, classifier, options = self.side, self.classifier, self.config.side
        embed, keep = cast(condition, self.dtype).image_embed, condition.keep_image
        assert side and classifier and options and embed is not None and keep is not None
        if torch.is_grad_enabled():  # Only looking at the loss changes nothing.
            classifier.remember(embed, keep)
        some = (each[: options.classifier_batch_size] for each in (clean, embed, keep))
        loss = side.loss(condition, clean) + classifier.loss(self.module, diffusion.scheduler, *some)
        if not coin(options.base_share):
            return loss
        few = clean[: options.base_batch_size]

        def base(noisy: Tensor, times: Tensor, _: object) -> Tensor:
            x = noisy.to(self.dtype)
            output = self.module(x, times).sample
            if torch.is_grad_enabled():
                estimate = self._to_clean(noisy, times, output.detach())
                side.compare(x, diffusion.scheduler.snr[times], estimate, few, embed[: len(few)])
            return output

        return loss + diffusion.loss(base, few)

    def _steered(self, x: Tensor, times: Tensor, condition: Prepared) -> Tensor:
        assert self.side and self.config.side
        scheduler, passes = self.diffusion.scheduler, len(condition.passes)
        once = x[: len(x) // passes], times[: len(x) // passes]
        output = self.module(*once).sample.float().repeat(passes, 1, 1, 1)
        clean = self._to_clean(x, times, output)
        shift = condition.classifier.steer(condition.base, scheduler, *once, condition.passes).flatten(0, 1)
        guided = clean + self.config.side.classifier_scale * shift
        change = self.side(x, scheduler.snr[times], guided, condition.side) - clean
        # Every objective is linear in the clean image and the noise, whose mixture stays as it is.
        noise_change = scheduler.predict_noise_from_start(torch.zeros_like(change), times, change)
        moved = OBJECTIVES[self.diffusion.objective].target(scheduler, change, times, noise_change)
        return torch.cat((output[:, : x.shape[1]] + moved, output[:, x.shape[1] :]), dim=1)

    def _to_clean(self, noisy: Tensor, times: Tensor, output: Tensor) -> Tensor:
        prediction = output[:, : noisy.shape[1]].float()
        return OBJECTIVES[self.diffusion.objective].to_clean(
            self.diffusion.scheduler, noisy, times, prediction
        )
