"""The Unets of Kandinsky 2.2 (Razzhigaev et al., 2023), for generating and for inpainting, as a backbone."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from diffusion_core.backbone import Condition
from diffusion_core.errors import CheckpointError
from diffusion_core.hub import Origin
from diffusion_core.weights import load_outside

from .context_unet import ContextUnet, Prepared
from .layers import diffusers
from .released_config import KandinskyUnetConfig
from .unet2d import plain_config


class KandinskyUnet(ContextUnet):
    """It takes CLIP's raw image embedding, and no text. A dropped embedding is that of a blank image."""

    config_class = KandinskyUnetConfig
    config: KandinskyUnetConfig
    blank_image_embed: Tensor

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__(module, **options)
        self.register_buffer("blank_image_embed", torch.zeros(1, self.module.config.encoder_hid_dim))

    @classmethod
    def load(cls, origin: Origin, clip: Any, channels: int) -> Self:
        """From the Unet's folder, the prior's `ReleasedClipAdapter`, and the channels of MoVQ's latents."""
        if (width := origin.read_json("config.json").get("encoder_hid_dim")) != clip.dim_latent:
            raise CheckpointError(
                f"{origin} takes embeddings of width {width}, but this CLIP's have {clip.dim_latent}. "
                "Give --prior the repository of Kandinsky 2.2's prior."
            )
        module = load_outside(diffusers.UNet2DConditionModel, origin)
        sizes = {"channels": channels, "channels_out": module.config.out_channels, "image_embed_dim": width}
        net = cls(module, network=plain_config(module), **sizes)
        net.blank_image_embed.copy_(clip.embed_blank_image())
        return net

    def prepare(self, condition: Condition) -> Prepared:
        image, keep = condition.image_embed, condition.keep_image
        assert image is not None and keep is not None
        image = image.where(keep[:, None], self.blank_image_embed)
        stacked = [x for x in (condition.inpaint_image, condition.inpaint_mask) if x is not None]
        context = self._context(self.module.encoder_hid_proj(image))
        return Prepared(context, {"added_cond_kwargs": {"image_embeds": image}}, tuple(stacked))
