"""The typed options of a run: a section that each stage defines as its `StageSpec`, and those all share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from dalle2_data import Source
from diffusion_core.config import Config

from ..engine.config import CheckpointConfig, EngineConfig, Precision, ShardOver, TrackerConfig
from ..evaluation.config import EvaluationConfig
from ..pipeline.config import DALLE2Config
from ..sizes import ImageSize
from .data import DataSection
from .tuning import DistillConfig, TuningConfig

if TYPE_CHECKING:
    from dalle2_data import Batch

    from ..evaluation.validation import HeldOut
    from ..trainers.base import Trainer
    from .session import Session

Settings = dict[str, Any]  # Options as nested plain data, before they are merged and validated.


class Training(EngineConfig):
    """How one stage is trained."""

    batch_size: PositiveInt = 64
    """Samples in one step of one process."""
    share: PositiveFloat = 1.0
    """This stage's part of `minutes`, relative to the other stages'."""
    max_share: PositiveFloat | None = None
    """The share up to which a CLIP or a prior trains on, while it measures that it holds the run back."""
    max_epochs: PositiveFloat | None = None
    """Under `minutes`, stop after this many passes over the data and leave the time to later stages."""
    steps: PositiveInt | None = None
    """This stage's own steps, in place of the run's. Under `minutes`, the most that it takes."""
    epochs: PositiveFloat | None = None
    """The same, in passes over the training data. With both, the first reached ends the stage."""
    frozen: bool = False
    """With `--from`, keep this stage's model as it is."""


class Recipe(NamedTuple):
    """All that the workflow needs to train one stage."""

    trainer: "Trainer"
    reading: Mapping[str, Any]  # Keywords of the data's readers, such as image_size.
    inputs_of: Callable[["Batch"], Mapping[str, Any]]  # Turns a batch into the keywords of the loss.
    validate: Callable[["HeldOut", Any], Mapping[str, float]]  # Scores a module; "loss" picks the best.
    save: Callable[[Path], None]  # Takes the model's folder. The model has its EMA weights by then.
    # Where training differs from validation: keywords on top of `reading`, and a function for `inputs_of`.
    training_reading: Mapping[str, Any] = MappingProxyType({})
    training_inputs_of: Callable[["Batch"], Mapping[str, Any]] | None = None

    def training_inputs(self, batch: "Batch") -> Mapping[str, Any]:
        return (self.training_inputs_of or self.inputs_of)(batch)


class Footprint(NamedTuple):
    """What the memory of a stage is estimated from."""

    module: Any
    pixels_read: int = 0  # Of one sample.
    pixels_computed: int = 0  # Fewer, if it trains on crops, patches or latents.


@dataclass
class Situation:
    """What a preset is fitted to: the data, and what the user asked for."""

    source: Source
    command: str
    option: Callable[[str], Any]  # The user's value at a dotted path, unchecked, or None.
    image_size: ImageSize | None
    origin: Settings  # With --from, the options of each model that is fine-tuned, by its section.
    adapts: bool = False  # Those models take no prompts, and are to learn to.
    grows: bool = False  # They are to get upsamplers that lead to `image_size`.
    vae: Any = None  # The config of the autoencoder of --vae.
    fresh: Settings = field(default_factory=dict)  # The preset that has the options of new models.

    def __post_init__(self) -> None:
        source, pretrained = self.source, bool(self.option("clip.pretrained"))
        is_bound = pretrained or (self.origin and not self.adapts)
        could_train = source.has_images and source.has_captions and not is_bound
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
    def trainings(self) -> dict[str, Training]:
        """This section's stages, by the names that their checkpoints and metrics carry."""
        return {self.name: self.train}

    @property
    def stages(self) -> dict[str, Training]:
        """Those of them that the run trains."""
        return {stage: training for stage, training in self.trainings.items() if not training.frozen}

    @property
    def inputs(self) -> set[str]:
        """What it needs of the data: any of images, captions, image_embeds and text (in either form)."""
        return {"images"}

    def option_of(self, stage: str) -> str:
        """The path of a stage's training options, for messages."""
        return f"{self.name}.train"

    def stages_in(self, origin: Any) -> list[str]:
        """The stages for which the model from `--from`, whose config is `origin`, has weights."""
        return [self.name]

    def extends(self, origin: Any) -> bool:
        """Whether the options add to that model, which is unfinished until that is trained."""
        return False

    def check(self, config: "RunOptions", classes: Sequence[type]) -> Any:
        """Raises `ConfigError` before anything trains. It returns the model, if it builds one to try it."""

    def footprint(self, stage: str, model: Any) -> Footprint:
        """`model` is the one that `check` built."""
        return Footprint(model)

    def notes(self, session: "Session") -> Iterable[str]:
        """What to tell the user before training starts."""
        return ()

    def recipe(self, stage: str, session: "Session") -> Recipe:
        """Builds the model and its trainer. Every process calls this."""
        raise NotImplementedError

    def suited(self, config: "RunOptions", option: Callable[[str], Any]) -> Self:
        """This section without the defaults that the rest of `config` rules out. `option` has the user's."""
        return self

    def shortfall(self, scores: Mapping[str, float]) -> float:
        """For `max_share`: what is left to learn, from 0 to about 1, by the validation of training data."""
        raise NotImplementedError


class RunOptions(Config):
    """The options that all stages share. `workflow.config` adds each stage's own section to them."""

    preset: str
    """The preset that gives the defaults; with `none`, the options describe the whole run."""
    seed: NonNegativeInt = 0
    """Seeds the initial weights, the order of the data and the noise."""
    minutes: PositiveFloat | None = None
    """Training time of all the command's stages together, including the time before a resume."""
    steps: PositiveInt | None = None
    """Steps of each stage, in place of `minutes`; this makes a run reproducible."""
    precision: Precision = "auto"
    """`auto` follows `accelerate launch`, and is otherwise bf16 where the hardware gains from it, or fp32."""
    compile: bool = False
    """Put every stage's loss through `torch.compile`. `accelerate launch --dynamo_backend` does so too."""
    shard: bool = False
    """Split each model's training state among the processes. An FSDP config of Accelerate does so too."""
    shard_over: ShardOver = "all"
    """Who shares one copy: `all` processes, those of each `node`, or this many. The copies are replicas."""
    init_from: str | None = None
    """A run, an export or a released model, whose CLIP is kept and whose other models are fine-tuned."""
    prior_from: str | None = None
    """Where the prior and the CLIP of `init_from` are, if they lie apart from its decoder."""
    lora: PositiveInt | None = None
    """Train only LoRA adapters of this rank, and keep the weights of `init_from` as they are."""

    data: DataSection = DataSection()
    """How the data is read."""
    tuning: TuningConfig | None = None
    """With `--from`: keeping what the base can draw, and learning new words."""
    distill: DistillConfig | None = None
    """With `--from`: distil its Unets to a few steps, in place of fine-tuning them."""
    drawing: DALLE2Config = DALLE2Config()
    """The finished run's defaults for generating images."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """What is measured, during and after training."""
    checkpoints: CheckpointConfig = CheckpointConfig()
    """When checkpoints are saved, and where they are copied."""
    tracker: TrackerConfig = TrackerConfig()
    """Where progress is reported."""

    @property
    def specs(self) -> dict[str, StageSpec]:
        """The stage sections that this run has, in order."""
        return {name: value for name, value in self if isinstance(value, StageSpec)}

    @property
    def stages(self) -> dict[str, Training]:
        """The stages that this run trains, in order."""
        return {stage: training for spec in self.specs.values() for stage, training in spec.stages.items()}

    def spec_of(self, stage: str) -> StageSpec:
        return next(spec for spec in self.specs.values() if stage in spec.stages)

    @model_validator(mode="after")
    def _tunes_only_what_is_given(self) -> Self:
        if (self.prior_from or self.lora) and not self.init_from:
            flag = "--lora" if self.lora else "--prior"
            raise ValueError(f"{flag} belongs to a model that is fine-tuned. Add --from MODEL")
        return self

    @model_validator(mode="after")
    def _extends_only_what_it_measures(self) -> Self:
        for stage, training in self.stages.items():
            if training.max_share and type(spec := self.spec_of(stage)).shortfall is StageSpec.shortfall:
                raise ValueError(f"{spec.option_of(stage)} takes no max_share. Set its share")
        return self

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("minutes and steps are both given. Keep one")
        if not (self.minutes or self.steps or all(s.steps or s.epochs for s in self.stages.values())):
            raise ValueError("the training has no end. Give --minutes or --steps")
        return self
