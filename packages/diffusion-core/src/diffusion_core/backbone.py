"""What the prior and the decoder need from a network and from an autoencoder, and how they call one."""

from collections.abc import Iterable, Sequence
from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .checks import check_tensor
from .condition import Condition, cast
from .diffusion import Network
from .errors import ConfigError
from .kinds import KindConfig, Kinds
from .pretrained import dtype_of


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


def check_backbone(name: str, net: Any, kinds: Kinds) -> None:
    keywords = ["condition", *["self_cond"] * getattr(getattr(net, "config", None), "self_cond", False)]
    _check_protocol(name, net, kinds, prepare=(["condition"], []), forward=(["x", "times"], keywords))


def check_autoencoder(name: str, vae: Any, kinds: Kinds) -> None:
    _check_protocol(name, vae, kinds, encode=(["images"], []), decode=(["latents"], []))


def conditioned(net: Any, condition: Condition, channels_out: int) -> Network:
    """Prepare the backbone, and return the function that `Diffusion` calls. Inputs take its dtype."""
    dtype = dtype_of(net)
    prepared = net.prepare(cast(condition, dtype))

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
        missing.append(f'config_class, a subclass of {kinds.base.__name__} with a new kind: str = "a-name"')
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
