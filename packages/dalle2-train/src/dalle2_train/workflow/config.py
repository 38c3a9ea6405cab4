"""Everything that decides a run. A run folder keeps it, resolved, in `run.json`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from dalle2_clip_adapters.trainable.config import CLIPConfig
from dalle2_data import Augmentation
from dalle2_data.files.names import is_pipe
from dalle2_data.problems import MAX_BAD_SHARE
from dalle2_prior.config import PriorConfig
from dalle2_unet.config import DecoderConfig
from dalle2_unet.vqgan.config import VQGanVAEConfig
from diffusion_core.config import Config
from diffusion_core.options import Share

from ..engine.checkpoints.config import CheckpointConfig
from ..engine.config import EngineConfig, Precision
from ..engine.trackers.config import TrackerConfig
from ..evaluation.config import EvaluationConfig
from ..layout import CLIP, PRIOR, VQGAN, unet_stage
from ..pipeline.config import DALLE2Config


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


class DataOpening(Config):
    """The keywords of `open_source`: what belongs to the data, and how much of it may be unusable."""

    captions: Literal["auto", "folders", "none"] = "auto"
    """Look for captions, take each picture's folder name as its caption, or leave captions out."""
    image_embeddings: str | None = None
    """A folder of one `.npy` file per shard, or what `embed` or clip-retrieval wrote for the pictures."""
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
    """Embed the pictures once, use the embeddings that come with the data, or embed each batch."""
    augmentation: Augmentation | None = None
    """Random crops and flips of the training pictures."""
    workers: NonNegativeInt = 0
    """Readers per process; by default none on a CPU, whose cores are training."""


class ClipSection(Config):
    """The CLIP: one of `pretrained` and `model`."""

    pretrained: str | None = None
    """A name, Hub id or folder to load the CLIP from, which skips its training."""
    model: CLIPConfig | None = None
    """The CLIP to train."""
    train: Training = Training()
    """How to train it."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.pretrained is None) == (self.model is None):
            raise ValueError("give either pretrained (--clip) or model")
        return self


class PriorSection(Config):
    """The prior."""

    model: PriorConfig
    """The model; the widths of its inputs follow the CLIP."""
    train: Training = Training()
    """How to train it."""


class VqganSection(Config):
    """The autoencoder of latent diffusion."""

    unets: tuple[PositiveInt, ...] = Field((1,), min_length=1)
    """The Unets, counted from 1, that work in its latents."""
    model: VQGanVAEConfig
    """The model."""
    train: Training = Training()
    """How to train it."""

    def for_each_unet(self, vae: Any, count: int) -> list[Any]:
        """The decoder's `vae` option."""
        return [vae if number in self.unets else None for number in range(1, count + 1)]


class DecoderSection(Config):
    """The cascade."""

    model: DecoderConfig
    """The model; its sizes follow `--image-size`, and the widths of its inputs the CLIP."""
    train: tuple[Training, ...]
    """How to train each Unet."""

    @model_validator(mode="after")
    def _one_per_unet(self) -> Self:
        if len(self.train) != len(self.model.unets):
            raise ValueError(
                f"train has {len(self.train)} entries, but there are {len(self.model.unets)} Unets"
            )
        return self


class RunConfig(Config):
    """A preset, fitted to the data and the device, with the user's options on top."""

    preset: str
    """The preset that gives the defaults; with `none`, the options describe the whole run."""
    seed: NonNegativeInt = 0
    """Seeds the first weights, the order of the data and the noise."""
    minutes: PositiveFloat | None = None
    """Training time of all the command's stages together, over all resumptions."""
    steps: PositiveInt | None = None
    """Steps of each stage, in place of `minutes`; this makes a run reproducible."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware gains from it, and else fp32."""
    compile: bool = False
    """Put every stage's loss through `torch.compile`."""
    init_from: str | None = None
    """A finished run or an imported folder, whose CLIP is kept and whose other models are fine-tuned."""

    data: DataSection = DataSection()
    """How the data is read."""
    clip: ClipSection | None = None
    """Absent when the data has no captions to train one on, or brings its own embeddings."""
    prior: PriorSection | None = None
    """Absent without text."""
    vqgan: VqganSection | None = None
    """Absent unless asked for."""
    decoder: DecoderSection | None = None
    """Absent without pictures."""
    drawing: DALLE2Config = DALLE2Config()
    """How the finished run draws, unless told otherwise."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """What is measured, during and after training."""
    checkpoints: CheckpointConfig = CheckpointConfig()
    """When checkpoints are saved, and where they are copied."""
    tracker: TrackerConfig = TrackerConfig()
    """Where progress is reported."""

    @property
    def stages(self) -> dict[str, Training]:
        """The stages that this run trains, in order."""
        own_clip = self.clip if self.clip and self.clip.model else None
        sections = {CLIP: own_clip, PRIOR: self.prior, VQGAN: self.vqgan}
        stages = {name: section.train for name, section in sections.items() if section}
        for number, training in enumerate(self.decoder.train if self.decoder else (), start=1):
            stages[unet_stage(number)] = training
        return stages

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("minutes and steps are both given. Keep one")
        if not (self.minutes or self.steps or all(s.steps or s.epochs for s in self.stages.values())):
            raise ValueError("the training has no end. Give --minutes or --steps")
        count = len(self.decoder.train) if self.decoder else 0
        if self.vqgan and max(self.vqgan.unets) > count:
            raise ValueError(f"vqgan.unets is {list(self.vqgan.unets)}, but the decoder has {count} Unets")
        return self


def sections_in(annotation: Any) -> Iterator[type[Config]]:
    """The config classes that an option's type holds."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Config):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
