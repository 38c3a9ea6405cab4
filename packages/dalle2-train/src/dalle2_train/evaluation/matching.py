"""Whether embeddings find their partners. Samples with equal captions are never each other's rivals."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RECALL_AT = (1, 5)


class Estimate(NamedTuple):
    """A mean over samples, and its standard error."""

    mean: float
    error: float


def estimate(values: Tensor, extremes: Sequence[float]) -> Estimate:
    """The error also counts one sample at each of `extremes`, so that a few equal values prove little."""
    padded = torch.cat([values, values.new_tensor(extremes)])
    return Estimate(values.mean().item(), (padded.std() / len(padded) ** 0.5).item())


def groups_of(labels: Sequence[Hashable]) -> Tensor:
    """A number per label, equal for equal labels."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels], dtype=torch.long)


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """(queries, keys). What is not finite is near to nothing, so a broken model scores as chance does."""
    queries, keys = (F.normalize(x.double().flatten(1).nan_to_num(0, 0, 0), dim=1) for x in (queries, keys))
    return (queries @ keys.T).round(decimals=12)  # Equal embeddings must tie, wherever they lie in memory.


def match_rate(similarity: Tensor, own: Tensor, rivals: Tensor) -> Estimate | None:
    """How often a row prefers its `own` column to one of its `rivals`: 1/2 by chance, however many there are.

    `own` is (rows,) and `rivals` is a mask like `similarity`. With no rival anywhere there is no rate.
    """
    lead = similarity.take_along_dim(own[:, None], dim=1) - similarity
    wins = ((lead.sign() + 1) / 2 * rivals).sum(1)
    contested = rivals.any(1)
    return estimate((wins / rivals.sum(1))[contested], (0, 1)) if contested.any() else None


def caption_match(embed: Tensor, groups: Tensor, caption_embed: Tensor) -> Estimate | None:
    """The match rate of pictures' embeddings among the distinct captions, one row of `caption_embed` each."""
    rivals = groups[:, None] != torch.arange(len(caption_embed))
    return match_rate(cosines(embed, caption_embed), groups, rivals)


def distinct(text_embed: Tensor, groups: Tensor) -> Tensor:
    """One embedding per group."""
    rows = {group: row for row, group in enumerate(groups.tolist())}
    return text_embed[[rows[group] for group in range(len(rows))]]


def retrieval(image_embed: Tensor, text_embed: Tensor, groups: Tensor) -> dict[str, float]:
    """Recall of each picture's caption among the distinct ones, and of any of each caption's pictures."""
    similarity = cosines(image_embed, distinct(text_embed, groups))
    right = groups[:, None] == torch.arange(similarity.shape[1])
    directions = {"image_to_text": (similarity, right), "text_to_image": (similarity.T, right.T)}
    return {
        f"{direction}_recall_at_{k}": _recall(*matrices, k)
        for direction, matrices in directions.items()
        for k in RECALL_AT
        if k < similarity.shape[1]  # With no more captions than k, it could not fail.
    }


def _recall(similarity: Tensor, right: Tensor, k: int) -> float:
    best = similarity.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
    # A tie counts against the model, or one that embeds everything alike would be perfect.
    return (((similarity >= best) & ~right).sum(1) < k).double().mean().item()


def prior_similarities(draws: Tensor, image_embed: Tensor, text_embed: Tensor, groups: Tensor) -> dict[str, float]:
    """Mean cosines of `draws`, the prior's embeddings for the captions, with the baseline and the control."""
    to_images = cosines(draws, image_embed)
    scores = {
        "similarity_to_image": to_images.diagonal().mean().item(),
        "similarity_to_text": cosines(draws, text_embed).diagonal().mean().item(),
        "baseline_similarity": cosines(text_embed, image_embed).diagonal().mean().item(),
    }
    unrelated = groups[:, None] != groups
    if unrelated.any():
        # The same pairs, read by draw and by picture: they differ where some captions are more common.
        related_to = (to_images * unrelated).sum(1) / unrelated.sum(1)
        controls = (to_images * unrelated).sum(0) / unrelated.sum(0)
        scores["similarity_to_unrelated_image"] = related_to.mean().item()
        scores["control_similarity"] = controls.mean().item()
    return scores


def gain_over_text(first: Tensor, second: Tensor, image_embed: Tensor, text_embed: Tensor) -> Estimate:
    """By what share two draws per caption improve on the text embedding itself, in energy score.

    Cosines would favour the text: it may lie amid its pictures, while a true sample is as far out as they are.
    The energy score (Gneiting and Raftery, 2007) is best for the true distribution, whatever the data.
    """

    def distance(a: Tensor, b: Tensor) -> Tensor:
        a, b = (F.normalize(x.double().nan_to_num(0, 0, 0), dim=1) for x in (a, b))
        return (a - b).norm(dim=1)

    score = (distance(first, image_embed) + distance(second, image_embed) - distance(first, second)) / 2
    baseline = distance(text_embed, image_embed)
    return estimate((baseline - score) / baseline.mean().clamp_min(1e-6), ()) if len(score) > 1 else None
