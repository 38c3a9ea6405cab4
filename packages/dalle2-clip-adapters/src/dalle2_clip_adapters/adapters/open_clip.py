"""Pretrained models of open_clip, OpenAI's among them."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from diffusion_core.clip import Text
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, InputError, import_extra, unknown_name
from diffusion_core.files import PathLike, atomic_path, write_json
from diffusion_core.pretrained import write_tensors

from ..base import Published, draft_folder, known_filter
from ..tokenizer import between, frame, merged, unpadded

DEFAULT_WEIGHTS = "laion400m_e32"
HUB, LOCAL = "hf-hub:", "local-dir:"
OPEN_CLIP_CONFIG = "open_clip_config.json"
SUBFOLDER = "open_clip"


class OpenClipConfig(Config):
    name: str = "ViT-B/32"
    """An architecture of open_clip, `hf-hub:` and a Hub id, or a folder in open_clip's layout."""
    pretrained: str | None = DEFAULT_WEIGHTS
    """For an architecture: one of its tags, or a file of weights."""


class OpenClipAdapter(Published):
    """A frozen open_clip model with its own tokenizer and normalisation."""

    config_class = OpenClipConfig
    config: OpenClipConfig

    def __init__(self, name: PathLike = "ViT-B/32", pretrained: PathLike | None = DEFAULT_WEIGHTS) -> None:
        super().__init__()
        import open_clip

        weights = None if pretrained is None else str(pretrained)
        self.config = OpenClipConfig(name=str(name), pretrained=weights)
        model, self._architecture, self._tokenizer = _load(*_resolve(self.config))
        self.model: Any = model.requires_grad_(False)

        self._preprocess = open_clip.get_model_preprocess_cfg(model)
        size = self._preprocess["size"]
        sides = set(size) if isinstance(size, Sequence) else {size}
        if len(sides) > 1:
            raise InputError(f"The CLIP {name} takes pictures of size {size}. Choose one that takes squares.")
        self.image_size, self.image_channels = sides.pop(), 3
        self.dim_latent = self._architecture["embed_dim"]
        self.max_text_len = self._tokenizer.context_length
        self._squashes_images = self._preprocess.get("resize_mode") == "squash"
        self.interpolation = known_filter(self._preprocess.get("interpolation"))
        self._has_clip_tokenizer = isinstance(self._tokenizer, open_clip.SimpleTokenizer)
        if self._has_clip_tokenizer:
            self._vocabulary_size = self._tokenizer.vocab_size
            self._tokenizer.bpe = partial(_pieces, self._tokenizer.bpe_ranks, set(self._tokenizer.cache))
        else:
            self._vocabulary_size = len(self._tokenizer.tokenizer)
            self._pad_id = self._tokenizer.tokenizer.pad_token_id or 0
        self._set_pixel_statistics(self._preprocess["mean"], self._preprocess["std"])
        self.eval()

    def _save_model(self, folder: Path) -> None:
        target = folder / SUBFOLDER
        with atomic_path(target / "open_clip_model.safetensors") as draft:
            write_tensors(draft, self.model.state_dict())
        layout = {"model_cfg": self._architecture, "preprocess_cfg": self._preprocess}
        write_json(target / OPEN_CLIP_CONFIG, layout)
        if not self._has_clip_tokenizer:
            with draft_folder(target) as drafts:
                self._tokenizer.save_pretrained(drafts)

    def _open_model(self, folder: Path) -> None:
        OpenClipAdapter.__init__(self, f"{LOCAL}{folder / SUBFOLDER}")

    def _tokenize(self, texts: list[str]) -> Tensor:
        return self._uncut(
            self._tokenizer(texts), self._tokenizer(texts, context_length=self.max_text_len + 1)
        )

    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]:
        ids = self._to_device(self._ids(text))
        if self._has_clip_tokenizer:  # These models read the embedding at the end token, so it must be there.
            markers = self._tokenizer.sot_token_id, self._tokenizer.eot_token_id
            ids = frame(ids, between(ids, *markers), *markers, self.max_text_len)
        if "hf_model_name" in self._architecture.get("text_cfg", {}):
            self.model.text.output_tokens = True
            embed, encodings = self.model.text(ids)
            ids = ids[:, -encodings.shape[1] :]  # A pooled first token is not among the encodings.
        else:
            output = self.model.forward_intermediates(text=ids, text_indices=1, normalize_intermediates=True)
            embed, encodings = output["text_features"], output["text_intermediates"][0]
        return embed, encodings * unpadded(ids, self._pad_id)[..., None]

    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (pixels - self.pixel_mean) / self.pixel_std
        output = self.model.forward_intermediates(image=pixels, image_indices=1)
        return output["image_features"], output["image_intermediates"][0].flatten(2).transpose(1, 2)


class OpenAIClipAdapter(OpenClipAdapter):
    """OpenAI's weights by OpenAI's names, through open_clip."""

    def __init__(self, name: str = "ViT-B/32") -> None:
        super().__init__(name, "openai")

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        return cls(config.name, **parts)


def by_name(source: str) -> OpenClipAdapter | None:
    """The model that open_clip knows by this name, or `None` for what may be the Hub id of a saved CLIP."""
    import open_clip

    architectures, (name, _, tag) = open_clip.list_models(), source.rpartition("/")
    if source.startswith((HUB, LOCAL)):
        return OpenClipAdapter(source)
    if architecture_name(source) in architectures:
        tags = open_clip.list_pretrained_tags_by_model(architecture_name(source))
        chosen = DEFAULT_WEIGHTS if DEFAULT_WEIGHTS in tags else next(iter(tags), None)
        if chosen:
            others = f" To choose, write {source}/TAG, with one of: {', '.join(tags)}." * (len(tags) > 1)
            warnings.warn(f"{source} names no weights, so {chosen} is used.{others}", stacklevel=3)
        return OpenClipAdapter(source, chosen)
    if not name:
        raise InputError(f"{source} is not a folder, and is an {unknown_name('CLIP', source, architectures)}")
    return OpenClipAdapter(name, tag) if architecture_name(name) in architectures else None


def architecture_name(name: str) -> str:
    """open_clip's spelling of a name such as OpenAI's `ViT-L/14@336px`."""
    return name.replace("/", "-").replace("@", "-").removesuffix("px")


def _pieces(ranks: dict[tuple[str, ...], int], special: set[str], word: str) -> str:
    """What open_clip's `bpe` gives. Its own takes seconds for a paragraph without spaces."""
    return word if word in special else " ".join(merged(word, ranks))


def _load(source: str, weights: str | None) -> tuple[Any, dict[str, Any], Any]:
    """The model, its architecture and its tokenizer."""
    import open_clip

    # open_clip only warns when weights that need QuickGELU meet an architecture without it.
    quick_gelu = bool(weights and open_clip.get_pretrained_cfg(source, weights).get("quick_gelu"))
    try:
        with torch.random.fork_rng(devices=[]):
            model = open_clip.create_model(
                source, weights, force_quick_gelu=quick_gelu, require_pretrained=True
            )
        architecture = open_clip.get_model_config(source) | ({"quick_gelu": True} if quick_gelu else {})
        return model, architecture, open_clip.get_tokenizer(source)
    except Exception as error:  # open_clip, torch, safetensors and the Hub client each have their own.
        if "transformers" in str(error):  # SigLIP's tokenizer and some text encoders come from it.
            import_extra("transformers", "dalle2-clip-adapters", "transformers")
        name = f"{source} {weights}" if weights else source
        raise CheckpointError(
            f"Cannot load the CLIP {name} ({error!s:.300}). Check the name, the files and your connection."
        ) from error


def _resolve(config: OpenClipConfig) -> tuple[str, str | None]:
    """The model's name and weights as open_clip takes them."""
    import open_clip

    name, weights = config.name, config.pretrained
    if Path(name, OPEN_CLIP_CONFIG).is_file():
        name = LOCAL + name
    if name.startswith((HUB, LOCAL)):
        if weights not in (None, DEFAULT_WEIGHTS):
            raise InputError(
                f"pretrained is {weights!r}, but {config.name} brings its own weights. Leave it out."
            )
        return name, None

    name = architecture_name(name)
    if name not in open_clip.list_models():
        raise InputError(
            f"{config.name} is neither a folder with {OPEN_CLIP_CONFIG} nor {HUB}ID: "
            + unknown_name("open_clip model", name, open_clip.list_models())
        )
    if not weights or not (open_clip.get_pretrained_cfg(name, weights) or Path(weights).is_file()):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "it has none"
        raise InputError(
            f"pretrained is {weights!r}, but should be a file of weights or a tag of {name}: {tags}."
        )
    return name, weights
