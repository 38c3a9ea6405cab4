"""The pipeline's own steps from text to image, for a model that may be broken."""

from typing import Any

from torch import Tensor

from ..pipeline.dalle2 import DALLE2
from ..pipeline.sampling import ConditionEncoder, DecoderInputs, Prompts, decode_unchecked, resolve


def from_text(
    pipeline: DALLE2, text: Prompts | None, count: int, **options: Any
) -> tuple[Tensor, DecoderInputs]:
    """The images of `pipeline(text)`, and their conditions. Here, pixels that are not finite are no error."""
    encoder = ConditionEncoder(pipeline.clip, pipeline.prior, pipeline.decoder, pipeline.config, set())
    embedded = None if text is None else encoder.embed_text("text", text, count)
    settings = resolve(options, pipeline.config, count, from_text)
    conditions = encoder.from_text(embedded, None, None, settings)
    return decode_unchecked(pipeline.decoder, batch_size=count, **conditions, **settings).clamp(
        0, 1
    ), conditions
