"""The options of fine-tuning and of distilling. It imports no torch."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from diffusion_core.config import Config


class TuningConfig(Config):
    """How `--from` keeps what its base can draw, and learns new words. It takes a prior and a CLIP."""

    preserve: bool = True
    """Also train on images that the base generated, so that its prompts keep working."""
    ratio: PositiveFloat = 1.0
    """How many of those join a batch for each new image. The prior's loss on them grows in proportion."""
    samples: PositiveInt = 256
    """How many images the base generates for it, before training starts."""
    sample_timesteps: PositiveInt = 25
    """The most steps that a Unet takes for those images."""
    prompts: tuple[str, ...] = ()
    """The prompts to preserve. By default they are the base's captions, or else made of words it knows."""
    learn_words: bool = True
    """Learn vectors for the words that the base's CLIP never saw. A pretrained CLIP needs none."""


class DistillConfig(Config):
    """How `dalle2-train distill` teaches each Unet to take few steps."""

    sample_steps: int = Field(4, ge=1, le=32)
    """The steps that each student takes."""
    cond_scale: float | tuple[float, ...] | None = None
    """The CFG scale to fold in, or one per Unet; by default the teacher's own."""
    teacher_steps: int = Field(12, ge=1, le=1000)
    """The steps in which the teacher goes the same way, rounded up to a multiple of the student's."""
    prior_tolerance: NonNegativeFloat = 0.008
    """How far fewer steps may shift or narrow the prior's embeddings, relative to their spread."""

    @property
    def substeps(self) -> int:
        return -(-self.teacher_steps // self.sample_steps)
