"""The options of the trainable CLIP."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from diffusion_core.config import Config


class CLIPConfig(Config):
    """A text encoder and an image encoder, trained to agree."""

    dim_text: PositiveInt = 512
    """Width of the text encoder, and of its per-token encodings."""
    dim_image: PositiveInt = 512
    """Width of the image encoder; a convolutional one reaches it in its last layer."""
    dim_latent: PositiveInt = 512
    """Width of the embeddings."""
    num_text_tokens: PositiveInt = 10000
    """Size of the vocabulary. CLIP's whole one has 49408 tokens; a smaller one spells rare words in parts."""
    text_enc_depth: NonNegativeInt = 6
    """Layers of the text encoder."""
    text_seq_len: PositiveInt = 256
    """Most tokens in a text, with its start and end."""
    text_heads: PositiveInt = 8
    """Attention heads of the text encoder."""
    text_dim_head: PositiveInt = 64
    """Width of each of them."""
    visual_type: Literal["vit", "conv"] = "vit"
    """The image encoder. The convolutional one learns far sooner from little data."""
    visual_enc_depth: NonNegativeInt = 6
    """Layers of a ViT, or a convolutional encoder's residual layers beside those that halve the picture."""
    visual_image_size: PositiveInt = 256
    """Side of the pictures that the encoder sees; others are resized and cropped to it."""
    visual_patch_size: PositiveInt = 32
    """Side of a ViT's patches."""
    visual_heads: PositiveInt = 8
    """Attention heads of a ViT."""
    visual_dim_head: PositiveInt = 64
    """Width of each of them."""
    channels: PositiveInt = 3
    """Channels of the pictures that the encoder sees."""
    use_all_token_embeds: bool = False
    """FILIP: also match each word with its nearest patch, and each patch with its nearest word."""
    decoupled_contrastive_learning: bool = False
    """DCL: leave the matching pair out of the loss's denominator."""
    extra_latent_projection: bool = False
    """CLOOB: give the image-to-text direction of the loss projections of its own."""
    use_visual_ssl: bool = False
    """Also train the image encoder to agree with itself on two views of a picture."""
    visual_ssl_type: Literal["simsiam", "simclr"] = "simsiam"
    """The method of `use_visual_ssl`."""
    use_mlm: bool = False
    """Also train the text encoder to fill in masked tokens."""
    text_ssl_loss_weight: NonNegativeFloat = 0.05
    """Share of the loss that `use_mlm` takes."""
    image_ssl_loss_weight: NonNegativeFloat = 0.05
    """Share of the loss that `use_visual_ssl` takes."""
    reconstruction_loss_weight: NonNegativeFloat = 0.0
    """Weight of a further loss, for redrawing the picture from its embedding, which then holds its layout."""

    @property
    def contrastive_loss_weight(self) -> float:
        return 1 - self.use_mlm * self.text_ssl_loss_weight - self.use_visual_ssl * self.image_ssl_loss_weight

    @model_validator(mode="after")
    def _check(self) -> "CLIPConfig":
        if self.visual_type == "conv":
            for name in ("visual_patch_size", "visual_heads", "visual_dim_head"):
                if getattr(self, name) != CLIPConfig.model_fields[name].default:
                    raise ValueError(f"{name} belongs to a ViT: remove it, or set visual_type='vit'")
        elif self.visual_image_size % self.visual_patch_size:
            raise ValueError(
                f"visual_image_size is {self.visual_image_size}, "
                f"expected a multiple of visual_patch_size ({self.visual_patch_size})"
            )
        if min(self.text_seq_len, self.num_text_tokens) < 3:
            raise ValueError("text_seq_len and num_text_tokens must be 3 or more: a start, a word and an end")
        if self.contrastive_loss_weight <= 0:
            raise ValueError(
                "text_ssl_loss_weight and image_ssl_loss_weight are shares of the loss and must add up to "
                "less than 1, or nothing would train the embeddings"
            )
        return self
