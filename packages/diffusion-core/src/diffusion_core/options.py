"""What the models' configs share. It imports no torch, so a wrong option is refused at once."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WrapValidator,
    model_serializer,
    model_validator,
)
from typing_extensions import Self

from .config import Config, stated
from .errors import ConfigError, unknown_name

Beta = Annotated[float, Field(gt=0, lt=1)]
ClipSize = Literal["dim_latent", "image_size", "image_channels", "max_text_len"]
LossType = Literal["l1", "l2", "huber"]
ObjectiveName = Literal["noise", "x0", "v"]
SamplerName = Literal["ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde"]
Schedule = Literal["cosine", "linear", "quadratic", "sigmoid", "jsd"]
Share = Annotated[float, Field(ge=0, le=1)]
SomeConfig = TypeVar("SomeConfig", bound=Config)


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"the kernel size is {size}, but should be odd")
    return size


OddSize = Annotated[PositiveInt, AfterValidator(_odd)]


def objective_name(predict_x_start: bool, predict_v: bool) -> ObjectiveName:
    """`predict_v` wins, because the prior has `predict_x_start` on by default."""
    return "v" if predict_v else "x0" if predict_x_start else "noise"


class SchedulerConfig(Config):
    """Where a released model's scheduler differs from ours."""

    beta_range: tuple[Beta, Beta] | None = None
    """The first and last beta of a linear, quadratic or sigmoid schedule; by default DDPM's."""
    timestep_spacing: Literal["even", "leading", "trailing", "linspace", "quadratic"] = "even"
    """Which timesteps sampling visits. The middle three are diffusers'; `quadratic` favours low noise."""
    steps_offset: NonNegativeInt = 0
    """Added to each timestep of the `leading` spacing."""
    fixed_variance: Literal["small", "large"] | None = None
    """What ddpm steps add: the posterior's variance, or beta. By default a learned one, or else the small."""
    clip_sample_range: PositiveFloat | None = None
    """Clamp each clean estimate to plus or minus this, be it pixels, latents or an embedding."""
    dynamic_thresholding_ratio: Share | None = None
    """Instead, rescale each estimate at this percentile, by at most `clip_sample_range`."""

    @model_validator(mode="after")
    def _check_offset(self) -> Self:
        if self.steps_offset and self.timestep_spacing != "leading":
            raise ValueError("steps_offset needs the timestep_spacing leading. Set it.")
        return self


class ClipConditionedConfig(Config):
    """The options that the prior and the decoder share."""

    timesteps: PositiveInt = 1000
    """Length of the noise schedule."""
    loss_type: LossType = "l2"
    """The distance between the network's prediction and its target."""
    min_snr_gamma: PositiveFloat | None = None
    """Weigh the clean sample's error by the signal-to-noise ratio (SNR), but by at most this."""
    sampler: SamplerName | None = None
    """By default `ddpm` with all the timesteps, and `ddim` with fewer."""
    clip_identity: str | None = None
    """Fingerprint of the CLIP whose embeddings the model is trained on; recorded when one is attached."""
    clip_adapter_overrides: dict[ClipSize, int] = {}  # noqa: RUF012
    """Sizes of an outside CLIP, where it does not state them or states them wrongly."""


def clip_size(config: ClipConditionedConfig, clip: object, name: ClipSize) -> int | None:
    """One of the CLIP's sizes, with the overrides applied; `None` if nobody states it."""
    return config.clip_adapter_overrides.get(name, getattr(clip, name, None))


def with_widths(config: SomeConfig, path: str, **widths: int | None) -> SomeConfig:
    """A copy of the config at `path` with those `widths` that are known. A stated width must agree."""
    known = {name: width for name, width in widths.items() if width}
    for name, width in known.items():
        if name in config.model_fields_set and getattr(config, name) not in (None, width):
            raise ConfigError(
                f"{path}.{name} is {getattr(config, name)}, but the CLIP or the stored embeddings give "
                f"{width}. Set it to {width}, or use the CLIP that the model is meant for."
            )
    return config.replace(**known)


class KindConfig(Config):
    """The options of a part that can be replaced. Each implementation has a subclass that sets `kind`.

    A class that sets no `kind` stands in for an implementation that is not at hand. It keeps unknown
    options unchecked, so that a file can be read without the user's code.
    """

    model_config = ConfigDict(extra="allow")
    _completed_later: ClassVar[tuple[str, ...]] = ()  # Options that the model around the part may fill in.

    kind: str
    """The name of the implementation."""

    @classmethod
    def _keeps_unknown_keys(cls) -> bool:
        return _own_kind(cls) is None

    @model_serializer(mode="wrap")
    def _leave_unset_options_unset(self, dump: Any) -> Any:
        """A stand-in does not know its kind's defaults, so it must not write down its own."""
        open_options = type(self).model_fields if self._keeps_unknown_keys() else self._completed_later
        unset = set(open_options) - self.model_fields_set
        return {name: value for name, value in dump(self).items() if name not in unset}


class Kinds:
    """The implementations of one part. Ours are listed as "module:Class", and imported when first built."""

    def __init__(self, base: type[KindConfig], default: type[KindConfig], ours: Mapping[str, str]) -> None:
        self.base, self.default, self.ours = base, default, ours
        self.validator = WrapValidator(self._parse)  # Lets a field of the default config hold any kind.

    def find(self, kind: str, classes: Sequence[type] = ()) -> Any:
        """The class of that kind. A user's comes before ours, and a file never names what is imported."""
        known = {own: cls for cls in checked_classes(classes) if (own := self.kind_of(cls))}
        if kind in known:
            return known[kind]
        if kind in self.ours:
            return resolve_name(self.ours[kind])
        raise ConfigError(
            f"The config names an {unknown_name('kind', kind, {*self.ours, *known})} If it is your own, "
            f"pass classes=[YourClass] in Python, where YourClass.config_class is a {self.base.__name__} "
            "of that kind."
        )

    def resolve(self, config: Any, classes: Sequence[type] = ()) -> Any:
        """A config, or each of a tuple, as its own kind's class, which checks options and adds defaults."""
        if isinstance(config, tuple):
            return tuple(self.resolve(each, classes) for each in config)
        if config is None or _own_kind(type(config)):
            return config
        return self.find(config.kind, classes).config_class(**stated(config))

    def build(self, config: Any, classes: Sequence[type] = ()) -> Any:
        """A new module with these options."""
        cls = self.find(config.kind, classes)
        return cls.from_config(config) if hasattr(cls, "from_config") else cls(**stated(config))

    def kind_of(self, cls: type) -> str | None:
        """The kind that a class implements, or `None` if it is no implementation of this part."""
        config_class = getattr(cls, "config_class", None)
        if not isinstance(config_class, type) or not issubclass(config_class, (self.base, self.default)):
            return None
        # A file with the default kind is read by the default config, so no other config can have it.
        kind = _own_kind(config_class)
        return kind if config_class is self.default or kind != _own_kind(self.default) else None

    def _parse(self, value: Any, _: object) -> Any:
        if isinstance(value, self.base):
            return value
        other = isinstance(value, dict) and value.get("kind") not in (None, _own_kind(self.default))
        return (self.base if other else self.default).__pydantic_validator__.validate_python(value)


def checked_classes(classes: Sequence[type]) -> Sequence[type]:
    if not (isinstance(classes, Sequence) and all(isinstance(each, type) for each in classes)):
        raise ConfigError("classes should be a list of the classes themselves, as in classes=[MyNetwork].")
    return classes


def _own_kind(config_class: type[KindConfig]) -> str | None:
    field = config_class.model_fields["kind"]
    return None if field.is_required() else field.default
