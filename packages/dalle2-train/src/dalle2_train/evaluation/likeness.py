"""Measures that tell a picture from a blob. They work in pixels, so no model of the run is its own judge."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle2_unet.images import resize

from .metrics import FEWEST_FOR_AN_ERROR, estimate
from .record import Scores

RECOGNISABLE_WITHIN = 0.6
_SIDE, _BLUR = 32, 4
_PATCH_SIDE, _PATCHES, _RIDGE = 6, 128, 0.3
_CONTRAST_FLOOR, _ALIKE_FROM = 0.5, 0.5
_CHUNK = 2000


def distances(queries: Tensor, keys: Tensor) -> Tensor:
    """(queries, keys): the RMS difference of their values."""
    rows = queries.flatten(1).double().nan_to_num(0, 0, 0)
    # In chunks, because the keys may be a whole collection in bytes.
    parts = [torch.cdist(rows, chunk.flatten(1).double()) for chunk in keys.split(_CHUNK)]
    # Rounded, so that equal keys tie wherever they lie.
    return (torch.cat(parts, dim=1) / rows.shape[1] ** 0.5).round(decimals=4)


def recognition(to_own: Tensor, to_rivals: Tensor, from_mean: Tensor) -> dict[str, Tensor]:
    """Each output's scores, from its distances to its real item and to that item's nearest rival.

    `from_mean` is how far the real item lies from the mean of all, which is what knowing nothing achieves.
    """
    share, is_nearest = to_own / from_mean.clamp_min(1e-4), to_own <= to_rivals
    return {
        "recognisable": (is_nearest & (share <= RECOGNISABLE_WITHIN)).double(),
        "nearest_is_right": is_nearest.double(),
        "distance": share,
    }


def means(columns: dict[str, Tensor], prefix: str = "") -> Scores:
    scores: Scores = {}
    for name, values in columns.items():
        scores |= estimate(prefix + name, values, () if name == "distance" else (0, 1))
    return scores


class Texture:
    """How far a set of images is from real ones in its local shapes, by unbiased MMD (Gretton et al., 2012).

    An image's features say how much of each of some real patches it holds (Coates et al., 2011).
    """

    def __init__(self, real: Tensor) -> None:
        side = min(real.shape[2:]) // _BLUR
        real, blobs = (resize(images, (_SIDE, _SIDE)) for images in (real, resize(real, (side, side))))
        patches = F.unfold(real[:256], _PATCH_SIDE, stride=3).transpose(1, 2).flatten(0, 1)
        patches = patches.unflatten(1, (-1, _PATCH_SIDE, _PATCH_SIDE))
        patches = patches - patches.mean((1, 2, 3), keepdim=True)
        contrast = patches.flatten(1).norm(dim=1)
        lots = torch.multinomial(contrast + 1e-6, _PATCHES, True, generator=torch.Generator().manual_seed(0))
        self._filters = F.normalize(patches[lots].flatten(1), dim=1).view_as(patches[lots])
        features = self._features(real)
        self._mean, spread = features.mean(0), features.std(0, correction=0) + 1e-6
        # Unwhitened, the features all follow an image's contrast, and that hides the rest.
        variances, axes = torch.linalg.eigh(((features - self._mean) / spread).T.cov(correction=0))
        self._whitening = axes / (variances + _RIDGE).sqrt() / spread[:, None]
        self._unit = self._standardized(blobs).mean(0).square().mean()

    def scores(self, name: str, images: Tensor) -> Scores:
        """0 for real images, and 1 for images as far off as real ones at a quarter of their resolution."""
        if len(images) < FEWEST_FOR_AN_ERROR:
            return {}
        features = self._standardized(resize(images, (_SIDE, _SIDE)))
        others = (features.sum(0) - features) / (len(features) - 1)
        products = (features * others).mean(1) / self._unit
        square, error = products.mean().clamp_min(0), 2 * products.std() / len(products) ** 0.5
        return {name: square.sqrt().item(), f"{name}_error": ((square + error).sqrt() - square.sqrt()).item()}

    def _standardized(self, images: Tensor) -> Tensor:
        return (self._features(images) - self._mean) @ self._whitening

    def _features(self, images: Tensor) -> Tensor:
        mean, square = (F.avg_pool2d(x.mean(1, keepdim=True), _PATCH_SIDE, 2) for x in (images, images**2))
        # The floor keeps faint grain on a flat ground from counting as a shape.
        contrast = ((square - mean**2).clamp_min(0) * self._filters[0].numel() + _CONTRAST_FLOOR**2).sqrt()
        correlations = F.conv2d(images, self._filters, stride=2) / contrast
        return (correlations - _ALIKE_FROM).relu().mean((2, 3)).sqrt().double()
