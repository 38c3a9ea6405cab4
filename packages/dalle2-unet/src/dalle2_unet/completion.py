"""Fitting each backbone's options to its place in a cascade."""

from collections.abc import Sequence
from typing import Any

from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError
from diffusion_core.options import clip_size

from .config.decoder import DecoderConfig, StagePlan
from .config.unet import DecoderBackboneConfig


def completed(config: DecoderConfig, clip: Clip | None) -> DecoderConfig:
    """`config` with what it and its backbones left unset filled in. Whatever was set must agree."""
    if not (config.image_size or config.image_sizes):
        config = config.replace(image_size=clip_size(config, clip, "image_size"))
    clip_dim = clip_size(config, clip, "dim_latent")
    pairs = zip(config.unets, config.stages, strict=True)
    return config.replace(unets=[_completed(unet, config, plan, clip_dim) for unet, plan in pairs])


def configure(nets: Sequence[Any], config: DecoderConfig) -> None:
    """Give each backbone its completed options. All are checked before any is changed."""
    for number, (net, whole) in enumerate(zip(nets, config.unets, strict=True), start=1):
        built = dict(net.config) | {"channels_out": net.config.channels_out or whole.channels}
        changes = {name: value for name, value in whole if value != built[name]}
        if changes and not hasattr(net, "configure"):
            raise ConfigError(
                f"{type(net).__name__} does not fit as Unet {number} of this Decoder. Build it with "
                f"{', '.join(f'{name}={value}' for name, value in changes.items())}, or give it a method "
                "configure(self, config) that rebuilds its layers."
            )
    for net, whole in zip(nets, config.unets, strict=True):
        if hasattr(net, "configure"):
            net.configure(whole)


def _completed(
    unet: DecoderBackboneConfig, config: DecoderConfig, plan: StagePlan, clip_dim: int | None
) -> DecoderBackboneConfig:
    vae = plan.vae
    channels = vae.latent_dim if vae else config.channels
    # Each option, with its value and the reason for it.
    needs: dict[str, tuple[Any, str]] = {
        "channels": (channels, "its vae" if vae else "the Decoder's channels"),
        "channels_out": (channels * (1 + plan.learned_variance), f"learned_variance={plan.learned_variance}"),
        "lowres_cond": (plan.number > 1, "its place in the cascade"),
        "lowres_noise_cond": (plan.noise_lowres, "use_noise_for_lowres_cond"),
    }
    if config.unconditional:
        needs["cond_on_image_embeds"] = needs["cond_on_text_encodings"] = (False, "unconditional=True")
    elif plan.number == 1 or unet.cond_on_image_embeds:
        needs["cond_on_image_embeds"] = (True, "unconditional=False")
        if clip_dim:
            needs["image_embed_dim"] = (clip_dim, "the clip")
        elif unet.image_embed_dim is None:
            raise ConfigError(
                f"Unet {plan.number} has no image_embed_dim, and the Decoder has no clip. Give one of them, "
                "or pass unconditional=True to sample without embeddings."
            )
    if unet.cond_on_text_encodings and not (unet.text_embed_dim or config.unconditional):
        raise ConfigError(f"Unet {plan.number} has cond_on_text_encodings, but no text_embed_dim. Set it.")
    if vae and unet.channels == config.channels:
        unet = unet.replace(channels=channels)  # Scripts state the picture's channels for a latent Unet too.
    for name, (value, reason) in needs.items():
        if name in unet.model_fields_set and getattr(unet, name) not in (None, value):
            raise ConfigError(
                f"Unet {plan.number} has {name}={getattr(unet, name)}, but should have {value} because of "
                f"{reason}. Leave it out, and the Decoder sets it."
            )
    _check_sizes(unet, config, plan)
    return unet.replace(**{name: value for name, (value, _) in needs.items()})


def _check_sizes(unet: DecoderBackboneConfig, config: DecoderConfig, plan: StagePlan) -> None:
    vae = plan.vae
    if vae and vae.channels != config.channels:
        raise ConfigError(
            f"The vae of Unet {plan.number} has channels={vae.channels}, but should have "
            f"{config.channels}, as the Decoder has."
        )
    multiple = getattr(unet, "size_multiple", 1) * (vae.downscale if vae else 1)
    for name, side in (*(("image_sizes", side) for side in plan.size), ("random_crop_sizes", plan.crop_size)):
        if side and side % multiple:
            raise ConfigError(
                f"{name} has {side} for Unet {plan.number}, but should have a multiple of {multiple}. "
                "Change the size, or let the network downsample less (fewer dim_mults in a Unet)."
            )
