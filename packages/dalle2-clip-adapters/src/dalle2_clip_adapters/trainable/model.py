"""The trainable CLIP (Radford et al., 2021)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.checks import check_pixel_range, check_tensor, refuse_unknown
from diffusion_core.clip import Text
from diffusion_core.errors import InputError
from diffusion_core.files import PathLike
from diffusion_core.model_folder import locate
from diffusion_core.successor import Successor

from ..base import IMAGE_AXES, ClipModel, as_strings
from ..tokenizer import between, encode, frame, is_readable, special_tokens, split_words, unpadded
from .config import CLIPConfig
from .encoders import ConvEncoder, TextEncoder, VisionTransformer
from .learned_tokens import read_learned, write_learned
from .losses import (
    MaskedLanguageModel,
    Peers,
    Reconstruction,
    SimCLR,
    SimSiam,
    contrastive_loss,
    random_views,
    token_similarity,
)

INITIAL_TEMPERATURE = 0.07
MAX_LOGIT_SCALE = 100


class Encoded(NamedTuple):
    pooled: Tensor  # (batch, width)
    tokens: Tensor  # (batch, tokens, width)
    mask: Tensor | None = None  # (batch, tokens), False at padding


class CLIP(ClipModel, Successor):
    """`clip(text, images, return_loss=True)` trains it. The keywords are those of `CLIPConfig`."""

    config_class = CLIPConfig
    config: CLIPConfig
    _their_keys = ("text_transformer.", "visual_transformer.")
    _their_remedy = "Its CLIP was x-clip's, so load them into an x_clip.CLIP, and wrap that in XClipAdapter."

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.config = config = CLIPConfig(**options)
        self.dim_latent = config.dim_latent
        self.image_size = config.visual_image_size
        self.image_channels = config.channels
        self.max_text_len = config.text_seq_len
        self._vocabulary_size = config.num_text_tokens

        self.text_encoder = TextEncoder(config)
        self.image_encoder = (ConvEncoder if config.visual_type == "conv" else VisionTransformer)(config)
        self.text_projections = _projections(config.dim_text, config)
        self.image_projections = _projections(config.dim_image, config)
        self.log_logit_scale = nn.Parameter(torch.tensor(-math.log(INITIAL_TEMPERATURE)))

        visual_ssl = SimCLR if config.visual_ssl_type == "simclr" else SimSiam
        self.visual_ssl = visual_ssl(config.dim_image) if config.use_visual_ssl else None
        self.mlm = MaskedLanguageModel(config.dim_text) if config.use_mlm else None
        sizes = config.dim_latent, config.channels, config.visual_image_size
        self.reconstruction = Reconstruction(*sizes) if config.reconstruction_loss_weight else None

    def forward(
        self,
        text: Text,
        images: Tensor | None = None,
        return_loss: bool = False,
        *,
        image: Tensor | None = None,
        **unknown: object,
    ) -> Tensor:
        """The loss, or else each pair's cosine over the learned temperature. `image` is `images`.

        In training mode under torch.distributed, all processes must ask for the loss of equally many pairs.
        """
        refuse_unknown(unknown, self.forward)
        images = check_tensor("images", image if images is None else images, IMAGE_AXES)
        pixels = self._pixels(images)
        ids, rows = self._distinct_texts(text)
        if len(rows) != len(pixels):
            raise InputError(f"text has {len(rows)} items, but should have one per image: {len(pixels)}.")
        if return_loss:
            check_pixel_range(self, "images", images)
            return self._loss(ids, rows, pixels)
        text_embed = self.text_projections[0](self.text_encoder(ids, unpadded(ids))[0])[rows]
        return F.cosine_similarity(text_embed, self._encode_image(pixels)[0]) * self._logit_scale()

    def save_pretrained(self, folder: PathLike, **options: Any) -> None:
        super().save_pretrained(folder, **options)
        write_learned(self.text_encoder, folder)

    @classmethod
    def from_pretrained(cls, source: PathLike, *, subfolder: str = "", **parts: Any) -> Self:
        folder = locate(source, subfolder)
        clip = super().from_pretrained(folder, **parts)
        read_learned(clip.text_encoder, folder)
        return clip

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        ids, rows = self._distinct_texts(text)
        pooled, encodings = self.text_encoder(ids, unpadded(ids))
        return self.text_projections[0](pooled)[rows], encodings[rows]

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled, encodings = self.image_encoder(pixels)
        return self.image_projections[0](pooled), encodings

    def _distinct_texts(self, text: Text) -> tuple[Tensor, Tensor]:
        """The ids to encode, and each item's row among them. Repeats and padding are dropped on the host."""
        if isinstance(text, Tensor):
            ids = self._ids(text)
            rows, width = torch.arange(len(ids), device=ids.device), text.shape[1]
            if is_readable(ids):
                found: dict[bytes, int] = {}
                rows = torch.tensor([found.setdefault(row.tobytes(), len(found)) for row in ids.numpy()])
                ids = ids.new_empty(len(found), ids.shape[1]).index_copy_(0, rows, ids)
        else:
            distinct: dict[str, int] = {}
            rows = torch.tensor([distinct.setdefault(item, len(distinct)) for item in as_strings(text)])
            ids, width = self.tokenize(list(distinct)), self.max_text_len

        start, end = special_tokens(self._vocabulary_size)
        words = between(ids, start, end)
        if is_readable(ids):
            width = int(words.sum(1).max())
        ids, words, rows = map(self._to_device, (ids, words, rows))
        if not self.training:
            words = self.text_encoder.known(ids, words)
        return frame(ids, words, start, end, min(width + 2, self.max_text_len)), rows

    def _loss(self, ids: Tensor, rows: Tensor, pixels: Tensor) -> Tensor:
        config, peers, batch = self.config, Peers(self.training), len(pixels)
        if peers.several and config.use_all_token_embeds:
            ids = self._at_full_length(ids)  # All must send as many tokens.
        mask = unpadded(ids)
        pooled_texts, words = self.text_encoder(ids, mask)
        texts = Encoded(pooled_texts[rows], words[rows], mask[rows])
        if self.visual_ssl is not None:
            # One pass, so that batch norm trains on the statistics that it keeps.
            pixels = torch.cat([pixels, random_views(pixels), random_views(pixels)])
        pooled, patches = self.image_encoder(pixels)
        images = Encoded(pooled[:batch], patches[:batch])

        all_ids = peers.gather(self._at_full_length(ids)[rows])
        if self.training:
            self.text_encoder.note_seen(all_ids)
        # A 64-bit polynomial hash of each caption, since equal captions are not each other's negatives.
        powers = all_ids.new_full(all_ids.shape[1:], 6364136223846793005).cumprod(0)
        keys, matches = (all_ids * powers).sum(1), peers.own_rows(rows)
        negatives = keys[matches, None] != keys

        similarities = [
            *self._similarities(texts, images, self.text_projections[0], self.image_projections[0], peers),
            *self._similarities(images, texts, self.image_projections[-1], self.text_projections[-1], peers),
        ]
        scale, decoupled = self._logit_scale(), config.decoupled_contrastive_learning
        losses = [contrastive_loss(scale * each, matches, negatives, decoupled) for each in similarities]
        loss = config.contrastive_loss_weight * torch.stack(losses).mean()
        if self.visual_ssl is not None:
            loss = loss + config.image_ssl_loss_weight * self.visual_ssl(pooled[batch:])
        if self.mlm is not None:
            loss = loss + config.text_ssl_loss_weight * self.mlm(self.text_encoder, ids, mask)
        if self.reconstruction is not None:
            error = self.reconstruction(self.image_projections[0](images.pooled), pixels[:batch])
            loss = loss + config.reconstruction_loss_weight * error
        return loss

    def _similarities(
        self,
        anchors: Encoded,
        others: Encoded,
        project_anchor: nn.Module,
        project_other: nn.Module,
        peers: Peers,
    ) -> list[Tensor]:
        """Each anchor against the other side of all processes: pooled, and with FILIP also token by token.

        FILIP keeps the pooled term, because the prior and the decoder use the pooled embeddings.
        """

        def latents(anchor: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
            anchor, other = project_anchor(anchor), project_other(other)
            return F.normalize(anchor, dim=-1), peers.gather(F.normalize(other, dim=-1))

        similarities = [F.linear(*latents(anchors.pooled, others.pooled))]
        if self.config.use_all_token_embeds:
            other_mask = None if others.mask is None else peers.gather(others.mask)
            similarities.append(
                token_similarity(*latents(anchors.tokens, others.tokens), anchors.mask, other_mask)
            )
        return similarities

    def _logit_scale(self) -> Tensor:
        return self.log_logit_scale.exp().clamp(max=MAX_LOGIT_SCALE)


def _projections(dim: int, config: CLIPConfig) -> nn.ModuleList:
    """The first gives the embeddings; the second, if any, serves the image-to-text loss alone."""
    count = 2 if config.extra_latent_projection else 1
    return nn.ModuleList(nn.Linear(dim, config.dim_latent, bias=False) for _ in range(count))


def unknown_words(clip: CLIP, text: str | Sequence[str]) -> list[str]:
    """The words with a token that never occurred in training. An untrained CLIP reports none."""
    seen, limit = clip.text_encoder.trained.tolist(), clip.max_text_len
    if not any(seen):
        return []
    words = dict.fromkeys(word for each in as_strings(text) for word in split_words(each)[:limit])
    return [
        word for word in words if word.isalnum() and not all(seen[i] for i in encode(word, len(seen), limit))
    ]
