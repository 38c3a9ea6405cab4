"""Fitting each Unet's options to its place in a cascade."""

from typing import Any

from diffusion_core.errors import ConfigError

from .config.decoder import DecoderConfig, StagePlan
from .config.unet import UnetConfig


def completed(unet: UnetConfig, config: DecoderConfig, plan: StagePlan, clip_dim: int | None) -> UnetConfig:
    """`unet` with what was left unset filled in. Whatever was set must agree."""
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
        needs |= dict.fromkeys(
            ("cond_on_image_embeds", "cond_on_text_encodings"), (False, "unconditional=True")
        )
    elif plan.number == 1 or unet.cond_on_image_embeds:
        needs["cond_on_image_embeds"] = (True, "unconditional=False")
        if clip_dim:
            needs["image_embed_dim"] = (clip_dim, "the clip")
        elif unet.image_embed_dim is None:
            raise ConfigError(
                f"Unet {plan.number} has no image_embed_dim, and the Decoder has no clip. Give one of them, "
                "or pass unconditional=True to draw without embeddings."
            )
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


def _check_sizes(unet: UnetConfig, config: DecoderConfig, plan: StagePlan) -> None:
    vae = plan.vae
    if vae and vae.channels != config.channels:
        raise ConfigError(
            f"The vae of Unet {plan.number} has channels={vae.channels}, but should have "
            f"{config.channels}, as the Decoder has."
        )
    multiple = unet.size_multiple * (vae.downscale if vae else 1)
    for name, side in (*(("image_sizes", side) for side in plan.size), ("random_crop_sizes", plan.crop_size)):
        if side and side % multiple:
            raise ConfigError(
                f"{name} has {side} for Unet {plan.number}, but should have a multiple of {multiple}. "
                "Change the size, or use fewer dim_mults."
            )
