"""The options of fine-tuning. It imports no torch."""

from pydantic import PositiveFloat, PositiveInt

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
