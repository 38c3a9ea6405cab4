"""The options that all stages of a run share. `workflow.config` adds each stage's own section to them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from dalle2_data import Augmentation
from dalle2_data.files.names import is_pipe
from dalle2_data.problems import MAX_BAD_SHARE
from diffusion_core.config import Config
from diffusion_core.options import Share

from ..engine.config import CheckpointConfig, Precision, TrackerConfig
from ..evaluation.config import EvaluationConfig
from ..pipeline.config import DALLE2Config
from .spec import StageSpec, Training

# These cannot change once anything has been trained or embedded. Each stage adds its own `fixes`.
FIXED_FROM_THE_START = (
    *("preset", "seed", "init_from", "clip.pretrained", "clip.model"),
    *("data.held_out", "data.max_samples", "data.embeddings"),
)


class DataOpening(Config):
    """The keywords of `open_source`: what belongs to the data, and how much of it may be unusable."""

    captions: Literal["auto", "folders", "none"] = "auto"
    """Look for captions, take each image's folder name as its caption, or leave captions out."""
    image_embeddings: str | None = None
    """A folder of one `.npy` file per shard, or what `embed` or clip-retrieval wrote for the images."""
    text_embeddings: str | None = None
    """The same for the captions' embeddings."""
    metadata: str | None = None
    """Where DATA is a bare folder of image embeddings: the folder of Parquet files with their captions."""
    index_width: PositiveInt | None = None
    """The last digits of a sample's key, which give its row in its shard's `.npy` file."""
    max_bad_share: Share = MAX_BAD_SHARE
    """Reading stops when more than this share of the samples is unusable."""

    @model_validator(mode="after")
    def _names_no_command(self) -> Self:
        places = self.image_embeddings, self.text_embeddings, self.metadata
        if any(is_pipe(place) for place in places if place):
            raise ValueError("embeddings cannot be read through pipe:. Give their folder's path or URL")
        return self


class DataSection(DataOpening):
    """How the data is read."""

    max_samples: PositiveInt | None = None
    """Use only this many samples, the held-out ones among them."""
    held_out: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """Samples kept out of training, as a number or a share; by default 5%, and at most 1,000."""
    embeddings: Literal["once", "stored", "on_the_fly"] = "once"
    """Embed the images once, use the embeddings that come with the data, or embed each batch."""
    augmentation: Augmentation | None = None
    """Random crops and flips of the training images."""
    workers: NonNegativeInt = 0
    """Readers per process; by default none on a CPU, whose cores are training."""


class RunOptions(Config):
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
    init_from: str | None = None
    """A finished run or an imported folder, whose CLIP is kept and whose other models are fine-tuned."""

    data: DataSection = DataSection()
    """How the data is read."""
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
    def _has_one_limit(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("minutes and steps are both given. Keep one")
        if not (self.minutes or self.steps or all(s.steps or s.epochs for s in self.stages.values())):
            raise ValueError("the training has no end. Give --minutes or --steps")
        return self
