"""CLIP and SigLIP in the format of Hugging Face transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffusion_core.clip import Text
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, InputError, import_extra
from diffusion_core.files import PathLike

from ..base import Published, draft_folder
from ..tokenizer import between, frame

MODEL_TYPES = ("clip", "siglip")
SUBFOLDER = "transformers"


class TransformersClipConfig(Config):
    name: str
    """A Hub id, or a folder that holds the model, its tokenizer and its image processor."""


class TransformersClipAdapter(Published):
    """A frozen `CLIPModel` or `SiglipModel`, with its own tokenizer and normalisation."""

    config_class = TransformersClipConfig
    config: TransformersClipConfig

    def __init__(self, name: PathLike) -> None:
        super().__init__()
        self.config = TransformersClipConfig(name=str(name))
        model, self._tokenizer, self._processor = _load(str(name))
        self.model: Any = model.requires_grad_(False)
        text, vision = model.config.text_config, model.config.vision_config
        self._is_siglip = self._squashes_images = model.config.model_type == "siglip"
        self.dim_latent = vision.hidden_size if self._is_siglip else model.config.projection_dim
        self.image_size, self.image_channels = vision.image_size, vision.num_channels
        self.max_text_len, self._vocabulary_size = text.max_position_embeddings, text.vocab_size
        self._pad_id = self._tokenizer.pad_token_id
        self._set_pixel_statistics(self._processor.image_mean, self._processor.image_std)
        self.eval()

    def _save_model(self, folder: Path) -> None:
        with draft_folder(folder / SUBFOLDER) as drafts:
            for part in self.model, self._tokenizer, self._processor:
                part.save_pretrained(drafts)

    def _open_model(self, folder: Path) -> None:
        TransformersClipAdapter.__init__(self, folder / SUBFOLDER)

    def _tokenize(self, texts: list[str]) -> Tensor:
        # SigLIP pools the last position, so the length of the padding is part of the embedding.
        def ids(length: int) -> Tensor:
            options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
            return self._tokenizer(texts, max_length=length, **options)["input_ids"]

        return self._uncut(ids(self.max_text_len), roomy=ids(self.max_text_len + 1))

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        ids, end = self._to_device(self._ids(text)), self._tokenizer.eos_token_id
        if not self._is_siglip:  # CLIP reads the embedding at the end token, so it must be there.
            start = self._tokenizer.bos_token_id
            ids = frame(ids, between(ids, start, end), start, end, self.max_text_len)
        output = self.model.text_model(input_ids=ids)  # SigLIP was trained without an attention mask.
        embed = output.pooler_output if self._is_siglip else self.model.text_projection(output.pooler_output)
        # The padding may be the end token itself, so it is told by its place.
        is_text = (ids == end).cumsum(1) <= (ids == end)
        return embed, output.last_hidden_state * is_text[..., None]

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model.vision_model(pixel_values=(pixels - self.pixel_mean) / self.pixel_std)
        if self._is_siglip:
            return output.pooler_output, output.last_hidden_state
        return self.model.visual_projection(output.pooler_output), output.last_hidden_state[:, 1:]


def _load(name: str) -> tuple[Any, Any, Any]:
    """The model in fp32, its tokenizer and its image processor. No code from the repository runs."""
    library = import_extra("transformers", "dalle2-clip-adapters", "transformers")

    def load(auto: Any, **options: Any) -> Any:
        try:
            return auto.from_pretrained(name, trust_remote_code=False, **options)
        except Exception as error:  # transformers, safetensors and the Hub client each have their own.
            raise CheckpointError(
                f"Cannot load the CLIP {name} ({error!s:.300}). Check its name, its files and the network."
            ) from error

    if (kind := load(library.AutoConfig).model_type) not in MODEL_TYPES:
        raise InputError(f"{name} is a model of type {kind}. Give a CLIP or a SigLIP with both its towers.")
    with torch.random.fork_rng(devices=[]):
        model, report = load(library.AutoModel, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers only warns, and leaves them random.
        raise CheckpointError(f"{name} lacks weights, such as {missing[0]}. Give the whole model.")
    tokenizer = load(library.AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Without its files, it is built empty.
        raise CheckpointError(f"{name} has no tokenizer. Save the model's processor beside it.")
    return model.float(), tokenizer, load(library.AutoImageProcessor)
