"""The config of a run: the shared options, and one section for each stage. `run.json` keeps it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args, get_origin

from pydantic import Field, create_model

from diffusion_core.config import Config

from ..stages import SPECS
from ..stages.options import RunOptions

if TYPE_CHECKING:
    RunConfig = RunOptions
else:
    RunConfig = create_model(
        "RunConfig",
        __base__=RunOptions,
        __module__=__name__,
        __doc__="A preset, fitted to the data and the device, with the user's options on top.",
        **{name: (spec | None, Field(None, description=spec.presence)) for name, spec in SPECS.items()},
    )


def sections_in(annotation: Any) -> Iterator[type[Config]]:
    """The config classes that an option's type holds."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Config):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
