"""How one model is optimised, and for how long."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from diffusion_core.config import Config
from diffusion_core.options import Share

Precision = Literal["auto", "fp32", "bf16", "fp16"]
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
    """Larger batches are taken in chunks of this size, and their gradients added."""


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
