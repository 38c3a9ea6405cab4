"""CLIP and SigLIP in the format of Hugging Face transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from diffusion_core.clip import Text
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, InputError, import_extra
from diffusion_core.files import PathLike
from diffusion_core.hub import Origin
from diffusion_core.weights import load_outside

from ..base import Published, draft_folder, known_filter
from ..tokenizer import between, frame

MODEL_TYPES = ("clip", "siglip")
SUBFOLDER = "transformers"
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear"}


class TransformersTowers(Published):
    """Runs the towers of transformers, whether one model holds both or each is a model of its own."""

    _tokenizer: Any
    _is_siglip = False

    def _use_tokenizer(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._pad_id = tokenizer, tokenizer.pad_token_id
        self.max_text_len, self._vocabulary_size = config.max_position_embeddings, config.vocab_size

    def _use_processor(self, processor: Any, config: Any) -> None:
        self.image_size, self.image_channels = config.image_size, config.num_channels
        self.interpolation = known_filter(_PILLOW_FILTERS.get(processor.resample))
        self._set_pixel_statistics(processor.image_mean, processor.image_std)

    def _tokenize(self, texts: list[str]) -> Tensor:
        # SigLIP pools the last position, so the length of the padding is part of the embedding.
        def ids(length: int) -> Tensor:
            options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
            return self._tokenizer(texts, max_length=length, **options)["input_ids"]

        return self._uncut(ids(self.max_text_len), roomy=ids(self.max_text_len + 1))

    def _run_text_tower(self, model: Any, text: Text) -> tuple[Tensor, Tensor]:
        ids, end = self._to_device(self._ids(text)), self._tokenizer.eos_token_id
        if not self._is_siglip:  # CLIP reads the embedding at the end token, so it must be there.
            start = self._tokenizer.bos_token_id
            ids = frame(ids, between(ids, start, end), start, end, self.max_text_len)
        output = model.text_model(input_ids=ids)  # SigLIP was trained without an attention mask.
        embed = output.pooler_output if self._is_siglip else model.text_projection(output.pooler_output)
        # The padding may be the end token itself, so it is told by its place.
        is_text = (ids == end).cumsum(1) <= (ids == end)
        return embed, output.last_hidden_state * is_text[..., None]

    def _run_image_tower(self, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = model.vision_model(pixel_values=(pixels - self.pixel_mean) / self.pixel_std)
        if self._is_siglip:
            return output.pooler_output, output.last_hidden_state
        return model.visual_projection(output.pooler_output), output.last_hidden_state[:, 1:]


class TransformersClipConfig(Config):
    name: str
    """A Hub id, or a folder that holds the model, its tokenizer and its image processor."""


class TransformersClipAdapter(TransformersTowers):
    """A frozen `CLIPModel` or `SiglipModel`, with its own tokenizer and normalisation."""

    config_class = TransformersClipConfig
    config: TransformersClipConfig

    def __init__(self, name: PathLike) -> None:
        super().__init__()
        self.config = TransformersClipConfig(name=str(name))
        origin = Origin.of(name)
        if (kind := origin.read_json("config.json").get("model_type")) not in MODEL_TYPES:
            raise InputError(
                f"{name} is a model of type {kind}. Give a CLIP or a SigLIP with both its towers."
            )
        self.model = load_model("AutoModel", origin, trust_remote_code=False)
        config = self.model.config
        self._is_siglip = self._squashes_images = config.model_type == "siglip"
        self.dim_latent = config.vision_config.hidden_size if self._is_siglip else config.projection_dim
        self._use_tokenizer(load_tokenizer("AutoTokenizer", origin), config.text_config)
        self._processor = load_settings("AutoImageProcessor", origin)
        self._use_processor(self._processor, config.vision_config)
        self.eval()

    def _save_model(self, folder: Path) -> None:
        save_parts(folder / SUBFOLDER, self.model, self._tokenizer, self._processor)

    def _open_model(self, folder: Path) -> None:
        TransformersClipAdapter.__init__(self, folder / SUBFOLDER)

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        return self._run_text_tower(self.model, text)

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self._run_image_tower(self.model, pixels)


@contextmanager
def quiet_library() -> Iterator[Any]:
    """transformers, without its notes on other people's configs and its bars. Downloads keep theirs."""
    library = import_extra("transformers", "dalle2-clip-adapters", "transformers")
    settings = library.utils.logging
    set_hook = getattr(settings, "set_tqdm_hook", lambda _: None)  # Version 4 has neither it nor the bars.
    verbosity = settings.get_verbosity()
    hook = set_hook(lambda make, args, keywords: make(*args, **keywords | {"disable": True}))
    settings.set_verbosity_error()
    try:
        yield library
    finally:
        settings.set_verbosity(verbosity)
        set_hook(hook)


def load_model(class_name: str, origin: Origin, **options: Any) -> Any:
    with quiet_library() as library:
        model = load_outside(getattr(library, class_name), origin, partial=True, **options)
    return model.requires_grad_(False)


def load_settings(class_name: str, origin: Origin) -> Any:
    """A tokenizer or an image processor. No code from the repository runs."""
    folder = origin.fetch("*.json", "*.txt", "*.model")
    with quiet_library() as library:
        try:
            return getattr(library, class_name).from_pretrained(str(folder), trust_remote_code=False)
        except Exception as error:  # Each kind of file has errors of its own.
            raise CheckpointError(
                f"Cannot load the CLIP {origin} ({error!s:.300}). Check that its files are whole."
            ) from error


def load_tokenizer(class_name: str, origin: Origin) -> Any:
    tokenizer = load_settings(class_name, origin)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Without its files, it is built empty.
        raise CheckpointError(f"{origin} has no tokenizer. Save the model's processor beside it.")
    return tokenizer


def save_parts(folder: Path, *parts: Any) -> None:
    with draft_folder(folder) as drafts, quiet_library():
        for part in parts:
            part.save_pretrained(drafts)
