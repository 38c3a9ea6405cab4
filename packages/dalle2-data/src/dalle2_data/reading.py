"""The choices that settle how a data set is read."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from diffusion_core.errors import InputError, unknown_name

from .files.images import RULES, Rules
from .files.text import tidy_caption

Captions = Literal["auto", "folders", "none"]
CaptionLines = Literal["auto", "joined", "first", "each"]
CAPTION_CHOICES = ("caption_column", "caption_lines")
UNUSED = "is not used, though captions are missing"


@dataclass(frozen=True)
class Reading:
    """`open_source` describes each field."""

    captions: Captions = "auto"
    image_column: str | None = None
    caption_column: str | None = None
    caption_lines: CaptionLines = "auto"
    split: str | None = None
    rules: Rules = RULES

    def __post_init__(self) -> None:
        if self.captions not in get_args(Captions):
            raise InputError(unknown_name("captions mode", self.captions, get_args(Captions)))
        if self.caption_lines not in get_args(CaptionLines):
            raise InputError(unknown_name("caption_lines", self.caption_lines, get_args(CaptionLines)))
        if self.captions != "auto":
            self.refuse(f"captions is {self.captions!r}", *CAPTION_CHOICES)
        if self.rules == 1:
            self.refuse("the data is read by the rules of version 0.1", *self.choices.keys() - {"captions"})

    @property
    def choices(self) -> dict[str, str]:
        """What the user chose, apart from the rules."""
        chosen = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return {name: getattr(self, name) for name in chosen if name != "rules"}

    def refuse(self, because: str, *names: str) -> None:
        """No option is accepted and then ignored."""
        if given := [name for name in self.choices if name in names]:
            raise InputError(f"The option {given[0]} has no use, because {because}. Leave that option out.")

    def captions_in(self, text: str) -> list[str]:
        if self.caption_lines in ("auto", "joined"):
            return [caption] if (caption := tidy_caption(text)) else []
        return lines_of(text)[: 1 if self.caption_lines == "first" else None]


def lines_of(text: str) -> list[str]:
    return list(filter(None, map(tidy_caption, text.splitlines())))
