"""The options of the prior and of its network."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, SerializeAsAny, model_validator
from typing_extensions import Self

from diffusion_core.errors import ConfigError
from diffusion_core.options import (
    ClipConditionedConfig,
    KindConfig,
    Kinds,
    ObjectiveName,
    Schedule,
    SchedulerConfig,
    Share,
    objective_name,
    with_widths,
)

ROTARY_FEATURES = 32

# The options of diffusers' PriorTransformer that give other models, such as Shap-E, other tokens.
_UNCLIP_FORM: dict[str, tuple[Any, ...]] = {
    "additional_embeddings": (4,),
    "added_emb_type": ("prd",),
    "encoder_hid_proj_type": ("linear",),
    "norm_in_type": (None,),
    "embedding_proj_norm_type": (None,),
}
_OTHER_WIDTHS = ("embedding_proj_dim", "clip_embed_dim")


class PriorBackboneConfig(KindConfig):
    """The options that the prior reads from any backbone. Extend it with a `kind` and your own options."""

    image_embed_dim: PositiveInt | None = None
    """Width of CLIP's image and text embeddings."""
    text_encodings_dim: PositiveInt | None = None
    """Width of CLIP's token encodings; that of the embeddings if unset."""
    max_text_len: NonNegativeInt = 0
    """The most token encodings that the network reads; 0 leaves them out."""
    num_timesteps: PositiveInt | None = None
    """Length of a learned table of timesteps; if unset, time is continuous."""
    self_cond: bool = False
    """Also read the previous estimate of the clean embedding."""

    @property
    def embed_dim(self) -> int:
        if self.image_embed_dim is None:
            raise ConfigError(
                f"The network of kind {self.kind!r} has no image_embed_dim. Set it to the CLIP's."
            )
        return self.image_embed_dim

    @property
    def encodings_dim(self) -> int:
        return self.text_encodings_dim or self.embed_dim


class PriorNetworkConfig(PriorBackboneConfig):
    kind: Literal["transformer"] = "transformer"
    """Which network this is. Another kind has options of its own."""
    dim: PositiveInt
    """Width of the transformer."""
    depth: PositiveInt
    """Number of layers."""
    image_embed_dim: PositiveInt | None = None
    """Width of CLIP's image and text embeddings; `dim` if unset."""
    dim_head: PositiveInt = 64
    """Width of one attention head."""
    heads: PositiveInt = 8
    """Number of attention heads."""
    ff_mult: PositiveFloat = 4
    """Hidden width of the feed-forward layers, as a multiple of `dim`."""
    num_time_embeds: PositiveInt = 1
    """Tokens for the timestep."""
    num_image_embeds: PositiveInt = 1
    """Tokens for the noisy image embedding."""
    num_text_embeds: PositiveInt = 1
    """Tokens for the text embedding."""
    max_text_len: NonNegativeInt = 256
    """Positions for token encodings, which are cut or padded to fit; 0 leaves them out."""
    norm_in: bool = False
    """Normalise the tokens before the first layer."""
    norm_out: bool = True
    """Normalise the last layer's output."""
    attn_dropout: Share = 0.0
    """Dropout on the attention weights."""
    ff_dropout: Share = 0.0
    """Dropout inside the feed-forward layers."""
    final_proj: bool = True
    """End with a linear map."""
    normformer: bool = False
    """Normalise inside the feed-forward layers too."""
    rotary_emb: bool = True
    """Turn queries and keys by their position."""
    cosine_sim_attn: bool = True
    """Attention logits are 16 times the cosine; if off, the dot product over the root of `dim_head`."""
    position_bias_scale: PositiveFloat = 1.0
    """Factor on the learned bias that attention gives to each distance."""
    divide_by_max: bool = False
    """Divide the output by its largest feature before `norm_out`. Unstable: for imported weights only."""

    @property
    def embed_dim(self) -> int:
        return self.image_embed_dim or self.dim

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.final_proj and self.embed_dim != self.dim:
            raise ValueError(f"final_proj is off, but is needed to go from {self.dim} to {self.embed_dim}")
        if self.rotary_emb and min(self.dim_head, ROTARY_FEATURES) % 2:
            raise ValueError(f"dim_head is {self.dim_head}, but should be even for rotary_emb")
        if self.divide_by_max and not self.norm_out:
            raise ValueError("divide_by_max is on, but needs norm_out")
        if self.dim * self.ff_mult < 1:
            raise ValueError(f"ff_mult is {self.ff_mult}, but should be at least 1 / dim")
        return self


class PriorMLPConfig(PriorBackboneConfig):
    kind: Literal["residual-mlp"] = "residual-mlp"
    """Which network this is."""
    dim: PositiveInt
    """Width of the network."""
    depth: PositiveInt
    """Number of layers."""
    ff_mult: PositiveInt = 1
    """Hidden width of a layer, as a multiple of `dim`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("max_text_len", "num_timesteps", "self_cond"):
            if getattr(self, name):
                raise ValueError(f"{name} is for the transformer. Leave it out, or set kind to transformer")
        return self


class DiffusersPriorConfig(PriorBackboneConfig):
    kind: Literal["diffusers-prior"] = "diffusers-prior"
    """Which network this is."""
    architecture: dict[str, Any]
    """The config of diffusers' `PriorTransformer`, from which the other options follow."""

    @model_validator(mode="before")
    @classmethod
    def _follow_the_architecture(cls, options: Any) -> Any:
        if not isinstance(options, dict) or not isinstance(theirs := options.get("architecture"), dict):
            return options
        width = theirs.get("embedding_dim", 768)
        for name, allowed in (_UNCLIP_FORM | dict.fromkeys(_OTHER_WIDTHS, (None, width))).items():
            if theirs.get(name, allowed[0]) not in allowed:
                raise ValueError(
                    f"this PriorTransformer has {name}={theirs[name]!r}, so it is no unCLIP prior. "
                    "Give a prior like those of Karlo and Kandinsky"
                )
        implied = {"image_embed_dim": width, "max_text_len": theirs.get("num_embeddings", 77)}
        for name, value in (implied | {"text_encodings_dim": width, "self_cond": False}).items():
            if options.get(name) not in (None, value):
                raise ValueError(f"{name} is {options[name]}, but the architecture needs {value}")
        return options | implied


BACKBONES = Kinds(
    PriorBackboneConfig,
    PriorNetworkConfig,
    {
        "transformer": "dalle2_prior.network:DiffusionPriorNetwork",
        "residual-mlp": "dalle2_prior.mlp:PriorMLP",
        "diffusers-prior": "dalle2_prior.pretrained:DiffusersPrior",
    },
)


class PriorConfig(ClipConditionedConfig):
    # It holds a config of any kind. It names the default kind, so that its options are documented.
    net: Annotated[PriorNetworkConfig, BACKBONES.validator, SerializeAsAny()]
    """The network."""
    image_embed_dim: PositiveInt | None = None
    """Width of the embeddings; must agree with the network and the CLIP."""
    image_size: PositiveInt | None = None
    """Picture size of the intended CLIP; attaching one of another size warns."""
    image_channels: PositiveInt | None = None
    """Channels of the intended CLIP; attaching one with others warns."""
    sample_timesteps: PositiveInt | None = None
    """Steps when sampling; all of `timesteps` if unset."""
    cond_drop_prob: Share = 0.0
    """Share of training items whose text is dropped, which guidance needs."""
    text_cond_drop_prob: Share | None = None
    """Takes the place of `cond_drop_prob` when set."""
    predict_x_start: bool = True
    """Predict the clean embedding; if off, the noise."""
    predict_v: bool = False
    """Predict v, whatever `predict_x_start` says."""
    beta_schedule: Schedule = "cosine"
    """How noise grows with the timestep."""
    condition_on_text_encodings: bool = True
    """Read the token encodings as well as the text embedding, if the network has positions for them."""
    scheduler: SchedulerConfig | None = None
    """A released prior's own timesteps, betas and clamp."""
    standardize_embeds: bool | Literal["image"] = False
    """Centre and scale each feature of both embeddings, or with `image` of that one alone, using statistics
    from `fit_embed_statistics`."""
    image_embed_scale: PositiveFloat | None = None
    """Typical length of an embedding while it is diffused; the root of its width if unset."""
    sampling_clamp_l2norm: bool = False
    """Bring every estimate to unit length while sampling."""
    sampling_final_clamp_l2norm: bool = False
    """Bring the sample to unit length."""
    training_clamp_l2norm: bool = False
    """Bring the estimate to unit length before the loss."""
    init_image_embed_l2norm: bool = False
    """Start sampling from noise of length `image_embed_scale`."""

    @property
    def objective(self) -> ObjectiveName:
        return objective_name(self.predict_x_start, self.predict_v)

    @property
    def drop_prob(self) -> float:
        return self.cond_drop_prob if self.text_cond_drop_prob is None else self.text_cond_drop_prob

    @property
    def reads_text_encodings(self) -> bool:
        return self.condition_on_text_encodings and self.net.max_text_len > 0

    def resolved(self, classes: Sequence[type] = ()) -> Self:
        """A copy whose network is checked by the class of its kind: ours, or one in `classes`."""
        return self.replace(net=BACKBONES.resolve(self.net, classes))

    def fitted(self, embed_dim: int | None, encodings_dim: int | None) -> Self:
        """A copy whose network takes a CLIP's embeddings and token encodings. `None` is an unknown width."""
        encodings_dim = encodings_dim if self.reads_text_encodings else None
        return self.replace(
            net=with_widths(self.net, "net", image_embed_dim=embed_dim, text_encodings_dim=encodings_dim)
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A width that the network leaves open may yet be fitted, so the prior checks that when it is built.
        if self.net.image_embed_dim:
            check_embed_dim(self, "image_embed_dim", self.image_embed_dim)
        if (self.sample_timesteps or 0) > self.timesteps:
            raise ValueError(
                f"sample_timesteps is {self.sample_timesteps}, but should be at most {self.timesteps}"
            )
        if self.net.num_timesteps and self.net.num_timesteps < self.timesteps:
            raise ValueError(
                f"timesteps is {self.timesteps}, but the network's num_timesteps is only "
                f"{self.net.num_timesteps}. Make them equal"
            )
        return self


def check_embed_dim(config: PriorConfig, name: str, width: int | None) -> None:
    if width not in (None, config.net.embed_dim):
        raise ConfigError(
            f"{name} is {width}, but the network's is {config.net.embed_dim}. "
            f"Build the network with image_embed_dim={width}."
        )
