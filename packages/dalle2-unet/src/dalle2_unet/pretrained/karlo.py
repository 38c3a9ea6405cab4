"""Karlo's decoder and its upsampler (Lee et al., 2022), as backbones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.backbone import Condition
from diffusion_core.errors import CheckpointError
from diffusion_core.hub import Origin
from diffusion_core.weights import load_into, load_outside

from .context_unet import ContextUnet, Prepared
from .layers import diffusers
from .released_config import KarloUnetConfig, KarloUpsamplerConfig
from .unet2d import DiffusersUnet2D, plain_config

EMPTY_PROMPT_TOKENS = 2  # The start and the end.


class TextProjection(nn.Module):
    """The layers of a repository's `text_proj`, whose class went with diffusers' deprecated pipeline."""

    def __init__(self, embed_dim: int, time_dim: int, context_dim: int, image_tokens: int) -> None:
        super().__init__()
        self.learned_classifier_free_guidance_embeddings = nn.Parameter(torch.zeros(embed_dim))
        self.embedding_proj = nn.Linear(embed_dim, time_dim)
        self.clip_image_embeddings_project_to_time_embeddings = nn.Linear(embed_dim, time_dim)
        self.clip_extra_context_tokens_proj = nn.Linear(embed_dim, image_tokens * context_dim)
        self.encoder_hidden_states_proj = nn.Linear(embed_dim, context_dim)
        self.text_encoder_hidden_states_norm = nn.LayerNorm(context_dim)

    def forward(self, image_embed: Tensor, text_embed: Tensor, encodings: Tensor) -> tuple[Tensor, Tensor]:
        """The context's tokens, the image's first, and what is added to the time embedding."""
        words = self.text_encoder_hidden_states_norm(self.encoder_hidden_states_proj(encodings))
        interleaved = self.clip_extra_context_tokens_proj(image_embed).unflatten(1, (words.shape[2], -1))
        time = self.clip_image_embeddings_project_to_time_embeddings(image_embed)
        return torch.cat((interleaved.mT, words), dim=1), time + self.embedding_proj(text_embed)


class KarloUnet(ContextUnet):
    """It takes CLIP's raw image embedding. A dropped text is the empty prompt.

    It also reads the text's embedding, which CLIP projects from the last token's encoding. With a copy of
    that projection, the encodings are all that a `Decoder` has to pass.
    """

    config_class = KarloUnetConfig
    config: KarloUnetConfig
    clip_text_projection: Tensor
    empty_text_encodings: Tensor

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__(module, **options)
        width, time_dim = self.config.image_embed_dim or 0, self.module.time_embedding.linear_2.out_features
        context_dim = self.module.config.cross_attention_dim
        self.text_proj = TextProjection(width, time_dim, context_dim, self.config.num_image_tokens)
        self.register_buffer("clip_text_projection", torch.zeros(width, width))
        self.register_buffer("empty_text_encodings", torch.zeros(1, EMPTY_PROMPT_TOKENS, width))

    @classmethod
    @torch.no_grad()
    def load(cls, origin: Origin, clip: Any) -> Self:
        """From a repository's `decoder` and `text_proj`, and its `ReleasedClipAdapter`."""
        sizes = origin.read_json("text_proj/config.json")
        width, projection = sizes.get("clip_embeddings_dim", 768), clip.text_projection.weight
        if projection.shape != (width, width):
            raise CheckpointError(
                f"{origin} needs a CLIP of width {width}, but this one has {clip.dim_latent}. Use its own."
            )
        module = load_outside(diffusers.UNet2DConditionModel, origin / "decoder")
        net = cls(
            module,
            network=plain_config(module),
            channels=module.config.in_channels,
            channels_out=module.config.out_channels,
            image_embed_dim=width,
            text_embed_dim=width,
            num_image_tokens=sizes.get("clip_extra_context_tokens", 4),
        )
        load_into(net.text_proj, origin / "text_proj")
        net.clip_text_projection.copy_(projection)
        net.empty_text_encodings.copy_(clip.embed_text("").text_encodings[:, :EMPTY_PROMPT_TOKENS])
        return net

    def prepare(self, condition: Condition) -> Prepared:
        image, keep, encodings = condition.image_embed, condition.keep_image, condition.text_encodings
        assert image is not None and keep is not None and encodings is not None
        image = image.where(keep[:, None], self.text_proj.learned_classifier_free_guidance_embeddings)
        encodings = F.pad(encodings, (0, 0, 0, max(EMPTY_PROMPT_TOKENS - encodings.shape[1], 0)))
        empty = F.pad(self.empty_text_encodings, (0, 0, 0, encodings.shape[1] - EMPTY_PROMPT_TOKENS))
        encodings = encodings.where(encodings.flatten(1).any(dim=1)[:, None, None], empty)
        present = encodings.any(dim=-1)
        end = encodings.take_along_dim(present.sum(dim=1)[:, None, None] - 1, dim=1)[:, 0]
        tokens, time = self.text_proj(image, F.linear(end, self.clip_text_projection), encodings)
        present = F.pad(present, (self.config.num_image_tokens, 0), value=True)
        return Prepared(self._context(tokens, present), {"class_labels": time})


class KarloUpsampler(DiffusersUnet2D):
    """`last_step` takes the last step of sampling. It was tuned adversarially, so it stays frozen."""

    config_class = KarloUpsamplerConfig
    config: KarloUpsamplerConfig
    frozen_modules = ("last_step",)

    def __init__(self, module: Any = None, last_module: Any = None, **options: Any) -> None:
        super().__init__(module, **options)
        network, channels = self.config.last_network, self.config.channels
        self.last_step = DiffusersUnet2D(last_module, network=network, channels=channels, lowres_cond=True)
        self.last_step.requires_grad_(False)

    @classmethod
    def load(cls, origin: Origin, **options: Any) -> Self:
        """From a repository's `super_res_first` and `super_res_last`."""
        first, last = (
            load_outside(diffusers.UNet2DModel, origin / f"super_res_{n}") for n in ("first", "last")
        )
        networks = {"network": plain_config(first), "last_network": plain_config(last)}
        return cls(
            first, last, channels=first.config.in_channels // 2, lowres_cond=True, **networks, **options
        )
