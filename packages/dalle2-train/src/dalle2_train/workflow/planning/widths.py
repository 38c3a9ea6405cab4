"""The widths of the models' inputs, which follow the CLIP or the stored embeddings."""

from typing import NamedTuple

from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Source
from diffusion_core.errors import ConfigError

from ..config import RunConfig
from .settings import Settings, lookup


class Widths(NamedTuple):
    """Of the embeddings and of the token encodings, where there are any."""

    embed: int | None = None
    encodings: int | None = None

    @classmethod
    def of(cls, source: Source, clip: ClipModel | None) -> "Widths":
        stored = cls()
        if (source.has_image_embed or source.has_text_embed) and (batch := next(source.scan(8), None)):
            stored = cls(*(None if x is None else x.shape[-1] for x in (batch.image_embed, batch.text_embed)))
        if clip is None:
            return stored
        if stored.encodings and not source.has_captions:
            return cls(clip.dim_latent, stored.encodings)
        return cls(clip.dim_latent, clip.embed_text("a").text_encodings.shape[-1])


def config_of(settings: Settings, outside: Widths) -> RunConfig:
    """`settings`, checked, with the widths filled in. `outside` serves unless the run trains its own CLIP."""
    widths = _of_own_clip(settings) or outside
    if isinstance(net := lookup(settings, "prior.model.net"), dict):
        _fill(net, "prior.model.net", "image_embed_dim", widths.embed)
        reads_encodings = settings["prior"]["model"].get("condition_on_text_encodings", True)
        if reads_encodings and net.get("max_text_len") != 0:
            _fill(net, "prior.model.net", "text_encodings_dim", widths.encodings)
    unets = lookup(settings, "decoder.model.unets")
    for index, unet in enumerate(unets if isinstance(unets, list) else ()):
        if not isinstance(unet, dict):
            continue
        if index == 0 or unet.get("cond_on_image_embeds"):
            _fill(unet, f"decoder.model.unets.{index}", "image_embed_dim", widths.embed)
        if unet.get("cond_on_text_encodings"):
            _fill(unet, f"decoder.model.unets.{index}", "text_embed_dim", widths.encodings)
    return RunConfig.model_validate(settings)


def _of_own_clip(settings: Settings) -> Widths | None:
    if not isinstance(model := lookup(settings, "clip.model"), dict):
        return None
    # Checked inside a run's config, so that an error gives an option's whole path.
    clip = RunConfig.model_validate({"preset": "", "steps": 1, "clip": {"model": model}}).clip
    assert clip and clip.model
    return Widths(clip.model.dim_latent, clip.model.dim_text)


def _fill(options: Settings, path: str, name: str, width: int | None) -> None:
    stated = options.setdefault(name, width)
    if width and stated not in (None, width, str(width)):
        raise ConfigError(
            f"{path}.{name} is {stated}, but the CLIP or the stored embeddings give {width}. "
            f"Set it to {width}, or use the CLIP that the model is meant for."
        )
