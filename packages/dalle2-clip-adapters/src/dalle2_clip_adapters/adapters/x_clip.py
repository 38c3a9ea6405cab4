"""Models of x-clip."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.clip import Text
from diffusion_core.config import Config
from diffusion_core.errors import import_extra

from ..base import Wrapper
from ..tokenizer import FULL_VOCABULARY, unpadded
from ..trainable.model import CLIP


class XClipConfig(Config):
    base_model_kwargs: dict[str, Any] | None = None
    """The keywords of `x_clip.CLIP`, where known. With them, a saved adapter loads without `model=`."""


class XClipAdapter(Wrapper):
    """An `x_clip.CLIP`. Our own `CLIP` needs no adapter, and is handed back as it is."""

    config_class = XClipConfig

    def __new__(cls, model: nn.Module | None = None) -> Any:
        return model if isinstance(model, CLIP) else super().__new__(cls)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, _library().CLIP)
        self.config = XClipConfig()
        self.dim_latent = self.model.dim_latent
        self.image_size = self.model.image_size
        self.image_channels = self.model.image_channels
        self.max_text_len = self.model.text_seq_len
        self._pad_id = self.model.text_pad_id
        table = getattr(self.model.text_transformer, "token_emb", None)
        self._takes_features = table is None
        self._vocabulary_size = (
            FULL_VOCABULARY if table is None else table.num_embeddings - self.model.use_mlm
        )

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        if "model" not in parts and config.base_model_kwargs is not None:
            parts["model"] = _library().CLIP(**config.base_model_kwargs)
        adapter = super().from_config(XClipConfig(), **parts)
        adapter.config = config
        return adapter

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        if isinstance(text, Tensor) and text.is_floating_point() and self._takes_features:
            return self._encode_features(text.to(self.device, self.dtype))
        model, ids = self.model, self._to_device(self._ids(text))
        mask = unpadded(ids, self._pad_id)
        if model.text_causal_mask:  # The embedding is read at the end token, which callers may leave out.
            words = mask & ((ids == model.text_eos_id).cumsum(1) == 0)
            end = words.sum(1, keepdim=True).clamp(max=self.max_text_len - 1)
            ids, mask = ids.scatter(1, end, model.text_eos_id), words.scatter(1, end, True)

        # The model attends as it did in training: never to its padding id, wherever that stands.
        attended = () if model.text_encode_without_mask else (ids != self._pad_id,)
        output = model.text_transformer(ids, *attended)
        if output.ndim == 2:  # An encoder of the user's own that only pools.
            return model.to_text_latent(output), output[:, None]
        encodings = output[:, -ids.shape[1] :] * mask[..., None]
        if model.use_all_token_embeds:
            return _mean_direction(model.to_text_latent(encodings)), encodings
        pooled = output.take_along_dim(end[..., None], dim=1) if model.text_causal_mask else output
        return model.to_text_latent(pooled[:, 0]), encodings

    def _encode_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For an encoder of the user's own that takes floats, such as audio or genes, in place of tokens."""
        model = self.model
        attended = () if model.text_encode_without_mask else (features != self._pad_id,)
        output = model.text_transformer(features, *attended)
        if output.ndim == 2:
            return model.to_text_latent(output), output[:, None]
        encodings = output[:, 1:] if model.text_has_cls_token else output
        if model.use_all_token_embeds:
            return _mean_direction(model.to_text_latent(encodings)), encodings
        return model.to_text_latent(output[:, 0]), encodings

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        model = self.model
        output = model.visual_transformer(pixels)
        if output.ndim == 2:
            return model.to_visual_latent(output), None
        encodings = output[:, 1:] if model.visual_has_cls_token else output
        if model.use_all_token_embeds:
            return _mean_direction(model.to_visual_latent(encodings)), encodings
        return model.to_visual_latent(output[:, 0]), encodings


def _library() -> ModuleType:
    return import_extra("x_clip", "dalle2-clip-adapters", "x-clip")


def _mean_direction(latents: Tensor) -> Tensor:
    """x-clip's FILIP trains the tokens' latents and never the class token's. Padding is zero and stays so."""
    return F.normalize(latents, dim=-1, eps=torch.finfo(latents.dtype).tiny).sum(1)
