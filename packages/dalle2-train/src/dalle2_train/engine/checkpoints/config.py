"""When checkpoints are saved, how many are kept and where they are copied."""

from pydantic import Field

from diffusion_core.config import Config


class CheckpointConfig(Config):
    """Checkpoints are also saved when a stage ends, and on SIGINT, SIGTERM or SIGHUP."""

    every_seconds: float | None = Field(default=None, gt=0)
    """Time between checkpoints; by default 1 to 30 minutes, so that saving and validating take about 1%."""
    every_steps: int | None = Field(default=None, ge=1)
    """Also save at each multiple of this many steps."""
    keep_last: int | None = Field(default=2, ge=1)
    """How many of the newest to keep beside the best; none keeps them all."""
    copy_to: tuple[str, ...] = ()
    """Where to copy each stage's latest and best: fsspec URLs, `hf://owner/repo`, `wandb://entity/project`."""
    load_from: str | None = None
    """Where a stage with no checkpoint of its own resumes from: a place as in `copy_to`, or one file."""
