"""The names and shapes of the predecessor's prior network, translated into ours."""

from torch import Tensor

from dalle2_prior.config import PriorConfig

from .contents import OLD, Renames, renamed

_RENAMES: Renames = (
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
    name = renamed(name, _RENAMES)
    if _JOINT_LAYER not in name or tensor.ndim != 2 or len(tensor) < 2:
        return {name: tensor}
    halves = zip(("to_value", "to_gate"), tensor.chunk(2), strict=True)
    return {name.replace(_JOINT_LAYER, f".feed_forward.{layer}."): half for layer, half in halves}
