"""The CLIP of a checkpoint: the one inside it, or else the one that its config names."""

import tempfile
import warnings
from pathlib import Path

import torch

from dalle2_clip_adapters import OpenClipAdapter
from dalle2_clip_adapters.adapters.open_clip import architecture_name
from dalle2_clip_adapters.base import ClipModel
from diffusion_core.errors import CheckpointError

from ..configs.models import ClipSection
from .contents import Tensors

# Sizes that OpenAI's files keep among the weights.
_OPENAI_SIZES = ("input_resolution", "context_length", "vocab_size")


def find_clip(section: ClipSection | None, embedded: Tensors) -> ClipModel | None:
    """Warns if it returns `None` for a model that had a CLIP."""
    if embedded and section and section.make != "coca":
        architecture = _architecture(section)
        weights = {name: tensor for name, tensor in embedded.items() if name not in _OPENAI_SIZES}
        with torch.random.fork_rng(devices=[]):
            return _filled(_blank(architecture, weights) if architecture else section.create(), weights)
    if embedded:
        reason = "JSON cannot describe a CoCa" if section else "the config has no clip section to describe it"
        warnings.warn(f"Left out the {len(embedded)} tensors of the file's CLIP: {reason}.", stacklevel=1)
    elif section and section.is_pretrained:
        try:
            return section.create()
        except CheckpointError as error:
            warnings.warn(f"The model comes without its CLIP. {error}", stacklevel=1)
    elif section:
        warnings.warn(
            f"The model comes without its {section.make}: the file lacks its weights.", stacklevel=1
        )
    return None


def _architecture(section: ClipSection) -> str | None:
    """The model of open_clip that the section names, which needs no download."""
    if not section.is_pretrained:
        return None
    import open_clip

    activation = "-quickgelu" if section.make == "openai" else ""
    names = (
        architecture_name(name) + activation for name in (section.model, section.model.rpartition("/")[0])
    )
    return next((name for name in names if name in open_clip.list_models()), None)


def _blank(name: str, embedded: Tensors) -> ClipModel:
    """An adapter with zero weights. It needs a weights file, so it gets one whose zeros take no room."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "zeros.pt")
        torch.save({key: torch.zeros(()).expand(x.shape) for key, x in embedded.items()}, file)
        try:
            clip = OpenClipAdapter(name, file)
        except CheckpointError as error:
            raise _misfit(" ".join(f"{error.__cause__!s:.300}".split())) from None
    clip.config = clip.config.replace(pretrained=None)
    return clip


@torch.no_grad()
def _filled(clip: ClipModel, embedded: Tensors) -> ClipModel:
    ours = getattr(clip, "model", clip).state_dict()
    for name in [*embedded, *ours]:
        stored, needed = (tuple(side[name].shape) if name in side else "absent" for side in (embedded, ours))
        if stored != needed:
            raise _misfit(f"{name} is {stored} in the file and {needed} by the config")
    for name, tensor in embedded.items():
        ours[name].copy_(tensor.read())
    return clip


def _misfit(first: str) -> CheckpointError:
    return CheckpointError(
        f"The clip section does not fit the file's CLIP: {first}. "
        "Use the config and the library version that trained it."
    )
