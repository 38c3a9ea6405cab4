"""The widths of the models' inputs, which follow the CLIP or the stored embeddings."""

from typing import Any, NamedTuple

from diffusion_core.errors import ConfigError

from ..config import RunConfig
from .settings import Settings, lookup


class Widths(NamedTuple):
    """Of the embeddings and of the token encodings, where there are any."""

    embed: int | None = None
    encodings: int | None = None


def config_of(settings: Settings, outside: Widths) -> RunConfig:
    """`settings`, checked, with the widths filled in. `outside` serves unless the run trains its own CLIP."""
    widths = outside
    if isinstance(clip := lookup(settings, "clip.model"), dict):
        own = RunConfig.model_validate({"preset": "", "steps": 1, "clip": {"model": clip}}).clip
        assert own and own.model
        widths = Widths(own.model.dim_latent, own.model.dim_text)
    if isinstance(net := lookup(settings, "prior.model.net"), dict):
        _fill(net, "prior.model.net", "image_embed_dim", widths.embed)
        if net.get("max_text_len") != 0 and lookup(settings, "prior.model.condition_on_text_encodings") in (
            None,
            True,
        ):
            _fill(net, "prior.model.net", "text_encodings_dim", widths.encodings)
    unets = lookup(settings, "decoder.model.unets")
    for index, unet in enumerate(unets if isinstance(unets, list) else ()):
        if isinstance(unet, dict):
            if index == 0 or unet.get("cond_on_image_embeds"):
                _fill(unet, f"decoder.model.unets.{index}", "image_embed_dim", widths.embed)
            if unet.get("cond_on_text_encodings"):
                _fill(unet, f"decoder.model.unets.{index}", "text_embed_dim", widths.encodings)
    return RunConfig.model_validate(settings)


def _fill(options: dict[str, Any], path: str, name: str, width: int | None) -> None:
    stated = options.setdefault(name, width)
    if width and stated not in (None, width, str(width)):
        raise ConfigError(
            f"{path}.{name} is {stated}, but the CLIP or the stored embeddings give {width}. "
            f"Set it to {width}, or use the CLIP that the model is meant for."
        )
