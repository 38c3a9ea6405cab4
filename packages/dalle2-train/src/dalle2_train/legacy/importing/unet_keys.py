"""The names and shapes of the predecessor's Unet tensors, translated into ours."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dalle2_unet.config import UnetConfig
from dalle2_unet.unet import Unet

from .contents import OLD, Renames, misfit, renamed

_RENAMES: Renames = (
    (r"^init_conv\.", "stem."),
    (r"^init_resnet_block\.", "stem_block."),
    (r"^to_time_hiddens\.1\.", "conditioner.time."),
    (r"^to_time_tokens\.0\.", "conditioner.time_to_tokens."),
    (r"^to_time_cond\.0\.", "conditioner.time_to_modulation."),
    (r"^image_to_tokens\.0\.", "conditioner.image.to_tokens."),
    (r"^to_image_hiddens\.", "conditioner.image.to_modulation."),
    (r"^null_image_embed$", "conditioner.image.null_tokens"),
    (r"^null_image_hiddens$", "conditioner.image.null_modulation"),
    (r"^text_to_cond\.", "conditioner.text.to_tokens."),
    (r"^null_text_embed$", "conditioner.text.null_tokens"),
    (r"^norm_cond\.", "conditioner.norm."),
    (r"^norm_mid_cond\.", "conditioner.middle_norm."),
    (r"^to_lowres_noise_cond\.1\.", "conditioner.noise_level.0."),
    (r"^to_lowres_noise_cond\.3\.", "conditioner.noise_level.2."),
    (r"^downs\.(\d+)\.0\.(?:1\.)?", r"down.\1.enter."),
    (r"^downs\.(\d+)\.3\.", r"down.\1.attention."),
    (r"^downs\.(\d+)\.4\.(?:1\.)?", r"down.\1.leave."),
    (r"^ups\.(\d+)\.2\.", r"up.\1.attention."),
    (r"^ups\.(\d+)\.3\.(?:net\.0|1)\.", r"up.\1.leave.conv."),
    (r"^(?:(down)s\.(\d+)\.1|(up)s\.(\d+)\.0)\.", r"\1\3.\2\4.blocks.0."),
    (
        r"^(down|up)s\.(\d+)\.[12]\.(\d+)\.",
        lambda found: f"{found[1]}.{found[2]}.blocks.{int(found[3]) + 1}.",
    ),
    (r"^mid_block1\.", "middle.before."),
    (r"^mid_attn\.", "middle.attention."),
    (r"^mid_block2\.", "middle.after."),
    (r"^upsample_combiner\.fmap_convs\.(\d+)\.project\.", r"head.readouts.\1.conv."),
    (r"^upsample_combiner\.fmap_convs\.", "head.readouts."),
    (r"^final_resnet_block\.", "head.block."),
    (r"^to_out\.", "head.conv."),
    (r"\.time_mlp\.1\.", ".to_modulation."),
    (r"\.block([12])\.project\.", r".conv\1."),
    (r"\.block1\.norm\.", ".modulated_norm."),
    (r"\.block2\.norm\.", ".norm."),
    (r"\.res_conv\.", ".shortcut."),
    (r"\.cross_attn\.", ".cross_attention."),
    (r"\.fn\.fn\.", ".attention."),
    (r"\.fn\.", "."),
    (r"\.to_out\.0\.", ".to_out."),
    (r"\.to_out\.1\.", ".out_norm."),
    (r"\.g$", ".weight"),
)

# The predecessor stores these even where its options never read them.
_SOMETIMES_UNUSED = re.compile(r"null_(image_embed|image_hiddens|text_embed)|norm_cond\.(weight|bias)")


def arithmetic_options(version: str, attn_dim_head: int) -> dict[str, Any]:
    """The Unet options, beyond those that it saved, that make ours compute as that version did."""
    if version != OLD:
        return {}
    return {
        "pixel_unshuffle_downsample": False,
        "sparse_attn_scale_values": False,
        "self_attn_scale": attn_dim_head**-0.5,
    }


def unet_key(name: str) -> str:
    """Our name for one of its tensors, in either version."""
    return renamed(name, _RENAMES)


def unet_state(tensors: Mapping[str, Tensor], config: UnetConfig) -> dict[str, Tensor]:
    """The state dict of `Unet.from_config(config)`, as views of `tensors`; or the first misfit, named.

    `config` is as a Decoder completes it.
    """
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in Unet.from_config(config).state_dict().items()}
    state = _implied_tensors(config)
    for name, tensor in tensors.items():
        key = unet_key(name)
        if key not in shapes and _SOMETIMES_UNUSED.fullmatch(name):
            continue
        if key not in shapes or not _fits(tensor.shape, shapes[key]):
            raise misfit(name, tuple(tensor.shape), tuple(shapes[key]) if key in shapes else "absent")
        state[key] = tensor.reshape(shapes[key])
    for key, shape in shapes.items():
        if key not in state:
            raise misfit(key, "absent", tuple(shape))
    return state


def _implied_tensors(config: UnetConfig) -> dict[str, Tensor]:
    """The predecessor repeats an embedding that is as wide as a token. Our layer then does the same."""
    if not config.cond_on_image_embeds or config.image_embed_dim != config.context_dim:
        return {}
    copies = torch.eye(config.context_dim).repeat(config.num_image_tokens, 1)
    return {
        "conditioner.image.to_tokens.weight": copies,
        "conditioner.image.to_tokens.bias": torch.zeros(len(copies)),
    }


def _fits(stored: torch.Size, needed: torch.Size) -> bool:
    # Its 1x1 kernel after a pixel-unshuffle holds our 2x2 kernel, in the same order.
    unshuffled = len(needed) == 4 and needed[2:] == (2, 2) and stored == (needed[0], 4 * needed[1], 1, 1)
    return unshuffled or [n for n in stored if n != 1] == [n for n in needed if n != 1]
