"""From whatever a user calls a model to its parts and its defaults for sampling."""

from collections.abc import Sequence

from dalle2_prior import DiffusionPrior
from diffusion_core.clip import Clip
from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike
from diffusion_core.model_folder import locate

from ..layout import DECODER, PRIOR, holds
from .config import DALLE2Config, read_pipeline
from .parts import Models, load_models, why_no_decoder


def load_model(
    source: PathLike,
    *,
    prior: PathLike | None = None,
    clip: Clip | PathLike | None = None,
    classes: Sequence[type] = (),
    needs_decoder: bool = False,
) -> tuple[Models, DALLE2Config]:
    """A run, an export or a released model, from a folder or a Hub id. `prior` names another of these."""
    folder = locate(source)
    if needs_decoder and not holds(folder, DECODER):
        raise CheckpointError(why_no_decoder(folder))
    models = load_models(folder, clip, classes)
    if prior is not None:
        other = DiffusionPrior.from_pretrained(prior, subfolder=PRIOR, clip=models.clip, classes=classes)
        models = models._replace(prior=other)
    return models, read_pipeline(folder)
