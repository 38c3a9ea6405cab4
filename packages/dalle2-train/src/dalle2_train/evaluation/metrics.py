"""Scores of embeddings and of pixels. Samples that share a caption or an image are never rivals."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .record import Scores

RECALL_AT = (1, 5)
RIVALS = 99
FEWEST_FOR_AN_ERROR = 4


class Pairs:
    """The (samples, width) embeddings of real images and their captions, and which belong together."""

    def __init__(
        self, image_embed: Tensor, text_embed: Tensor, keys: Sequence[str], captions: Sequence[str] | None
    ) -> None:
        self.image_embed, self.text_embed = image_embed, text_embed
        self.caption = numbered(captions or [tuple(row) for row in text_embed.tolist()])
        rows = {number: row for row, number in enumerate(self.caption.tolist())}
        self.distinct_texts = text_embed[list(rows.values())]
        image = numbered(keys)
        described = torch.zeros(len(image), len(rows), dtype=torch.bool)
        described[image, self.caption] = True
        self.fits = described[image]
        """(samples, distinct captions): whether the sample's image has that caption."""

    def match(self, embed: Tensor, name: str = "match") -> Scores:
        """The match rate among the distinct captions of embeddings that stand for the first samples."""
        count = len(embed)
        return match_rate(name, cosines(embed, self.distinct_texts), self.caption[:count], ~self.fits[:count])

    def first_of_100(self, embed: Tensor, name: str = "first_of_100") -> Scores:
        """How often the own caption beats 99 others at once, which is far harder than beating one."""
        count = len(embed)
        wins = _win_shares(cosines(embed, self.distinct_texts), self.caption[:count], ~self.fits[:count])
        return estimate(name, wins**RIVALS, (0, 1)) if len(wins) else {}

    def retrieval(self) -> Scores:
        """Recall of a caption of each image among the distinct ones, and of an image of each of those."""
        similarity = cosines(self.image_embed, self.distinct_texts)
        directions = {"image_to_text": (similarity, self.fits), "text_to_image": (similarity.T, self.fits.T)}
        return {
            f"{direction}_recall_at_{k}": _recall(similarity, fits, k)
            for direction, (similarity, fits) in directions.items()
            for k in RECALL_AT
            if (~fits).sum(1).max() >= k  # With fewer rivals it could not fail.
        }

    def similarities(self, samples: Tensor) -> Scores:
        """Mean cosines of the prior's `samples`, one per caption, beside the baseline and the control."""
        to_images = cosines(samples, self.image_embed)
        scores = {
            "similarity_to_image": to_images.diagonal(),
            "similarity_to_text": paired_cosines(samples, self.text_embed),
            "baseline_similarity": paired_cosines(self.text_embed, self.image_embed),
        }
        unrelated = ~self.fits[:, self.caption].T
        if unrelated.any():
            # Each sample with every unrelated image, and each image with every unrelated caption's sample.
            for name, axis in ("similarity_to_unrelated_image", 1), ("control_similarity", 0):
                scores[name] = (to_images * unrelated).sum(axis) / unrelated.sum(axis)
        return {name: values.nanmean().item() for name, values in scores.items()}

    def spread(self, first: Tensor, second: Tensor) -> Scores:
        """How two samples per caption compare with the text embedding itself, and with the true variety.

        Cosines can favour the text, which may lie amid its images while a true sample is as far out as they.
        The energy score (Gneiting and Raftery, 2007) is best for the true distribution, whatever the data.
        """
        to_truth = (_distance(first, self.image_embed) + _distance(second, self.image_embed)) / 2
        apart, baseline = _distance(first, second), _distance(self.text_embed, self.image_embed)
        gains = (baseline - (to_truth - apart / 2)) / baseline.mean()
        return estimate("gain_over_text", gains) | {"variety": (apart.mean() / to_truth.mean()).item()}


def estimate(name: str, values: Tensor, extremes: Sequence[float] = ()) -> Scores:
    """The mean and its standard error. That also counts `extremes`, so a few equal values prove little."""
    scores = {name: values.mean().item()}
    if len(values) >= FEWEST_FOR_AN_ERROR:
        padded = torch.cat([values, values.new_tensor(extremes)])
        scores[f"{name}_error"] = padded.std().item() / len(padded) ** 0.5
    return scores


def match_rate(name: str, similarity: Tensor, own: Tensor, rivals: Tensor) -> Scores:
    """How often a row prefers its `own` column to one of its `rivals`: by chance, half of the time."""
    wins = _win_shares(similarity, own, rivals)
    return estimate(name, wins, (0, 1)) if len(wins) else {}


def _win_shares(similarity: Tensor, own: Tensor, rivals: Tensor) -> Tensor:
    """For each row that has rivals, the share of them that it beats."""
    lead = similarity.take_along_dim(own[:, None], dim=1) - similarity
    return (((lead.sign() + 1) / 2 * rivals).sum(1) / rivals.sum(1))[rivals.any(1)]


def numbered(labels: Sequence[Hashable]) -> Tensor:
    """A number per label, from 0 in the order of first appearance, equal for equal labels."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels], dtype=torch.long)


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    # Rounded, so that equal embeddings tie wherever they lie in the matrix.
    return (_unit(queries) @ _unit(keys).T).round(decimals=12)


def paired_cosines(first: Tensor, second: Tensor) -> Tensor:
    return (_unit(first) * _unit(second)).sum(1)


def clip_score(image_embed: Tensor, text_embed: Tensor) -> float:
    """As in Hessel et al. (2021), on torchmetrics' scale of 100."""
    return 100 * paired_cosines(image_embed, text_embed).clamp_min(0).mean().item()


def non_finite(items: Tensor) -> Scores:
    """The share of items that hold an infinity or NaN, if any does."""
    share = (~items.flatten(1).isfinite().all(1)).double().mean().item()
    return {"non_finite": share} if share else {}


def _unit(rows: Tensor) -> Tensor:
    """What is not finite is near to nothing, so that a broken model scores as chance does."""
    return F.normalize(rows.double().flatten(1).nan_to_num(0, 0, 0), dim=1)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (_unit(first) - _unit(second)).norm(dim=1)


def _recall(similarity: Tensor, fits: Tensor, k: int) -> float:
    best = similarity.masked_fill(~fits, -torch.inf).amax(1, keepdim=True)
    # A tie counts against the model, or one that embeds everything alike would be perfect.
    return (((similarity >= best) & ~fits).sum(1) < k).double().mean().item()


def pixel_scores(generated: Tensor, real: Tensor) -> Scores:
    """Both are (images, channels, height, width) in [0, 1], of one size."""
    scores = {"pictures": len(generated)} | non_finite(generated)
    generated = generated.nan_to_num().clamp(0, 1)
    scores |= estimate("roughness", _roughness(generated)) | estimate("real_roughness", _roughness(real))
    if len(real) > 1 and (real_variance := real.var(dim=0).mean()):
        scores["variety"] = (generated.var(dim=0).mean() / real_variance).sqrt().item()
    return scores


def _roughness(images: Tensor) -> Tensor:
    """Each image's mean difference between neighbouring pixels."""
    return (images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))) / 2
