"""What the prior and the decoder need from a network and an autoencoder, and the condition that they give."""

from collections.abc import Iterable, Sequence
from inspect import signature
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import check_tensor
from .diffusion import Network
from .errors import ConfigError, InputError
from .options import KindConfig, Kinds
from .pretrained import dtype_of


class Condition(NamedTuple):
    """Each tensor has one row per item of the noisy batch. What the backbone does not take is `None`.

    The embeddings and encodings of a dropped item are zeros, so a backbone needs the masks only if it
    learns a null embedding.
    """

    batch: int
    image_embed: Tensor | None = None  # (batch, width); in the decoder.
    text_embed: Tensor | None = None  # (batch, width); in the prior.
    text_encodings: Tensor | None = None  # (batch, tokens, width), zero at padding.
    lowres_image: Tensor | None = None  # For an upsampler; it has the shape of the noisy input.
    lowres_noise_level: Tensor | None = None  # (batch,): the timestep of the noise on that image.
    keep_image: Tensor | None = None  # (batch,): False where the image embedding is dropped.
    keep_text: Tensor | None = None  # (batch,): False where the text is dropped.
    # When sampling, the conditions of the guidance passes before their rows were repeated and joined.
    # A backbone with a costly `prepare` can work on these, and repeat its results instead.
    passes: tuple["Condition", ...] = ()
    # For a backbone whose config has `inpaints`: the clean sample, zero in the hole, and its mask, which is
    # (batch, 1, height, width) and 1 where the sample is kept.
    inpaint_image: Tensor | None = None
    inpaint_mask: Tensor | None = None


def drop(condition: Condition, image_prob: float = 0.0, text_prob: float = 0.0) -> Condition:
    """Drop each item's image embedding and text with these probabilities, and add the masks."""
    image, embed, encodings = condition.image_embed, condition.text_embed, condition.text_encodings
    keep_image = _keep_mask("image", image, image_prob)
    keep_text = _keep_mask("text", encodings if embed is None else embed, text_prob)
    return condition._replace(
        image_embed=_zero_dropped(image, keep_image),
        text_embed=_zero_dropped(embed, keep_text),
        text_encodings=_zero_dropped(encodings, keep_text),
        keep_image=keep_image,
        keep_text=keep_text,
    )


def rows_of(condition: Condition, rows: slice) -> Condition:
    """Those items. A condition of one item serves all, and stays as it is."""
    if condition.batch == 1:
        return condition
    parts: dict[str, Any] = {name: x[rows] for name, x in condition._asdict().items() if torch.is_tensor(x)}
    return Condition(len(range(condition.batch)[rows]), **parts)


def join(passes: Sequence[Condition], batch: int) -> Condition:
    """One condition for all guidance passes. The rows of each pass are repeated to fill `batch`."""
    joined = {}
    for name in Condition._fields:
        parts = [getattr(each, name) for each in passes]
        if not isinstance(parts[0], Tensor):
            continue
        if name == "text_encodings":  # A negative text may have another length.
            length = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, 0, 0, length - part.shape[1])) for part in parts]
        joined[name] = repeat_and_join(parts, batch)
    return Condition(batch * len(passes), **joined, passes=tuple(passes))


def repeat_and_join(parts: Sequence[Tensor], batch: int) -> Tensor:
    """Repeat each row of each part until that part has `batch` rows, and join the parts."""
    return torch.cat([x[:, None].expand(-1, batch // len(x), *x.shape[1:]).flatten(0, 1) for x in parts])


def cast(condition: Condition, dtype: torch.dtype) -> Condition:
    """With its embeddings and images in a backbone's dtype."""
    fields: dict[str, Any] = condition._asdict()
    floats = ("image_embed", "text_embed", "text_encodings", "lowres_image", "inpaint_image", "inpaint_mask")
    changes = {name: fields[name].to(dtype) for name in floats if fields[name] is not None}
    return condition._replace(**changes, passes=tuple(cast(each, dtype) for each in condition.passes))


def _keep_mask(name: str, x: Tensor | None, drop_prob: float) -> Tensor | None:
    if not 0 <= drop_prob <= 1:
        raise InputError(f"{name}_cond_drop_prob is {drop_prob}, but should be from 0 to 1.")
    if x is None:
        return None
    if drop_prob in (0, 1):  # A certain outcome draws no random number.
        return (torch.zeros if drop_prob else torch.ones)(len(x), dtype=torch.bool, device=x.device)
    return torch.rand(len(x), device=x.device) >= drop_prob


def _zero_dropped(x: Tensor | None, keep: Tensor | None) -> Tensor | None:
    return x if x is None or keep is None else x.where(keep.view(-1, *[1] * (x.ndim - 1)), 0)


class Backbone(Protocol):
    """A denoising network: a `torch.nn.Module` whose constructor takes the options of its config.

    `config_class` extends `DecoderBackboneConfig` or `PriorBackboneConfig`, and sets `kind`. A decoder's
    backbone may also have `configure(config)`, which takes on the options that the `Decoder` fills in.
    Without that method, the backbone must be built with them.
    """

    config_class: Any
    config: Any

    def prepare(self, condition: Condition, /) -> Any:
        """Do the work that depends on the condition alone. Sampling calls this once for all its steps."""

    def forward(self, x: Tensor, times: Tensor, /, *, condition: Any) -> Tensor:
        """Predict from the noisy `x` and its integer timesteps. `condition` is what `prepare` returned.

        With `config.self_cond`, it also takes `self_cond`: the last clean estimate, or else zeros.
        """


class Autoencoder(Protocol):
    """A `torch.nn.Module` whose constructor takes the options of its config, an `AutoencoderConfig`."""

    config_class: Any
    config: Any

    def encode(self, images: Tensor, /) -> Tensor:
        """Images in [0, 1] to latents of about unit variance, (batch, latent_dim, height, width)."""

    def decode(self, latents: Tensor, /) -> Tensor:
        """Latents to images in [0, 1]."""


def checked_backbone(name: str, net: Any, kinds: Kinds) -> Any:
    """The network itself. peft adapts a network in place, so its wrapper is not needed."""
    if hasattr(type(net), "get_base_model") and not kinds.kind_of(type(net)):
        net = net.get_base_model()
    keywords = ["condition", *["self_cond"] * getattr(getattr(net, "config", None), "self_cond", False)]
    _check_protocol(name, net, kinds, prepare=(["condition"], []), forward=(["x", "times"], keywords))
    return net


def check_autoencoder(name: str, vae: Any, kinds: Kinds) -> None:
    _check_protocol(name, vae, kinds, encode=(["images"], []), decode=(["latents"], []))


def conditioned(net: Any, condition: Condition, channels_out: int, prepared: Any = None) -> Network:
    """The function that `Diffusion` calls. It prepares the backbone once, and inputs take its dtype."""
    dtype = dtype_of(net)
    prepared = net.prepare(cast(condition, dtype)) if prepared is None else prepared

    def predict(noisy: Tensor, times: Tensor, previous: Tensor | None) -> Tensor:
        x, keywords = noisy.to(dtype), {"condition": prepared}
        if net.config.self_cond:
            keywords["self_cond"] = torch.zeros_like(x) if previous is None else previous.to(dtype)
        output = net(x, times, **keywords)
        return check_tensor(
            f"The output of {type(net).__name__}", output, (len(x), channels_out, *x.shape[2:])
        )

    return predict


def _check_protocol(
    name: str, part: Any, kinds: Kinds, **methods: tuple[Sequence[str], Sequence[str]]
) -> None:
    """Name everything that is missing. Each method comes with its positional and its keyword arguments."""
    if not isinstance(part, nn.Module):
        raise ConfigError(f"{name} is {part!r:.60}, but should be an instance of torch.nn.Module.")
    missing = []
    cls, config = type(part), getattr(part, "config", None)
    if not kinds.kind_of(cls):
        base = f"{kinds.base.__module__.partition('.')[0]}.{kinds.base.__name__}"
        missing.append(f'config_class, a subclass of {base} with a new kind: str = "a-name"')
    if not isinstance(config, KindConfig) or type(config) is not getattr(cls, "config_class", type(config)):
        missing.append("self.config, an instance of its config_class")
    elif not hasattr(cls, "from_config") and not _accepts(cls, [], dict(config)):
        missing.append("a constructor __init__(self, **options) that takes the config's options, for loading")
    for method, (positional, keywords) in methods.items():
        if not _accepts(getattr(part, method, None), positional, keywords):
            missing.append(f"a method {method}(self, {', '.join([*positional, *keywords])})")
    if missing:
        raise ConfigError(
            f"{name} is a {type(part).__name__}, to which you need to add: {'; '.join(missing)}."
        )


def _accepts(function: Any, positional: Sequence[str], keywords: Iterable[str]) -> bool:
    try:
        signature(function).bind(*positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
