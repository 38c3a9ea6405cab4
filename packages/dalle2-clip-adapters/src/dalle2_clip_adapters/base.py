"""What all of our CLIPs share: checking and converting inputs, eval mode, unit length and identity."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.bases import Refer
from diffusion_core.checks import check_tensor, warn_once
from diffusion_core.clip import EmbeddedImage, EmbeddedText, Text, fingerprint
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.model_folder import CONFIG_FILE, check_inner_files, inner_checksums, locate
from diffusion_core.pretrained import Pretrained, evaluating

from .tokenizer import encode, is_readable, special_tokens, unpadded

IMAGE_AXES = ("batch", "channels", "height", "width")
Interpolation = Literal["bicubic", "bilinear", "nearest"]


class ClipModel(Pretrained, ABC):
    """The CLIP protocol, given a subclass's sizes and its `_encode_text` and `_encode_image`."""

    dim_latent: int
    image_size: int
    image_channels: int
    max_text_len: int
    cast_record: Tensor
    unit_length = True
    """Whether embeddings are brought to unit length. The CLIP of a released model leaves them as they are."""
    interpolation: Interpolation = "bicubic"
    """The filter that resizes pictures."""

    _vocabulary_size: int
    _pad_id = 0
    _marks_ends = True
    """Whether a text stands between a start and an end token."""
    _squashes_images = False

    def __init__(self) -> None:
        super().__init__()
        # The weights' fingerprint just after the last cast, and their identity just before it.
        self.register_buffer("cast_record", torch.zeros(2, 8, dtype=torch.uint8))

    @property
    def identity(self) -> str:
        """A fingerprint of the weights. Training changes it; casts, saving and loading do not."""
        after_cast, before_cast = (bytes(row).hex() for row in self.cast_record.tolist())
        current = self._fingerprint()
        return before_cast if current == after_cast else current

    def tokenize(self, text: str | Sequence[str]) -> Tensor:
        """(batch, max_text_len) ids, on the host. What does not fit is cut, with one warning."""
        return self._tokenize(as_strings(text))

    def embed_text(self, text: Text) -> EmbeddedText:
        """Unit-length embeddings, and (batch, max_text_len, width) encodings that are zero at padding."""
        with evaluating(self):
            embed, encodings = self._encode_text(text)
        padding = self.max_text_len - encodings.shape[1]
        return EmbeddedText(self._at_length(embed), F.pad(encodings, (0, 0, 0, padding)))

    def embed_image(self, image: Tensor) -> EmbeddedImage:
        """Unit-length embeddings of pictures in [0, 1], of any size, and their patches' encodings."""
        with evaluating(self):
            embed, encodings = self._encode_image(self._pixels(image))
        return EmbeddedImage(self._at_length(embed), encodings)

    @abstractmethod
    def _encode_text(self, text: Text) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]: ...

    def _at_length(self, embed: Tensor) -> Tensor:
        return F.normalize(embed, dim=-1) if self.unit_length else embed

    def _tokenize(self, texts: list[str]) -> Tensor:
        start, end = special_tokens(self._vocabulary_size)
        before, after = ([start], [end]) if self._marks_ends else ([], [])
        room = self.max_text_len - len(before) - len(after)
        bodies = [encode(text, self._vocabulary_size, room) for text in texts]
        if max(map(len, bodies)) > room:
            self._warn_cut()
        rows = [[*before, *body[:room], *after] for body in bodies]
        width = max(map(len, rows))
        padded = [row + [self._pad_id] * (width - len(row)) for row in rows]
        return self._at_full_length(torch.tensor(padded, dtype=torch.long))

    def _ids(self, text: Text) -> Tensor:
        """(batch, max_text_len) ids, where they were. Values are checked on the host, where that is free."""
        if not isinstance(text, Tensor):
            return self.tokenize(text)
        ids = check_tensor("text", text, ("batch", "tokens"), "integer").long()
        if is_readable(ids) and not 0 <= ids.min() <= ids.max() < self._vocabulary_size:
            raise InputError(
                f"text has ids from {ids.min()} to {ids.max()}, but should have ids from 0 to "
                f"{self._vocabulary_size - 1}. Pass strings, or the ids of this CLIP's tokenize()."
            )
        excess = ids[:, self.max_text_len :]
        may_be_cut = unpadded(excess, self._pad_id).any() if is_readable(excess) else excess.numel() > 0
        if may_be_cut and not torch.compiler.is_compiling():
            self._warn_cut()
        return self._at_full_length(ids)

    def _at_full_length(self, ids: Tensor) -> Tensor:
        return F.pad(ids, (0, self.max_text_len - ids.shape[1]), value=self._pad_id)

    def _to_device(self, tensor: Tensor) -> Tensor:
        """Without waiting, which is safe only for a copy from the host."""
        return tensor.to(self.device, non_blocking=tensor.is_cpu)

    def _pixels(self, images: Tensor) -> Tensor:
        images = check_tensor("images", images, IMAGE_AXES).to(self.device)
        images = convert_channels(images, self.image_channels)
        return resize(images, self.image_size, self._squashes_images, self.interpolation).to(self.dtype)

    def _warn_cut(self) -> None:
        warn_once(self, f"A text is longer than this CLIP's {self.max_text_len} tokens; its end is cut off.")

    def _fingerprint(self) -> str:
        return fingerprint(nn.ModuleList(self.children()))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if probe.dtype == self.dtype or probe.is_meta or self.cast_record.is_meta:
            return super()._apply(fn, recurse)
        identity = self.identity
        super()._apply(fn, recurse)
        record = [list(bytes.fromhex(digest)) for digest in (self._fingerprint(), identity)]
        self.cast_record = self.cast_record.new_tensor(record)
        return self


def as_strings(text: object) -> list[str]:
    texts = [text] if isinstance(text, str) else text
    if not isinstance(texts, Sequence) or not texts or not all(isinstance(item, str) for item in texts):
        raise InputError(
            f"text is {text!r:.60}, but should be a string, a list of strings or a tensor of ids."
        )
    return list(texts)


class Published(ClipModel):
    """A frozen model that its own library loads. It names no base, and so loads again offline."""

    pixel_mean: Tensor
    pixel_std: Tensor

    @cached_property
    def identity(self) -> str:
        """Worked out once, since the weights are frozen and may fill gigabytes."""
        return self._fingerprint()

    def save_pretrained(self, folder: PathLike, *, refer: Refer = "none") -> None:
        self._save_model(Path(folder))
        checksums = inner_checksums(Path(folder))
        self._write_record(
            folder, identity=self.identity, interpolation=self.interpolation, checksums=checksums
        )

    @classmethod
    def from_pretrained(cls, source: PathLike, *, subfolder: str = "") -> Self:  # type: ignore[override]
        folder = locate(source, subfolder)
        record = cls._read_record(folder)
        if not isinstance(record.get("identity"), str):
            raise CheckpointError(f"{folder / CONFIG_FILE} has lost the CLIP's identity. Copy it again.")
        check_inner_files(folder, record)
        adapter = cls.__new__(cls)
        adapter._open_model(folder)
        adapter.config = cls.config_class.model_validate(record.get("config"))
        adapter.identity = record["identity"]
        # Before the filter was recorded, every CLIP took bicubic, and its run's embeddings depend on that.
        adapter.interpolation = known_filter(record.get("interpolation"))
        return adapter

    @abstractmethod
    def _save_model(self, folder: Path) -> None:
        """Write a subfolder that the model's own library can open."""

    @abstractmethod
    def _open_model(self, folder: Path) -> None:
        """Initialise this adapter from that subfolder."""

    def _set_pixel_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        for name, values in ("pixel_mean", mean), ("pixel_std", std):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def _uncut(self, ids: Tensor, roomy: Tensor) -> Tensor:
        """`ids`, with a warning if a text has something else in its last place once there is more room."""
        if not torch.equal(ids, roomy[:, :-1]):
            self._warn_cut()
        return ids


@contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """For a library that writes its files in place. Each moves into `target` once all are whole."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".partial-") as drafts:
        yield Path(drafts)
        for file in Path(drafts).iterdir():
            file.replace(target / file.name)


class Wrapper(ClipModel):
    """Adapts a model that the user built. It has no config, so `from_pretrained` needs `model=` to fill."""

    model: Any
    _marks_ends = False  # These libraries pool a class token of their own.

    def __init__(self, model: nn.Module, expected: type) -> None:
        super().__init__()
        if not isinstance(model, expected):
            raise InputError(
                f"model is a {type(model).__name__}, but {self._model_name()} takes a "
                f"{expected.__module__.partition('.')[0]}.{expected.__name__}."
            )
        self.model = model

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        if "model" not in parts:
            name = cls._model_name()
            raise InputError(
                f"This {name} holds weights without an architecture. Load it with "
                f"{name}.from_pretrained(folder, model=...), with a model built like the one saved."
            )
        return super().from_config(config, **parts)


def convert_channels(images: Tensor, channels: int) -> Tensor:
    """Between grey, RGB and RGBA. What is transparent turns white."""
    found = images.shape[1]
    if found == channels:
        return images
    if not {found, channels} <= {1, 3, 4}:
        expected = "1, 3 or 4" if channels in (1, 3, 4) else channels
        raise InputError(f"images has {found} channels, expected {expected}.")
    if found == 4:
        images = 1 - (1 - images[:, :3]) * images[:, 3:]
    rgb = images.expand(-1, 3, -1, -1)
    if channels == 1:
        red, green, blue = rgb.split(1, dim=1)
        return 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R 601, as in Pillow
    return rgb if channels == 3 else F.pad(rgb, (0, 0, 0, 0, 0, 1), value=1)


def known_filter(name: Any) -> Interpolation:
    """The filter of that name. Bicubic stands in for those that torch lacks, such as Lanczos."""
    return name if name in get_args(Interpolation) else "bicubic"


def resize(
    images: Tensor, size: int, squash: bool = False, interpolation: Interpolation = "bicubic"
) -> Tensor:
    """The central square, or with `squash` the whole picture, resized with antialiasing."""
    if not squash:
        height, width = images.shape[-2:]
        side = min(height, width)
        images = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    if images.shape[-2:] == (size, size):
        return images
    if interpolation == "nearest":
        return F.interpolate(images, (size, size), mode="nearest-exact")
    return F.interpolate(images.float(), (size, size), mode=interpolation, antialias=True).clamp(0, 1)
