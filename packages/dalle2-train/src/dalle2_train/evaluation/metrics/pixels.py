"""What pixels alone say of generated images: enough to tell noise, blur and sameness, with no network."""

from torch import Tensor

from ..record import Scores
from .matching import estimate, non_finite


def pixel_scores(generated: Tensor, real: Tensor) -> Scores:
    """Both are (images, channels, height, width) in [0, 1], of one size."""
    scores = {"pictures": len(generated)} | non_finite(generated)
    generated = generated.nan_to_num().clamp(0, 1)
    scores |= estimate("roughness", _roughness(generated)) | estimate("real_roughness", _roughness(real))
    if len(real) > 1 and (real_spread := _spread(real)):
        scores["variety"] = _spread(generated) / real_spread
    return scores


def _roughness(images: Tensor) -> Tensor:
    """Each image's mean difference between neighbouring pixels."""
    return (images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))) / 2


def _spread(images: Tensor) -> float:
    return images.var(dim=0).mean().sqrt().item()
