"""The names and shapes of the predecessor's tensors, translated into ours."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle2_prior.config import PriorConfig
from dalle2_unet.config import UnetConfig
from dalle2_unet.unet import Unet
from diffusion_core.errors import CheckpointError

OLDEST, OLD, LAST = (
    "0.15.4",
    "1.1.0",
    "1.15.6",
)  # The versions that can be imported; the first, only decoders.
Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_UNET_RENAMES: Renames = (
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
    (r"^ups\.(\d+)\.3\.", r"up.\1.leave."),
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
    (r"\.(g|gamma)$", ".weight"),
)

# In 0.15.4 each gain has a bias beside it, which stays zero.
NORM_BIAS = ".beta"
# The predecessor stores these even where its options never read them.
_SOMETIMES_UNUSED = re.compile(r"null_(image_embed|image_hiddens|text_embed)|norm_cond\.(weight|bias)")


def arithmetic_options(version: str, attn_dim_head: int) -> dict[str, Any]:
    """The Unet options, beyond those that it saved, that make ours compute as that version did."""
    if version == LAST:
        return {}
    return {
        "pixel_unshuffle_downsample": False,
        "sparse_attn_scale_values": False,
        "self_attn_scale": attn_dim_head**-0.5,
    }


def oldest_upsampling(names: Iterable[str]) -> dict[str, bool]:
    """In 0.15.4 a Unet upsamples by transposed convolutions, or with `nearest_upsample` by doubling."""
    transposed = any(re.fullmatch(r"ups\.\d+\.3\.weight", name) for name in names)
    return {"transposed_conv_upsample": transposed, "pixel_shuffle_upsample": False}


def with_lowres_inputs(key: str, tensor: Tensor, shape: Sequence[int], config: UnetConfig) -> Tensor:
    """In 0.15.4 the last convolution does not see the low-resolution image, so ours gives it no weight."""
    if (
        key == "head.conv.weight"
        and config.lowres_cond
        and tensor.shape[1:2] == (shape[1] - config.channels,)
    ):
        return F.pad(tensor, (0, 0, 0, 0, 0, config.channels))
    return tensor


def unet_key(name: str) -> str:
    """Our name for one of its tensors, in either version."""
    return _renamed(name, _UNET_RENAMES)


def unet_state(tensors: Mapping[str, Tensor], config: UnetConfig) -> dict[str, Tensor]:
    """The state dict of `Unet.from_config(config)`, as views of `tensors`; or the first misfit, named.

    `config` is as a Decoder completes it.
    """
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in Unet.from_config(config).state_dict().items()}
    state = _implied_tensors(config)
    for name, tensor in tensors.items():
        key = unet_key(name)
        if key not in shapes and (_SOMETIMES_UNUSED.fullmatch(name) or name.endswith(NORM_BIAS)):
            continue
        tensor = with_lowres_inputs(key, tensor, shapes.get(key, ()), config)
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


_PRIOR_RENAMES: Renames = (
    (r"^learned_query$", "query"),
    (r"^null_text_embed$", "null_text_encodings"),
    (r"^null_text_embeds$", "null_text_tokens"),
    (r"^to_(text|image)_embeds\.0\.", r"to_\1_tokens."),
    (r"^to_time_embeds\.0\.1\.net\.(\d)\.(?:0\.)?", lambda found: f"to_time_tokens.mlp.{2 * int(found[1])}."),
    (r"^to_time_embeds\.0\.", "to_time_tokens."),
    (r"^causal_transformer\.", "transformer."),
    (r"^transformer\.init_norm\.", "transformer.norm_in."),
    (r"^transformer\.norm\.", "transformer.norm_out."),
    (r"\.project_out\.", ".to_out."),
    (r"\.rel_pos_bias\.relative_attention_bias\.", ".position_bias."),
    (r"(layers\.\d+)\.0\.", r"\1.attention."),
    (r"(layers\.\d+)\.1\.", r"\1.feed_forward."),
    (r"\.to_out\.0\.", ".to_out."),
    (r"\.to_out\.1\.", ".out_norm."),
    (r"\.feed_forward\.0\.", ".feed_forward.norm."),
    (r"\.feed_forward\.3\.", ".feed_forward.hidden_norm."),
    (r"\.feed_forward\.5\.", ".feed_forward.to_out."),
    (r"\.g$", ".weight"),
)
_JOINT_LAYER = ".feed_forward.1."


def with_arithmetic(config: PriorConfig, version: str) -> PriorConfig:
    """`config` with the options that make our prior compute as that version did."""
    net = config.net.replace(divide_by_max=config.net.norm_out)
    if version != OLD:
        return config.replace(net=net)
    # Its condition dropout did nothing, whatever the config said.
    net = net.replace(cosine_sim_attn=False, position_bias_scale=128)
    return config.replace(net=net, cond_drop_prob=0, text_cond_drop_prob=None)


def prior_tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """What one of its network's tensors becomes in ours."""
    name = _renamed(name, _PRIOR_RENAMES)
    if _JOINT_LAYER not in name or tensor.ndim != 2 or len(tensor) < 2:
        return {name: tensor}
    halves = zip(("to_value", "to_gate"), tensor.chunk(2), strict=True)
    return {name.replace(_JOINT_LAYER, f".feed_forward.{layer}."): half for layer, half in halves}


def _renamed(name: str, renames: Renames) -> str:
    """Each rule applies to the result of the one before."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def misfit(name: str, stored: object, needed: object) -> CheckpointError:
    return CheckpointError(
        f"The config does not fit the tensors: {name} is {stored} in the file and {needed} by the config. "
        "Give the config that it was trained with."
    )
