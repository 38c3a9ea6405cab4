"""The options of a cascade, and what they come to for each of its stages."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)
from typing_extensions import Self

from diffusion_core.config import Config
from diffusion_core.errors import ConfigError
from diffusion_core.options import (
    ClipConditionedConfig,
    Kinds,
    ObjectiveName,
    OddSize,
    Schedule,
    SchedulerConfig,
    Share,
    objective_name,
    with_widths,
)

from ..vqgan.config import AutoencoderConfig, VQGanVAEConfig
from .unet import DecoderBackboneConfig, UnetConfig

BACKBONES = Kinds(
    DecoderBackboneConfig,
    UnetConfig,
    {
        "unet": "dalle2_unet.unet:Unet",
        "diffusers-unet2d": "dalle2_unet.pretrained.unet2d:DiffusersUnet2D",
        "karlo-unet": "dalle2_unet.pretrained.karlo:KarloUnet",
        "karlo-upsampler": "dalle2_unet.pretrained.karlo:KarloUpsampler",
        "kandinsky-unet": "dalle2_unet.pretrained.kandinsky:KandinskyUnet",
    },
)
AUTOENCODERS = Kinds(
    AutoencoderConfig,
    VQGanVAEConfig,
    {
        "vqgan": "dalle2_unet.vqgan.vae:VQGanVAE",
        "diffusers-autoencoder": "dalle2_unet.pretrained.autoencoder:DiffusersAutoencoder",
    },
)
# These hold a config of any kind. They name the default kind, so that its options are documented.
AnyBackbone = Annotated[UnetConfig, BACKBONES.validator, SerializeAsAny()]
AnyAutoencoder = Annotated[VQGanVAEConfig, AUTOENCODERS.validator, SerializeAsAny()]

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
Flags = bool | tuple[bool, ...]
Counts = PositiveInt | tuple[PositiveInt | None, ...] | None


class DistilledConfig(Config):
    """What a distilled Unet was trained for."""

    times: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The timesteps of its ddim steps, from the noisiest."""
    cond_scale: float = 1.0
    """The CFG scale that is folded into it."""
    guidance_rescale: Share = 0.0
    """The rescaling that is folded in with it."""


class StagePlan(NamedTuple):
    """The per-stage options of one stage."""

    number: int  # Counted from 1.
    size: tuple[int, int]
    lowres_size: tuple[int, int] | None
    vae: AnyAutoencoder | None
    beta_schedule: Schedule
    scheduler: SchedulerConfig | None
    objective: ObjectiveName
    learned_variance: bool
    p2_loss_weight_gamma: float
    sample_timesteps: int | None
    use_dynamic_thres: bool
    crop_size: int | None
    blur_lowres: bool
    noise_lowres: bool
    bicubic_lowres: bool
    distilled: DistilledConfig | None


class DecoderConfig(ClipConditionedConfig):
    unets: tuple[AnyBackbone, ...] = Field(min_length=1)
    """The networks, from the smallest picture to the largest."""
    image_size: Size | None = None
    """The picture's size, for a single Unet; by default the CLIP's."""
    image_sizes: tuple[Size, ...] | None = None
    """Each Unet's picture size: a side, or (height, width)."""
    channels: PositiveInt = 3
    """Channels of the pictures."""
    vae: AnyAutoencoder | tuple[AnyAutoencoder | None, ...] | None = None
    """Per Unet, the autoencoder in whose latents it works. A lone one is the first Unet's."""
    auto_normalize_img: bool = True
    """Pictures are in [0, 1]; if off, they are given and returned in [-1, 1]."""

    unconditional: bool = False
    """Take neither image embeddings nor text."""
    condition_on_text_encodings: bool | None = None
    """If given, it must say whether any Unet has `cond_on_text_encodings`."""
    standardize_embeds: bool = False
    """Centre and scale each feature of the image embedding; see `Decoder.fit_embed_statistics`."""
    image_cond_drop_prob: Share = 0.1
    """How often training drops the image embedding, which makes guidance possible."""
    text_cond_drop_prob: Share = 0.5
    """How often training drops the text."""

    beta_schedule: Schedule | tuple[Schedule, ...] | None = None
    """One, or one per Unet; by default cosine, and linear for the last Unet of a cascade."""
    scheduler: SchedulerConfig | tuple[SchedulerConfig | None, ...] | None = None
    """Per Unet, a released model's betas, spacing, variance and clamp. A lone one is the first Unet's."""
    predict_x_start: Flags = False
    """Predict the clean picture and not the noise: one value, or one per Unet."""
    predict_v: Flags = False
    """Predict v, which wins over `predict_x_start`: one value, or one per Unet."""
    predict_x_start_for_latent_diffusion: bool = False
    """`predict_x_start` for every Unet that has a `vae`."""
    p2_loss_weight_gamma: NonNegativeFloat | tuple[NonNegativeFloat, ...] = 0.0
    """Weigh the loss by (k + SNR) to the minus gamma: one value, or one per Unet."""
    p2_loss_weight_k: NonNegativeFloat = 1.0
    """That k."""
    min_snr_offset: NonNegativeFloat = 0.0
    """Added to the SNR before `min_snr_gamma` caps it. At 1, the noisiest steps count as under v."""
    learned_variance: Flags = True
    """Predict each step's variance too, per Unet. A lone value is the first Unet's. For another kind of
    network, the default is whether its `channels_out` leaves room for the variance."""
    learned_variance_constrain_frac: bool = False
    """Pass the variance's mixing share through a sigmoid."""
    vb_loss_weight: NonNegativeFloat = 0.001
    """Weight of the variational term, which trains that variance."""

    random_crop_sizes: Counts = None
    """Train upsamplers on squares of this side: one value, or one per Unet or per upsampler."""
    use_blur_for_lowres_cond: Flags = True
    """Blur the low-resolution picture in training: one value, or one per Unet or per upsampler."""
    blur_prob: Share = 0.5
    """The share of pictures that are blurred."""
    blur_sigma: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 0.6
    """The blur's deviation in pixels, or a range to draw it from."""
    blur_kernel_size: OddSize = 3
    """The blur's odd kernel size."""
    lowres_downsample_first: bool = True
    """Blur after shrinking to the low resolution; if off, before."""
    use_bicubic_for_lowres_cond: Flags = False
    """Enlarge that picture by a cubic, not by repeating pixels: one value, or one per Unet or upsampler."""
    use_noise_for_lowres_cond: Flags = False
    """Add noise of a known level to that picture: one value, or one per Unet or per upsampler."""
    lowres_noise_sample_level: Share = 0.2
    """That level when sampling."""

    sample_timesteps: Counts = None
    """Sampling steps: one number, or one per Unet; by default `timesteps`."""
    distilled: tuple[DistilledConfig | None, ...] | None = None
    """Per Unet, the steps and guidance that it is distilled to. `dalle2-train distill` sets this."""
    ddim_sampling_eta: Share = 0.0
    """How much fresh noise each ddim step adds."""
    clip_denoised: bool = True
    """Keep each estimate of the clean picture within the pixel range, unless `scheduler` decides that."""
    use_dynamic_thres: Flags = False
    """Do so by rescaling at a percentile, which suits strong guidance: one value, or one per Unet."""
    dynamic_thres_percentile: Share = 0.95
    """That percentile, as a share."""
    clip_x_start: bool = True
    """Has no effect, and warns if off: see `clip_denoised`."""
    deblock: Share = 0.0
    """In generated images, smooth ripples below this share of the pixel range, such as the patches' grid."""

    @property
    def stages(self) -> list[StagePlan]:
        count = len(self.unets)
        given = self.image_sizes or ((self.image_size,) if self.image_size else ())
        sizes = [size if isinstance(size, tuple) else (size, size) for size in given]
        if len(sizes) != count:
            raise ConfigError(
                f"image_sizes is {given or None}, but should hold one size for each of the {count} Unets. "
                "A single Unet may take image_size, or the size of a clip."
            )
        vaes = self._from_first("vae", None)
        schedules = self._each("beta_schedule")
        if self.beta_schedule is None:
            schedules = ["linear" if 0 < i == count - 1 else "cosine" for i in range(count)]
        latent_x0 = [self.predict_x_start_for_latent_diffusion and vae is not None for vae in vaes]
        students, counts = self._each("distilled"), self._each("sample_timesteps")
        return [
            StagePlan(
                number=i + 1,
                size=sizes[i],
                lowres_size=sizes[i - 1] if i else None,
                vae=vaes[i],
                beta_schedule=schedules[i],
                scheduler=self._from_first("scheduler", None)[i],
                objective=objective_name(
                    self._each("predict_x_start")[i] or latent_x0[i], self._each("predict_v")[i]
                ),
                learned_variance=self._from_first("learned_variance", False)[i],
                p2_loss_weight_gamma=self._each("p2_loss_weight_gamma")[i],
                sample_timesteps=len(students[i].times) if students[i] else counts[i],
                use_dynamic_thres=self._each("use_dynamic_thres")[i],
                crop_size=self._for_upsamplers("random_crop_sizes", None)[i],
                blur_lowres=self._for_upsamplers("use_blur_for_lowres_cond", False)[i],
                noise_lowres=self._for_upsamplers("use_noise_for_lowres_cond", False)[i],
                bicubic_lowres=self._for_upsamplers("use_bicubic_for_lowres_cond", False)[i],
                distilled=students[i],
            )
            for i in range(count)
        ]

    def resolved(self, classes: Sequence[type] = ()) -> Self:
        """A copy whose parts are checked by the classes of their kinds: ours, or those in `classes`."""
        changes: dict[str, Any] = {"unets": BACKBONES.resolve(self.unets, classes)}
        if self.vae:
            changes["vae"] = AUTOENCODERS.resolve(self.vae, classes)
        first = changes["unets"][0]
        if first.kind != "unet" and "learned_variance" not in self.model_fields_set:
            changes["learned_variance"] = first.channels_out not in (None, first.channels)
        return self.replace(**changes)

    def fitted(self, embed_dim: int | None, encodings_dim: int | None) -> Self:
        """A copy whose networks take a CLIP's embeddings and token encodings. `None` is an unknown width."""
        unets = []
        for index, unet in enumerate(self.unets):
            image = embed_dim if index == 0 or unet.cond_on_image_embeds else None
            text = encodings_dim if unet.cond_on_text_encodings else None
            unets.append(with_widths(unet, f"unets.{index}", image_embed_dim=image, text_embed_dim=text))
        return self.replace(unets=unets)

    def _each(self, name: str) -> list[Any]:
        return per_unet(name, getattr(self, name), len(self.unets))

    def _from_first(self, name: str, off: Any) -> list[Any]:
        value = getattr(self, name)
        values = value if isinstance(value, tuple) else (value,)
        return per_unet(name, (*values, *[off] * (len(self.unets) - len(values))), len(self.unets))

    def _for_upsamplers(self, name: str, off: Any) -> list[Any]:
        value, count = getattr(self, name), len(self.unets)
        values = value if isinstance(value, tuple) else (value,) * (count - 1)
        values = (off, *values) if len(values) == count - 1 else values
        chosen = not isinstance(value, tuple) and value != DecoderConfig.model_fields[name].default
        if (values and values[0]) or (count == 1 and chosen and value):
            raise ConfigError(f"{name} is {value}, but is for upsamplers, and should be {off} for Unet 1.")
        return per_unet(name, values, count)

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_text = any(unet.cond_on_text_encodings for unet in self.unets)
        if self.condition_on_text_encodings not in (None, has_text):
            raise ValueError(
                f"condition_on_text_encodings is {not has_text}, but {'a' if has_text else 'no'} Unet has "
                "cond_on_text_encodings. Set it on the Unets alone."
            )
        if self.image_size and self.image_sizes and self.image_size != self.image_sizes[-1]:
            raise ValueError(
                f"image_size is {self.image_size}, but image_sizes is {self.image_sizes}. Keep one."
            )
        if any(self._each("use_dynamic_thres")) and not self.clip_denoised:
            raise ValueError("use_dynamic_thres needs clip_denoised, which is off. Turn it on.")
        # Without a size, the stages are checked when a CLIP has given one.
        for stage in self.stages if self.image_size or self.image_sizes else []:
            if (stage.sample_timesteps or 0) > self.timesteps:
                raise ValueError(
                    f"sample_timesteps is {stage.sample_timesteps}, but should be at most {self.timesteps}."
                )
            times = stage.distilled.times if stage.distilled else ()
            if any(later >= earlier for earlier, later in pairwise((self.timesteps, *times))):
                raise ValueError(
                    f"distilled has the times {times}, which should fall from below {self.timesteps}."
                )
            if stage.lowres_size and any(a > b for a, b in zip(stage.lowres_size, stage.size, strict=True)):
                raise ValueError(f"image_sizes is {self.image_sizes}, but should go from small to large.")
            if (stage.crop_size or 0) > min(stage.size):
                raise ValueError(
                    f"random_crop_sizes is {stage.crop_size} for Unet {stage.number}, "
                    f"but should be at most {min(stage.size)}."
                )
        return self


def per_unet(name: str, value: Any, count: int) -> list[Any]:
    """One value for each Unet, from one for all or a sequence."""
    values = list(value) if isinstance(value, tuple | list) else [value] * count
    if len(values) != count:
        raise ConfigError(
            f"{name} has {len(values)} values, but should have one for each of the {count} Unets."
        )
    return values
