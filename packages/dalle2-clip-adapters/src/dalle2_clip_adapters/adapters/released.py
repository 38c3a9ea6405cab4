"""The CLIP of a released model such as Karlo or Kandinsky, whose towers lie in subfolders of their own."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_core.bases import Refer
from diffusion_core.clip import EmbeddedImage, Text, fingerprint
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.hub import Origin

from .transformers import TransformersTowers, load_model, load_settings, load_tokenizer, save_parts

TEXT_TOWER, TOKENIZER, IMAGE_TOWER = "text_encoder", "tokenizer", "image_encoder"
PROCESSORS = ("feature_extractor", "image_processor")
KARLO, KARLO_VARIATIONS = "kakaobrain/karlo-v1-alpha", "kakaobrain/karlo-v1-alpha-image-variations"
USUAL_IMAGE_SIZE = 224


class ReleasedClipConfig(Config):
    name: str
    """A Hub id or a folder in diffusers' layout."""
    image_tower: str | None = None
    """Another, from which the image tower comes."""


class ReleasedClipAdapter(TransformersTowers):
    """Gives raw embeddings, and not unit vectors, since released models were trained on those.

    Either tower may be absent. Drawing from text needs no image tower, so that is fetched on first use,
    and the identity is the text tower's alone.
    """

    config_class = ReleasedClipConfig
    config: ReleasedClipConfig
    unit_length = False

    def __init__(
        self,
        name: PathLike | Origin,
        revision: str | None = None,
        image_tower: PathLike | Origin | None = None,
    ) -> None:
        super().__init__()
        self._origin = origin = _pinned(name, revision)
        if not holds_towers(origin):
            raise CheckpointError(
                f"{origin} has neither a {TEXT_TOWER} nor an {IMAGE_TOWER} folder. Give the repository that "
                "holds the model's CLIP; for Kandinsky, that is its prior's."
            )
        if image_tower is None and origin.name == KARLO and not _has(origin, IMAGE_TOWER):
            image_tower = KARLO_VARIATIONS
        self._image_source = image_tower or origin
        self.config = ReleasedClipConfig(name=str(origin), image_tower=str(image_tower or "") or None)

        self.text_tower: Any = None
        self.image_tower: Any = None
        self.image_size, self.image_channels, self.max_text_len = USUAL_IMAGE_SIZE, 3, 0
        if _has(origin, TEXT_TOWER):
            self.text_tower = load_model("CLIPTextModelWithProjection", origin / TEXT_TOWER)
            self._use_tokenizer(load_tokenizer("CLIPTokenizer", origin / TOKENIZER), self.text_tower.config)
            self.dim_latent = self.text_tower.config.projection_dim
            if self._image_source != KARLO_VARIATIONS and _has(self._image_origin, IMAGE_TOWER):
                sizes = self._image_origin.read_json(f"{IMAGE_TOWER}/config.json")
                self.image_size = sizes.get("image_size", USUAL_IMAGE_SIZE)
        else:
            self.dim_latent = self.load_image_tower().config.projection_dim
        self.eval()

    @property
    def text_projection(self) -> nn.Linear:
        """From the encoding of a text's last token to its embedding."""
        return self._needed_text_tower().text_projection

    def tokenize(self, text: Any) -> Tensor:
        self._needed_text_tower()
        return super().tokenize(text)

    def embed_image(self, image: Tensor) -> EmbeddedImage:
        self.load_image_tower()
        return super().embed_image(image)

    def embed_blank_image(self) -> Tensor:
        """(1, dim_latent) for the picture that is zero once normalised: Kandinsky's unguided embedding."""
        before = self.image_tower
        self.load_image_tower()
        embed, _ = self.embed_image(self.pixel_mean.expand(1, -1, self.image_size, self.image_size))
        self.image_tower = before  # Kandinsky's fills 7 GB, and drawing from text has no other use for it.
        return embed

    def save_pretrained(self, folder: PathLike, *, refer: Refer = "none") -> None:
        """With `refer` "hub", towers from the Hub are named and not copied; with "any", all are."""
        origins = {"text": self._origin, "image": self._image_origin}
        if refer == "none" or (refer == "hub" and any(each.is_local for each in origins.values())):
            super().save_pretrained(folder)
            return
        towers = {name: origin.to_dict() for name, origin in origins.items()}
        self._write_record(folder, identity=self.identity, towers=towers)

    def _save_model(self, folder: Path) -> None:
        if self.text_tower:
            save_parts(folder / TEXT_TOWER, self.text_tower)
            save_parts(folder / TOKENIZER, self._tokenizer)
        if _has(self._image_origin, IMAGE_TOWER):
            save_parts(folder / IMAGE_TOWER, self.load_image_tower())
            save_parts(folder / PROCESSORS[0], self._processor)

    def _open_model(self, folder: Path) -> None:
        if towers := self._read_record(folder).get("towers"):
            text, image = (Origin.model_validate(towers.get(name)) for name in ("text", "image"))
            ReleasedClipAdapter.__init__(self, text, image_tower=image)
        else:
            ReleasedClipAdapter.__init__(self, folder)

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        return self._run_text_tower(self._needed_text_tower(), text)

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self._run_image_tower(self.image_tower, pixels)

    def _fingerprint(self) -> str:
        return fingerprint(self.text_tower or self.image_tower)

    @cached_property
    def _image_origin(self) -> Origin:
        return _pinned(self._image_source)

    def _needed_text_tower(self) -> Any:
        if self.text_tower is None:
            raise InputError(
                f"{self._origin} has no {TEXT_TOWER}, so it takes no text. Give the repository of the "
                "model's prior: --prior NAME, or in Python prior=."
            )
        return self.text_tower

    def load_image_tower(self) -> Any:
        """Fetch the image tower now, and not on first use."""
        if self.image_tower is not None:
            return self.image_tower
        origin = self._image_origin
        processor = next(
            (name for name in PROCESSORS if origin.has(f"{name}/preprocessor_config.json")), None
        )
        if not (processor and _has(origin, IMAGE_TOWER)):
            raise InputError(
                f"{origin} has no {IMAGE_TOWER} with a {PROCESSORS[0]}, which embedding pictures needs. Give "
                "a repository that has both towers as --clip (in Python, clip=). "
                f"Karlo's is {KARLO_VARIATIONS}."
            )
        # The first use may be under inference mode, whose tensors could not be cast or moved later.
        with torch.inference_mode(False):
            tower = load_model("CLIPVisionModelWithProjection", origin / IMAGE_TOWER)
            if self.text_tower and tower.config.projection_dim != self.dim_latent:
                raise CheckpointError(
                    f"The image tower of {origin} gives embeddings of width {tower.config.projection_dim}, "
                    f"but the text tower's have {self.dim_latent}. Give towers of one CLIP."
                )
            self._processor = load_settings("CLIPImageProcessor", origin / processor)
            self._use_processor(self._processor, tower.config)
            self.image_tower = tower
            self.to(self.device, self.dtype)
        return tower


def holds_towers(origin: Origin) -> bool:
    return _has(origin, TEXT_TOWER) or _has(origin, IMAGE_TOWER)


def _has(origin: Origin, tower: str) -> bool:
    return origin.has(f"{tower}/config.json")


def _pinned(source: PathLike | Origin, revision: str | None = None) -> Origin:
    return source if isinstance(source, Origin) else Origin.of(source, revision=revision)
