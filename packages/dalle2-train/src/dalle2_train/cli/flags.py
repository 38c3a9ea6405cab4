"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

from typer import BadParameter, Option

# Typer does not export it, and takes it from Click or from its own copy of Click.
UsageError = BadParameter.__bases__[0]

Captions = Annotated[str | None, Option(help="auto, folders (their names) or none.")]
ImageSize = Annotated[
    str | None, Option(metavar="N|WxH", help="The images' size in pixels; a large one makes a cascade.")
]
Fit = Annotated[str | None, Option(help="crop, or pad to keep images of another shape whole.")]
ImageColumn = Annotated[str | None, Option(help="The column, key or shard member that has the image.")]
CaptionColumn = Annotated[str | None, Option(help="The column, key or shard member that has the caption.")]
Split = Annotated[str | None, Option(help="A split's name, or all. Else all but test and validation.")]
FirstLine = Annotated[bool, Option("--first-line", help="Keep only the first line of each caption.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Else the fastest there is.")]


@dataclass(kw_only=True)
class DataFlags:
    captions: Captions = None
    image_column: ImageColumn = None
    caption_column: CaptionColumn = None
    split: Split = None
    first_line: FirstLine = False
    fit: Fit = None


def set_flag(example: str) -> Any:
    return Option("--set", metavar="KEY=VALUE", help=f"One option, as {example}.")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Lets commands share flags: each field of the dataclass parameter `flags` becomes a flag of its own."""
    own = dict(inspect.signature(command).parameters)
    group = own.pop("flags").annotation
    shared = inspect.signature(group).parameters

    @wraps(command)
    def spread(**given: Any) -> None:
        flags = group(**{name: given.pop(name) for name in shared})
        command(flags=flags, **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *shared.values())]
    parameters.sort(key=lambda each: each.default is not each.empty)  # The help lists what is required first.
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return spread
