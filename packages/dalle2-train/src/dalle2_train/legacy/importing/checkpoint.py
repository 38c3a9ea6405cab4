"""From one of the predecessor's checkpoints to one of our models, and into a folder like a run's."""

import re
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, ConfigError, InputError
from diffusion_core.files import PathLike, atomic_path, read_json

from ...layout import CLIP, DECODER, PRIOR, check_out, holds, model_options, parts_in
from ...pipeline.config import PIPELINE_FILE
from ..configs.models import DecoderSection, PriorSection, with_nested_unets
from .keys import LAST, OLD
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
    path = Path(path)
    with open_pickle(path) as saved:
        contents = Contents(saved, path)
        section = _model_section(contents, config, path)
        _warn_of_doubts(contents, use_ema)
        tensors = contents.tensors(use_ema)
        # An adapter keeps the model that it wraps under this name too.
        embedded = {name.removeprefix("clip."): tensor for name, tensor in under("clip.", tensors).items()}
        if clip is None:
            clip = find_clip(section.clip, embedded)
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


def import_into(
    out: Path, file: Path, config: Path | None, use_ema: bool, clip_name: str | None
) -> list[str]:
    """Add the file's model to `out`, and its CLIP if `out` has none. Returns the parts that were written."""
    check_out(out, "imported models", lambda name: name == PIPELINE_FILE or name in parts_in(out))
    model = import_checkpoint(file, config, use_ema=use_ema, clip=load_clip(clip_name) if clip_name else None)
    part = PRIOR if isinstance(model, DiffusionPrior) else DECODER
    if (out / part).exists():
        raise InputError(f"{out} already holds a {part}. Remove {out / part}, or give another --out.")
    _check_joins(out, part, model)
    parts: dict[str, Any] = {CLIP: model.clip} if model.clip and not holds(out, CLIP) else {}
    parts[part] = model
    for name, module in parts.items():
        with atomic_path(out / name) as draft:
            module.save_pretrained(draft)
    return list(parts)


def _check_joins(out: Path, part: str, model: Decoder | DiffusionPrior) -> None:
    """The new model and what `out` holds must use the same CLIP."""
    kinds: dict[str, type[PriorConfig | DecoderConfig]] = {PRIOR: PriorConfig, DECODER: DecoderConfig}
    earlier = {
        str(out / name): kind.model_validate(model_options(out, name))
        for name, kind in kinds.items()
        if holds(out, name)
    }
    configs = {f"the new {part}": model.config, **earlier}
    identities = {name: config.clip_identity for name, config in configs.items()}
    widths = {name: _embedding_width(config) for name, config in configs.items()}
    # If an earlier model records the CLIP's identity, the CLIP need not be loaded a second time.
    if holds(out, CLIP) and not any(config.clip_identity for config in earlier.values()):
        clip = load_clip(out / CLIP)
        identities[str(out / CLIP)], widths[str(out / CLIP)] = clip.identity, clip.dim_latent
    try:
        check_same_clip(**identities)
    except InputError as error:
        if not holds(out, CLIP):
            raise
        flag = f"--clip {shlex.quote(str(out / CLIP))}"
        raise InputError(f"{error} If it is one CLIP saved at two precisions, add {flag}.") from None
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{width or 'none'} in {name}" for name, width in widths.items())
        raise InputError(f"These parts have embeddings of different widths: {found}. Give another --out.")


def _embedding_width(config: DecoderConfig | PriorConfig) -> int | None:
    if isinstance(config, PriorConfig):
        return config.net.embed_dim
    return None if config.unconditional else config.unets[0].image_embed_dim
