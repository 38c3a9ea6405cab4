"""A pipeline's defaults for sampling, which `pipeline.json` stores."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from diffusion_core.config import Config
from diffusion_core.files import PathLike, write_json
from diffusion_core.options import Share
from diffusion_core.versions import stamp

from ..layout import read_record

FORMAT_VERSION = 1
PIPELINE_FILE = "pipeline.json"

# The defaults of `DALLE2`'s methods and of their commands.
VARIATION_ETA = 0.5
EDIT_STRENGTH = 0.5
INTERPOLATION_FRAMES = 8
RESAMPLE_TIMES = 5


class DALLE2Config(Config):
    """The defaults for generating images. Each call can override them."""

    cond_scale: float | tuple[float, ...] = 1.0
    """The decoder's CFG scale, or one per Unet; 1 is no guidance."""
    prior_cond_scale: float = 1.0
    """The prior's CFG scale."""
    prior_timesteps: int | None = Field(default=None, gt=0)
    """The prior's sampling steps; by default its own. `dalle2-train distill` measures how few will do."""
    prior_num_samples: int = Field(default=2, gt=0, le=10_000)
    """How many embeddings the prior samples for each image. The one nearest to the text is kept."""
    guidance_rescale: Share = 0.0
    """How far the decoder's guided prediction is brought back to the unguided one's contrast."""
    invert_variations: bool = True
    """Variations start from the image's own noise. If off, as in released models, from fresh noise."""
    fit: Literal["crop", "pad"] = "crop"
    """How a given image of another shape is brought to the model's. A run's default is its `data.fit`."""


class _PipelineRecord(Config):
    config: DALLE2Config


def write_pipeline(folder: PathLike, config: DALLE2Config) -> None:
    record = {"model": "DALLE2", "config": config.model_dump(mode="json")}
    write_json(Path(folder, PIPELINE_FILE), stamp(FORMAT_VERSION, "dalle2_train") | record)


def read_pipeline(folder: PathLike) -> DALLE2Config:
    """The folder's defaults. A folder without the file, such as an import, gets the class's own."""
    path = Path(folder, PIPELINE_FILE)
    if not path.exists():
        return DALLE2Config()
    return read_record(path, FORMAT_VERSION, _PipelineRecord, "Mend it, or remove it.").config
