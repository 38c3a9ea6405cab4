"""The `data` section of a run's options: how the data is opened and split."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from dalle2_data import Augmentation, Source, open_source
from dalle2_data.files.names import is_pipe
from dalle2_data.problems import MAX_BAD_SHARE
from diffusion_core.config import Config
from diffusion_core.options import Share


class DataOpening(Config):
    """The keywords of `open_source`: what belongs to the data, and how much of it may be unusable."""

    captions: Literal["auto", "folders", "none"] = "auto"
    """Look for captions, take each image's folder name as its caption, or leave captions out."""
    image_column: str | None = None
    """The column, JSON key or shard member that holds or names the image, where that is ambiguous."""
    caption_column: str | None = None
    """The same for the caption."""
    caption_lines: Literal["auto", "joined", "first", "each"] = "auto"
    """Whether a caption of several lines is one caption, is cut to its first line, or gives a sample each."""
    split: str | None = None
    """A split's name, or `all`; by default all but the test and validation splits."""
    fit: Literal["crop", "pad"] = "crop"
    """Whether an image of another shape loses its edges, or is kept whole on white."""
    rules: Literal[1, 2] = 2
    """1 reads the data exactly as version 0.1 did. A run that began then keeps it."""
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


def data_options(first_line: bool | None = None, **flags: Any) -> dict[str, Any]:
    """The options of `DataOpening` that those of the flags set which were given."""
    flags = flags | {"caption_lines": "first" if first_line else None}
    return {name: value for name, value in flags.items() if value is not None}


def open_data(data: Any, opening: DataOpening) -> Source:
    return open_source(data, **opening.model_dump(include=set(DataOpening.model_fields)))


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
    """Loader processes for each training process; by default up to 8 with a GPU, and none on a CPU."""

    def used_part(self, source: Source) -> Source:
        if self.max_samples and self.max_samples < source.count:
            return source.split(self.max_samples)[1]
        return source

    def held_out_count(self, source: Source) -> int:
        held_out = self.held_out
        return round(held_out * self.used_part(source).count) if isinstance(held_out, float) else held_out

    def splits(self, source: Source) -> tuple[Source, Source]:
        """The samples to train on, and those held out."""
        return self.used_part(source).split(self.held_out_count(source))
