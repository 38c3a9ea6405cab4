"""From one of the predecessor's checkpoints to one of our models."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.clip import Clip
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, ConfigError
from diffusion_core.files import PathLike, read_json

from ..configs.models import ClipSection, DecoderSection, PriorSection, with_nested_unets
from .keys import LAST, NORM_BIAS, OLD, OLDEST
from .pickles import Inert, StoredTensor, Tensors, open_pickle, under
from .weights import find_clip, load_decoder, load_prior

ConfigSource = PathLike | Mapping[str, Any] | Config | None
# What DistributedDataParallel and torch.compile put into names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


class Contents:
    """What a trainer's save, the tracker's model-only form or a bare state dict holds."""

    def __init__(self, saved: Any, path: Path) -> None:
        saved = saved if isinstance(saved, dict) else {}
        ema = _tensors(saved.get("ema"))
        self.ema_steps = {name: tensor for name, tensor in ema.items() if re.fullmatch(r"(\d+\.)?step", name)}
        # These are named as the online weights are. A decoder's EMA has only the Unets.
        self.ema_weights = _tensors(saved.get("ema_model")) or under("ema_model.", ema)
        for name, tensor in ema.items():
            if found := re.fullmatch(r"(\d+)\.ema_model\.(.+)", name):
                self.ema_weights[f"unets.{found[1]}.{found[2]}"] = tensor
        self.online = _tensors(saved.get("model")) or self.ema_weights or _tensors(saved)
        if not under("unets.0.", self.online) and not under("net.", self.online):
            names = ", ".join(f"{name!s:.40}" for name in list(self.online or saved)[:3]) or "no tensors"
            raise CheckpointError(
                f"{path} holds neither a decoder nor a prior of dalle2-pytorch, but {names}. "
                "Give a trainer's save, or the state_dict() of a whole Decoder or DiffusionPrior."
            )
        self.kind = "prior" if under("net.", self.online) else "decoder"
        self.config = saved.get("config")
        self.stated_version = _version(saved.get("version"))

    @property
    def version(self) -> str:
        """The version whose layers the tensors have."""
        if self.kind == "decoder":
            if any(name.startswith("unets.") and name.endswith(NORM_BIAS) for name in self.online):
                return OLDEST
            old = any(".cross_attn.fn." in name for name in self.online)
        else:
            old = "net.null_text_encodings" not in self.online
        return OLD if old else LAST

    def tensors(self, use_ema: bool) -> Tensors:
        """One set of weights. A network in the EMA comes only from there, so a missing tensor is noticed."""
        if not use_ema:
            return self.online
        replaced = {_network(name) for name in self.ema_weights}
        rest = {name: x for name, x in self.online.items() if _network(name) not in replaced}
        return rest | self.ema_weights


def _network(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[: 2 if name.startswith("unets.") else 1])


def _tensors(state: Any) -> Tensors:
    items = state.items() if isinstance(state, dict) else ()
    return {_WRAPPERS.sub("", str(name)): value for name, value in items if isinstance(value, StoredTensor)}


def _version(value: Any, depth: int = 5) -> str | None:
    """A string, or the release numbers inside a `packaging` object, whose state differs between releases."""
    if isinstance(value, str):
        return value if re.fullmatch(r"\d+\.\d+[\w.+]{0,20}", value) else None
    if isinstance(value, tuple) and len(value) == 3 and all(type(number) is int for number in value):
        return ".".join(map(str, value))
    if isinstance(value, Inert):
        value = (value.arguments, value.state)
    if isinstance(value, dict):
        value = tuple(value.values())
    if not (isinstance(value, tuple) and depth):
        return None
    return next(filter(None, (_version(part, depth - 1) for part in value[:8])), None)


def import_checkpoint(
    path: PathLike, config: ConfigSource = None, *, use_ema: bool = True, clip: Clip | None = None
) -> Decoder | DiffusionPrior:
    """The decoder or prior in a file of dalle2-pytorch, in fp32 and eval mode. Nothing in the file is run.

    `config` is the training config, as a path or already read; it replaces the file's own. `clip` replaces
    the CLIP that the file holds or its config names. Warnings name whatever is left out.
    """
    return read_model(Path(path), config, use_ema, clip)


def read_model(
    path: Path, config: ConfigSource, use_ema: bool, clip: Clip | ClipSection | str | None
) -> Decoder | DiffusionPrior:
    """`clip` may also be a section in place of the config's, or a name to read as the config means it."""
    with open_pickle(path) as saved:
        contents = Contents(saved, path)
        section = _model_section(contents, config, path)
        _warn_of_doubts(contents, use_ema)
        tensors = contents.tensors(use_ema)
        # An adapter keeps the model that it wraps under this name too.
        embedded = {name.removeprefix("clip."): tensor for name, tensor in under("clip.", tensors).items()}
        if isinstance(clip, str):
            clip = load_clip((section.clip or ClipSection()).reading(clip))
        if clip is None or isinstance(clip, ClipSection):
            clip = find_clip(clip or section.clip, embedded)
        elif embedded:
            warnings.warn(f"Left out the {len(embedded)} tensors of the file's own CLIP.", stacklevel=2)
        try:
            if isinstance(section, PriorSection):
                return load_prior(section.translated(), tensors, contents.version, clip)
            return load_decoder(section.translated(), tensors, contents.version, clip)
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from None


def _model_section(contents: Contents, config: ConfigSource, path: Path) -> DecoderSection | PriorSection:
    kind = contents.kind
    wanted, network = (PriorSection, "net") if kind == "prior" else (DecoderSection, "unets")
    if isinstance(config, Config):
        if isinstance(section := getattr(config, kind, config), wanted):
            return section
        raise ConfigError(
            f"{path} holds a {kind}, but config is a {type(config).__name__}. Give the {kind}'s."
        )
    if config is None and not isinstance(contents.config, dict):
        raise CheckpointError(
            f"{path} holds a {kind} but no config. Give the JSON that it was trained with, as --config FILE "
            "(in Python, config=)."
        )
    source = contents.config if config is None else config
    file = with_nested_unets(source if isinstance(source, Mapping) else read_json(source))
    if kind not in file and network not in file:
        raise ConfigError(f"{path} holds a {kind}, but the config has no {kind} section. Give the {kind}'s.")
    return wanted.model_validate(file.get(kind, file))


def _warn_of_doubts(contents: Contents, use_ema: bool) -> None:
    if contents.stated_version not in (None, contents.version):
        warnings.warn(
            f"The file says version {contents.stated_version}, and is read as {contents.version}, whose "
            "layers it resembles. Other versions may have computed differently: look at its samples.",
            stacklevel=3,
        )
    unmoved = [name for name, step in contents.ema_steps.items() if not step.read().any()]
    if use_ema and unmoved:
        warnings.warn(
            f"The EMA never took a step (ema.{unmoved[0]} is 0), so its weights may be untrained. "
            "For the online ones, add --no-ema (in Python, use_ema=False).",
            stacklevel=3,
        )
