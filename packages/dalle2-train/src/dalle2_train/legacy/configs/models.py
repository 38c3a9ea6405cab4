"""The model sections of the predecessor's JSON configs: `clip`, `decoder` and `prior`.

Each extends our own config with the keys and habits of those files, and `translated()` gives ours back.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

import dalle2_prior
import dalle2_unet
from dalle2_prior.config import PriorConfig, PriorNetworkConfig
from dalle2_unet.config import DecoderConfig, UnetConfig
from diffusion_core.config import stated
from diffusion_core.errors import ConfigError

from .notices import Section, no_effect, notice, replaced, without_unknown

if TYPE_CHECKING:
    from dalle2_clip_adapters.base import ClipModel


class ClipSection(Section):
    _prefix = "clip."

    make: Literal["openai", "open_clip", "x-clip", "coca"] = "openai"
    """The library that the CLIP comes from."""
    model: str = "ViT-L/14"
    """For openai, a model's name; for open_clip, anything that `load_clip` takes."""
    base_model_kwargs: dict[str, Any] | None = None
    """For x-clip, the keywords of its constructor."""

    @property
    def is_pretrained(self) -> bool:
        return self.make in ("openai", "open_clip")

    def reading(self, name: str) -> str:
        """What `--clip NAME` means beside this section: a bare architecture has the weights of `make`."""
        import open_clip

        from dalle2_clip_adapters.adapters.open_clip import architecture_name

        tags = [] if Path(name).is_dir() else open_clip.list_pretrained_tags_by_model(architecture_name(name))
        if self.make == "open_clip" and tags:
            notice(
                f"{name} names no weights. dalle2-pytorch took the last that open_clip lists, today "
                f"{tags[-1]}, and so do we. To choose, write {name}/TAG."
            )
            return f"{name}/{tags[-1]}"
        if "openai" in tags:
            notice(
                f"{name} is taken with OpenAI's weights, as in dalle2-pytorch. To choose, write {name}/TAG."
            )
            return f"{name}/openai"
        return name

    def create(self) -> "ClipModel":
        """The pretrained CLIP that the section names, or an x-clip with fresh weights."""
        from dalle2_clip_adapters import OpenAIClipAdapter, XClipAdapter, load_clip

        if self.make == "openai":
            return OpenAIClipAdapter(self.model)
        if self.make == "open_clip":
            return load_clip(self.reading(self.model))
        if self.make == "x-clip":
            return XClipAdapter.from_config(
                XClipAdapter.config_class(base_model_kwargs=self.base_model_kwargs or {})
            )
        raise ConfigError(
            "clip.make is 'coca', but JSON cannot describe a CoCa's image encoder. Build the model in "
            "Python, and pass clip=CoCaAdapter(model, image_size=...)."
        )

    @model_validator(mode="after")
    def _check(self) -> "ClipSection":
        if self.is_pretrained and self.base_model_kwargs:
            no_effect("clip.base_model_kwargs", f"make is {self.make!r}")
        return self


class DecoderSection(DecoderConfig):
    clip: ClipSection | None = None
    """The CLIP that embeds images and captions; none when the embeddings come with the data."""

    def translated(self) -> DecoderConfig:
        return DecoderConfig(**stated(self, without={"clip"}))

    def create(self) -> "dalle2_unet.Decoder":
        return dalle2_unet.Decoder.from_config(self.translated(), clip=self.clip and self.clip.create())

    @model_validator(mode="before")
    @classmethod
    def _as_it_was_built(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        section = without_unknown(without_nulls(section), cls.model_fields, "decoder.")
        sizes, unets = section.get("image_sizes"), section.get("unets")
        if isinstance(sizes, list | tuple) and all(isinstance(size, int) for size in sizes):
            section["image_sizes"] = sorted(set(sizes))
        if isinstance(unets, list | tuple):
            section["unets"] = [
                _unet_as_it_was_built(unet, index, section) if isinstance(unet, dict) else unet
                for index, unet in enumerate(unets)
            ]
        return section


class NetworkSection(PriorNetworkConfig):
    def create(self) -> "dalle2_prior.DiffusionPriorNetwork":
        return dalle2_prior.DiffusionPriorNetwork.from_config(self)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return without_unknown(without_nulls(section), cls.model_fields, "prior.net.")


class PriorSection(PriorConfig):
    net: NetworkSection
    """The network."""
    clip: ClipSection | None = None
    """The CLIP that embeds captions; none when text embeddings come with the data."""

    def translated(self) -> PriorConfig:
        return PriorConfig(
            **stated(self, without={"clip", "net"}), net=PriorNetworkConfig(**stated(self.net))
        )

    def create(self) -> "dalle2_prior.DiffusionPrior":
        return dalle2_prior.DiffusionPrior.from_config(
            self.translated(), clip=self.clip and self.clip.create()
        )

    @model_validator(mode="before")
    @classmethod
    def _drop_conditions_only(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        section = without_nulls(section)
        if section.pop("image_cond_drop_prob", None):
            no_effect("image_cond_drop_prob", "the noisy input is never dropped")
        return without_unknown(section, cls.model_fields, "prior.")


def with_nested_unets(file: Mapping[str, Any]) -> dict[str, Any]:
    """A config file in the latest layout: older ones have `unets` beside `decoder`, not inside it."""
    decoder = file.get("decoder")
    if "unets" not in file or not isinstance(decoder, dict):
        return dict(file)
    if "unets" in decoder:
        replaced("unets", "decoder.unets")
    rest = dict(file)
    rest["decoder"] = {"unets": rest.pop("unets")} | decoder
    return rest


def _unet_as_it_was_built(unet: dict[str, Any], index: int, decoder: dict[str, Any]) -> dict[str, Any]:
    unet = without_nulls(unet)
    conditional = not decoder.get("unconditional")
    actual = {
        "out_dim": None,
        "attend_at_middle": True,
        "channels": decoder.get("channels", 3),
        "lowres_cond": index > 0,
        "cond_on_image_embeds": conditional and index == 0,
    }
    if not conditional:
        actual["cond_on_text_encodings"] = False
    for name, value in actual.items():
        if (given := unet.pop(name, value)) != value:
            no_effect(f"unets.{index}.{name}", f"it is {given!r}, but dalle2-pytorch used {value}")
    derived = {"channels_out": "learned_variance", "lowres_noise_cond": "use_noise_for_lowres_cond"}
    for name, source in derived.items():
        if unet.pop(name, None):
            no_effect(f"unets.{index}.{name}", f"it follows from {source}")
    if unet.pop("nearest_upsample", None):
        no_effect(
            f"unets.{index}.nearest_upsample",
            "an import reads it from the tensors; otherwise turn off pixel_shuffle_upsample",
        )
    return unet if "kind" in unet else without_unknown(unet, UnetConfig.model_fields, f"unets.{index}.")


def without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    """The predecessor's saved configs hold null for what was left unset."""
    return {key: value for key, value in section.items() if value is not None}
