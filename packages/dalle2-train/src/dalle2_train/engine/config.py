"""How one model is optimised and for how long, when it is saved, and where its metrics go."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from diffusion_core.config import Config
from diffusion_core.options import Share

Precision = Literal["auto", "fp32", "bf16", "fp16"]
ShardOver = Literal["all", "node"] | Annotated[int, Field(ge=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class EngineConfig(Config):
    """The optimizer, learning-rate schedule and EMA of one model."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """With `muon`, hidden matrices and kernels get orthogonalised updates and the rest keeps AdamW."""
    lr: NonNegative = 3e-4
    """The peak learning rate, for both optimizers."""
    wd: NonNegative = 0.01
    """Decoupled weight decay."""
    group_wd_params: bool = True
    """Whether to leave gains and biases out of the weight decay."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.99)
    """AdamW's two betas."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is scaled down to this norm; none turns clipping off."""

    warmup_steps: int | None = Field(default=None, ge=0)
    """The steps over which the learning rate rises; by default the first 3% of the budget."""
    decay_share: Share = 0.5
    """The last share of the budget, over which the learning rate falls to zero; 0 keeps it constant."""
    cosine_decay_max_steps: int | None = Field(default=None, ge=1)
    """Replaces that linear decay with a cosine decay, which reaches zero at this step."""

    use_ema: bool = True
    """Whether to keep EMA weights, which are then used for sampling."""
    ema_beta: Momentum | None = None
    """The EMA's largest decay per update. Without it, the decay keeps rising as the run gets longer."""
    ema_update_after_step: int = Field(default=0, ge=0)
    """Up to this step the EMA is a copy of the online weights."""
    ema_update_every: int | None = Field(default=None, ge=1)
    """The steps between EMA updates. By default it is 1 with `ema_beta`, and else grows from 1 to 10."""

    max_batch_size: int | None = Field(default=None, ge=1)
    """Larger batches are taken in chunks of this size. By default a new run fits it to the memory."""


class Budget(Config):
    """How long a model trains, over all resumptions. With both limits, the first one reached ends it."""

    steps: int | None = Field(default=None, ge=0)
    """Optimizer steps."""
    seconds: NonNegative | None = None
    """Wall-clock time, saving and validation included."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> "Budget":
        if self.steps is None and self.seconds is None:
            raise ValueError("a budget needs steps or seconds")
        return self

    def spent(self, steps: float, seconds: float) -> float:
        """The share of the budget that is gone, from 0 to 1."""
        pairs = ((steps, self.steps), (seconds, self.seconds))
        return max(1.0 if used >= limit else used / limit for used, limit in pairs if limit is not None)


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
