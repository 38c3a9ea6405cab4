"""Models of coca-pytorch."""

from pydantic import PositiveInt
from torch import Tensor, nn

from diffusion_core.clip import Text
from diffusion_core.config import Config
from diffusion_core.errors import InputError, import_extra

from ..base import Wrapper
from ..tokenizer import unpadded


class CoCaConfig(Config):
    image_size: PositiveInt
    """Side of the pictures that the model's image encoder takes."""
    image_channels: PositiveInt = 3
    """Their channels."""
    max_text_len: PositiveInt = 77
    """The length that texts had in training. The class token follows them, so the embedding depends on it."""


class CoCaAdapter(Wrapper):
    """A `coca_pytorch.CoCa` with an image encoder. The keywords are those of `CoCaConfig`."""

    config_class = CoCaConfig

    def __init__(self, model: nn.Module, **sizes: int) -> None:
        super().__init__(model, import_extra("coca_pytorch", "dalle2-clip-adapters", "coca").CoCa)
        if self.model.img_encoder is None:
            raise InputError(
                "model has no img_encoder, so it cannot embed pictures. Build the CoCa with one."
            )
        self.config = CoCaConfig(**sizes)
        self.dim_latent = self.model.text_to_latents.to_latents.out_features
        self.image_size = self.config.image_size
        self.image_channels = self.config.image_channels
        self.max_text_len = self.config.max_text_len
        self._pad_id = self.model.pad_id
        self._vocabulary_size = self.model.token_emb.num_embeddings

    # Texts and pictures share a space only after the projections, which the model's embed methods leave out.
    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        ids = self._to_device(self._ids(text))
        pooled, encodings = self.model.embed_text(ids)
        return self.model.text_to_latents(pooled), encodings * unpadded(ids, self._pad_id)[..., None]

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled, encodings = self.model.embed_image(pixels)
        return self.model.img_to_latents(pooled), encodings
