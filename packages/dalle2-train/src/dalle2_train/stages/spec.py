"""What a stage tells the workflow about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from dalle2_data import Source
from diffusion_core.config import Config

from ..engine.config import EngineConfig

if TYPE_CHECKING:
    from dalle2_data import Batch

    from ..evaluation.validation import HeldOut
    from ..trainers.base import Trainer
    from .options import RunOptions
    from .session import Session

Settings = dict[str, Any]  # Options as nested plain data, before they are merged and validated.


class Training(EngineConfig):
    """How one stage is trained."""

    batch_size: PositiveInt = 64
    """Samples in one step of one process."""
    share: PositiveFloat = 1.0
    """This stage's part of `minutes`, relative to the other stages'."""
    max_epochs: PositiveFloat | None = None
    """Under `minutes`, stop after this many passes over the data and leave the time to later stages."""
    steps: PositiveInt | None = None
    """This stage's own steps, in place of the run's. Under `minutes`, the most that it takes."""
    epochs: PositiveFloat | None = None
    """The same, in passes over the training data. With both, the first reached ends the stage."""


class Recipe(NamedTuple):
    """All that the workflow needs to train one stage."""

    trainer: "Trainer"
    reading: Mapping[str, Any]  # Keywords of the data's readers, such as image_size.
    inputs_of: Callable[["Batch"], Mapping[str, Any]]  # Turns a batch into the keywords of the loss.
    validate: Callable[["HeldOut", Any], Mapping[str, float]]  # Scores a module; "loss" picks the best.
    save: Callable[[Path], None]  # Takes the model's folder. The model has its EMA weights by then.


@dataclass
class Situation:
    """What a preset is fitted to: the data, and what the user asked for."""

    source: Source
    command: str
    option: Callable[[str], Any]  # The user's value at a dotted path, unchecked, or None.
    image_size: int | None
    origin: Settings  # With --from, the options of each model that is fine-tuned, by its section.

    def __post_init__(self) -> None:
        source, pretrained = self.source, bool(self.option("clip.pretrained"))
        could_train = source.has_images and source.has_captions and not (self.origin or pretrained)
        # Prompts need a CLIP, so `run` trains one even for data that brings embeddings.
        mode = self.option("data.embeddings") or ("once" if self.command in ("run", "clip") else "stored")
        self.trains_clip = could_train and not (source.has_image_embed and mode == "stored")
        self.has_clip = self.trains_clip or pretrained
        self.uses_stored_embeddings = source.has_image_embed and not self.trains_clip
        self.has_tokens = source.has_captions and self.has_clip
        self.has_text = self.has_tokens or (source.has_text_embed and self.uses_stored_embeddings)

    def asks_for(self, section: str) -> bool:
        return self.command == section or bool(self.option(section))


class StageSpec(Config):
    """A stage's section of the run's config. Its fields are the options, and its methods do the work.

    A subclass needs a `name` and `recipe`. Its module must import without torch, so that mistakes in the
    options are reported at once; import models and trainers inside the methods. If its `model` option has
    a `fitted` method, planning calls that with the widths of the CLIP.
    """

    name: ClassVar[str]  # Of the section, and of the model's folder in a run.
    needs: ClassVar[str] = "It needs images."  # Shown when the data cannot train it.
    built_on: ClassVar[tuple[str, ...]] = ()  # Sections that train before it, and never again after it.
    fixes: ClassVar[tuple[str, ...]] = ()  # Options that cannot change once it has a checkpoint.

    train: Training = Training()
    """How to train it."""

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        """Sets this section's defaults in `preset`, or sets the section to None to leave the stage out."""
        asked = situation.asks_for(cls.name)
        preset[cls.name] = {"train": {}} | preset.get(cls.name, {}) if asked else None

    @property
    def stages(self) -> dict[str, Training]:
        """The stages that this section trains, by the names that their checkpoints and metrics carry."""
        return {self.name: self.train}

    @property
    def inputs(self) -> set[str]:
        """What it needs of the data: any of images, captions, image_embeds and text (in either form)."""
        return {"images"}

    def check(self, config: "RunOptions", classes: Sequence[type]) -> Any:
        """Raises `ConfigError` before anything trains. It returns the model, if it builds one to try it."""

    def notes(self, session: "Session") -> Iterable[str]:
        """What to tell the user before training starts."""
        return ()

    def recipe(self, stage: str, session: "Session") -> Recipe:
        """Builds the model and its trainer. Every process calls this."""
        raise NotImplementedError
