"""From whatever a user calls a model to its parts and its defaults for sampling."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dalle2_clip_adapters
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.clip import Clip
from diffusion_core.config import stated
from diffusion_core.errors import CheckpointError, ConfigError, InputError
from diffusion_core.files import PathLike
from diffusion_core.hub import Origin
from diffusion_core.model_folder import locate

from ..layout import CLIP, DECODER, PRIOR, holds, is_run
from ..sizes import read_size, shown, sides
from .adapters import apply_adapter
from .config import DALLE2Config, read_pipeline
from .parts import Models, why_no_decoder
from .released import PRIOR_DEFAULTS, Repository, find_repository

_LONGEST_NAME = 200  # Of what is no folder. A Hub id has at most 193 characters.
_MOST_ENLARGED = 4  # The memory of attention grows with the fourth power of this.


class Saved(NamedTuple):
    """A run or an export, with the methods of a released `Repository`."""

    folder: Path
    classes: Sequence[type]

    @property
    def has_prior(self) -> bool:
        return holds(self.folder, PRIOR)

    def prior(self, clip: Clip | None) -> DiffusionPrior | None:
        return self._load(DiffusionPrior, PRIOR, clip)

    def decoder(self, clip: Clip | None) -> Decoder | None:
        return self._load(Decoder, DECODER, clip)

    def defaults(self) -> DALLE2Config:
        return read_pipeline(self.folder)

    def _load(self, cls: Any, part: str, clip: Clip | None) -> Any:
        if not holds(self.folder, part):
            return None
        try:
            return cls.from_pretrained(self.folder / part, clip=clip, classes=self.classes)
        except CheckpointError as error:
            if is_run(self.folder) and str(error).endswith("Copy it again."):
                remedy = "Or repeat the run's training command, which rebuilds it from its checkpoints."
                raise CheckpointError(f"{error} {remedy}") from error
            raise


def load_model(
    source: PathLike,
    *,
    prior: PathLike | None = None,
    clip: Clip | PathLike | None = None,
    classes: Sequence[type] = (),
    adapter: PathLike | None = None,
    image_size: int | tuple[int, int] | str | None = None,
    needs_decoder: bool = False,
    skip_prior: bool = False,
) -> tuple[Models, DALLE2Config]:
    """A run, an export or a released model, from a folder or a Hub id. Parts that it lacks are `None`.

    `prior` names another of these, whose prior is used, and whose CLIP too if the model has none.
    """
    own = _open(source, classes)
    if needs_decoder:
        _check_has_decoder(own)
    size = None if image_size is None else read_size(image_size)
    apart = prior or (own.named_prior() if isinstance(own, Repository) else None)
    other = _open(apart, classes) if apart else own
    if apart and not other.has_prior:
        raise CheckpointError(f"{apart} holds no prior. Give --prior a model that has one.")
    if isinstance(clip, str | os.PathLike):
        clip = dalle2_clip_adapters.load_clip(clip, classes=classes)
    elif clip is None:
        clip = _clip_of(own) or _clip_of(other)
    models = Models(clip, None if skip_prior else other.prior(clip), own.decoder(clip))
    theirs = other.defaults()
    defaults = own.defaults().replace(**{name: getattr(theirs, name) for name in PRIOR_DEFAULTS})
    if adapter is not None:
        models, defaults = apply_adapter(models, defaults, adapter, classes, skip_prior)
    if size and models.decoder:
        any_size = isinstance(own, Repository) and own.family.any_size
        models = models._replace(decoder=_at_size(models.decoder, sides(size), any_size))
    return models, defaults


def _open(source: PathLike, classes: Sequence[type]) -> Saved | Repository:
    if len(name := str(source)) > _LONGEST_NAME and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(
            f"{name[:60]}... is not a folder or a Hub id. Name the model first, then the prompt."
        )
    if released := find_repository(Origin.of(source)):
        released.show_licence()
    return released or Saved(locate(source), classes)


def _at_size(decoder: Decoder, size: tuple[int, int], trained_for_any: bool) -> Decoder:
    """The same networks on another canvas. In a cascade, each upsampler keeps its factor."""
    plans, own = decoder.config.stages, decoder.config.stages[-1].size
    if size == own:
        return decoder
    refusal = f"This model cannot generate images of {shown(size)}"
    if not all(hasattr(unet, "size_multiple") for unet in decoder.config.unets):
        raise ConfigError(f"{refusal}: its network takes only {shown(own)}. Leave out the size.")
    if math.prod(size) > _MOST_ENLARGED**2 * math.prod(own):
        raise ConfigError(f"{refusal}. Ask for at most {_MOST_ENLARGED**2} times the pixels of {shown(own)}.")
    for axis in 0, 1:
        multiple = 1
        for plan, unet in zip(plans, decoder.config.unets, strict=True):
            needed = unet.size_multiple * (plan.vae.downscale if plan.vae else 1) * own[axis]
            multiple = math.lcm(multiple, needed // math.gcd(needed, plan.size[axis]))
        if size[axis] % multiple:
            raise ConfigError(f"{refusal}. Its {('height', 'width')[axis]} must be a multiple of {multiple}.")
    if not trained_for_any:
        message = (
            f"This model learned images of {shown(own)}, so at other sizes it may repeat or cut subjects."
        )
        warnings.warn(message, stacklevel=1)
    options = stated(decoder.config, without=("unets", "vae", "image_size", "random_crop_sizes"))
    options["image_sizes"] = [
        [plan.size[axis] * size[axis] // own[axis] for axis in (0, 1)] for plan in plans
    ]
    unets, vaes = zip(*((stage.unet, stage.vae) for stage in decoder.stages), strict=True)
    resized = Decoder(unets, clip=decoder.clip, vae=vaes, **options)
    for stage, old in zip(resized.stages, decoder.stages, strict=True):
        stage.standardizer = old.standardizer
    return resized.eval()


def _clip_of(model: Saved | Repository) -> Clip | None:
    if isinstance(model, Repository):
        return dalle2_clip_adapters.ReleasedClipAdapter(model.origin) if model.family.has_clip else None
    if not holds(model.folder, CLIP):
        return None
    return dalle2_clip_adapters.load_clip(model.folder / CLIP, classes=model.classes)


def _check_has_decoder(model: Saved | Repository) -> None:
    if isinstance(model, Saved) and not holds(model.folder, DECODER):
        raise CheckpointError(why_no_decoder(model.folder))
    if isinstance(model, Repository) and not model.family.decoder:
        raise CheckpointError(
            f"{model.origin} holds a prior alone. Name a decoder, such as "
            "kandinsky-community/kandinsky-2-2-decoder, and give this one as --prior."
        )
