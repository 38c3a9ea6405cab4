"""Distilling a Unet: the decoder's stage, with its own first weights as the teacher in place of the data."""

from typing import Any

from dalle2_data import Batch
from dalle2_unet.student import Lesson
from diffusion_core.errors import ConfigError

from ..evaluation.base_samples import REPLAY
from .replay import base_of
from .session import Session
from .spec import Recipe


def distilling(recipe: Recipe, stage: str, session: Session) -> Recipe:
    """The recipe of a student, if the run distils. A step's seed draws the noise, so it resumes exactly."""
    if not (config := session.config.distill):
        return recipe
    student: Any = recipe.trainer.engine.module
    # FSDP takes the gradient of classifier guidance for the step's backward pass, and frees the weights.
    if session.runtime.shards > 1 and getattr(student.unet.config, "side", None):
        raise ConfigError("A Unet that a classifier steers cannot be distilled in shards. Give --no-shard.")
    file = session.folder / REPLAY / f"{stage}.safetensors"
    lesson = Lesson(base_of(student.unet, file, stage in session.finished), config.substeps)

    def inputs_of(batch: Batch) -> dict[str, Any]:
        return {**recipe.inputs_of(batch), "lesson": lesson}

    return recipe._replace(inputs_of=inputs_of)
