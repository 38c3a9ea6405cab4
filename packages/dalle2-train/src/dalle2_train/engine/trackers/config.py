"""Where training reports how it is going."""

from pydantic import Field

from diffusion_core.config import Config


class WandbConfig(Config):
    """A run in Weights & Biases. All else follows its own environment variables, such as WANDB_MODE."""

    project: str | None = None
    """The project's name."""
    entity: str | None = None
    """The user or team."""
    name: str | None = None
    """The run's name."""
    id: str | None = None
    """An existing run to continue; by default the run folder remembers its own."""


class TrackerConfig(Config):
    """The trackers of a run, beside `metrics.jsonl`."""

    every_steps: int = Field(default=20, ge=1)
    """Steps between rows of metrics. Slow steps also get a row every 10 seconds."""
    console: bool = True
    """Whether to show progress and time left."""
    tensorboard: bool = False
    """Whether to write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: WandbConfig | None = None
    """Weights & Biases, if given."""
