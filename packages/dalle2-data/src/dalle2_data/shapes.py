"""A drawn data set of coloured shapes, and a rule that reads a picture's scene from its pixels alone."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["SEEN_PROMPTS", "UNSEEN_PROMPTS", "Scene", "read_scene", "score", "write_shapes"]

COLOURS = {
    "red": (0.9, 0.12, 0.12),
    "green": (0.1, 0.7, 0.15),
    "blue": (0.12, 0.25, 0.92),
    "yellow": (0.95, 0.85, 0.08),
    "purple": (0.7, 0.12, 0.85),
    "cyan": (0.08, 0.82, 0.88),
}
BACKGROUNDS = {"black": 0.06, "grey": 0.5, "white": 0.94}
# Lengths are in 32nds of the picture's side, and places are (x, y).
SIDE = 32
PLACES = {
    "top left": (8.5, 8.5),
    "top right": (23.5, 8.5),
    "centre": (16, 16),
    "bottom left": (8.5, 23.5),
    "bottom right": (23.5, 23.5),
}
WIDTHS, PLACE_JITTER, TINT_JITTER = (11, 14), 1.0, 0.04
# The share of its bounding square that each shape covers, and how far below the middle its centroid lies.
SHAPES = {"circle": (math.pi / 4, 0), "square": (1, 0), "triangle": (1 / 2, 1 / 6), "cross": (5 / 9, 0)}
SUBPIXELS = 4

# What the rule tolerates.
MAX_COLOUR_ERROR, MAX_PLACE_ERROR, READABLE_WIDTHS = 0.3, 3.5, (9, 16.5)
BLURS, MIN_OVERLAP, NOISE_FLOOR = (0, 0.5, 0.8), 0.8, 0.1


class Scene(NamedTuple):
    colour: str
    shape: str
    place: str
    background: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} at the {self.place} on a {self.background} background"


# Two of each colour's 20 pairs of shape and place. Every two attributes are still seen together.
_WITHHELD = {
    (colour, list(SHAPES)[(i + 2 * j) % len(SHAPES)], list(PLACES)[(2 * i + j) % len(PLACES)])
    for i, colour in enumerate(COLOURS)
    for j in range(2)
}
_SCENES = [Scene(*words) for words in product(COLOURS, SHAPES, PLACES, BACKGROUNDS)]
_SEEN = [scene for scene in _SCENES if scene[:3] not in _WITHHELD]
SEEN_PROMPTS = [scene.prompt for scene in _SEEN]
UNSEEN_PROMPTS = [scene.prompt for scene in _SCENES if scene[:3] in _WITHHELD]


def write_shapes(folder: PathLike, count: int, size: int = 32, seed: int = 0) -> None:
    """Write `count` pictures of the seen prompts, each with a caption file, into a new or empty folder."""
    random = np.random.default_rng(seed)
    try:
        with atomic_path(folder) as draft:
            draft.mkdir()
            for number in range(count):
                if number % len(_SEEN) == 0:
                    order = random.permutation(len(_SEEN))
                scene = _SEEN[order[number % len(_SEEN)]]
                draw(scene, size, random).save(draft / f"{number:06d}.png", compress_level=1)
                (draft / f"{number:06d}.txt").write_text(scene.prompt, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose a new folder.") from error


def draw(scene: Scene, size: int, random: np.random.Generator) -> Image.Image:
    x, y = np.array(PLACES[scene.place]) + random.uniform(-PLACE_JITTER, PLACE_JITTER, 2)
    cover = _cover(scene.shape, x, y, random.uniform(*WIDTHS), size)[..., None]
    colour = np.array(COLOURS[scene.colour]) + random.uniform(-TINT_JITTER, TINT_JITTER, 3)
    pixels = cover * colour + (1 - cover) * BACKGROUNDS[scene.background]
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def read_scene(image: "Tensor") -> Scene | None:
    """The scene in a (3, height, width) picture in [0, 1]; None unless it shows one clean shape."""
    import torch.nn.functional as F

    small = F.interpolate(image[None].detach().float().cpu().clamp(0, 1), (SIDE, SIDE), mode="area")
    pixels = small[0].permute(1, 2, 0).numpy()
    ground = np.median(pixels, axis=(0, 1))
    contrast = np.linalg.norm(pixels - ground, axis=2)
    peak = np.quantile(contrast, 0.98)
    if not peak > 0.2:
        return None
    paint = np.median(pixels[contrast >= peak], axis=0)
    colour, colour_error = _nearest(COLOURS, paint)
    if colour_error > MAX_COLOUR_ERROR or np.linalg.norm(paint - ground) < 0.2:
        return None

    # How much of each pixel the paint covers, and what neither paint nor ground explains.
    along = ((pixels - ground) @ (paint - ground) / np.sum((paint - ground) ** 2)).clip(0, 1)
    stray = np.linalg.norm(pixels - ground - along[..., None] * (paint - ground), axis=2) / peak
    cover = np.where(along > NOISE_FLOOR, along, 0)
    clutter = stray[stray > 3 * NOISE_FLOOR].sum()
    body = cover * (_blur(cover, 1) > NOISE_FLOOR)
    if not body.any():
        return None
    middles = np.arange(SIDE) + 0.5
    x, y = body.sum(0) @ middles / body.sum(), body.sum(1) @ middles / body.sum()

    def fit(shape: str) -> tuple[float, str, float, float]:
        share, drop = SHAPES[shape]
        width = math.sqrt(body.sum() / share)
        sharp = _cover(shape, x, y - drop * width, width, SIDE)
        ideals = [_blur(sharp, sigma) for sigma in BLURS]
        overlap = max(np.minimum(cover, i).sum() / (np.maximum(cover, i).sum() + clutter) for i in ideals)
        return overlap, shape, width, y - drop * width

    overlap, shape, width, middle_y = max(map(fit, SHAPES))
    place, place_error = _nearest(PLACES, np.array([x, middle_y]))
    if overlap < MIN_OVERLAP or place_error > MAX_PLACE_ERROR:
        return None
    if not READABLE_WIDTHS[0] <= width <= READABLE_WIDTHS[1]:
        return None
    return Scene(colour, shape, place, _nearest(BACKGROUNDS, ground)[0])


def score(images: "Tensor", prompts: Sequence[str]) -> "Tensor":
    """Whether each picture has its prompt's colour, shape and place."""
    import torch

    if len(images) != len(prompts):
        raise InputError(f"Got {len(images)} pictures and {len(prompts)} prompts. Give one prompt for each.")
    wanted, scenes = [_parse(prompt) for prompt in prompts], map(read_scene, images)
    right = [scene is not None and scene[:3] == words for scene, words in zip(scenes, wanted, strict=True)]
    return torch.tensor(right, dtype=torch.bool, device=images.device)


def _parse(prompt: str) -> tuple[str, ...]:
    found = [re.findall(rf"\b({'|'.join(words)})\b", prompt) for words in (COLOURS, SHAPES, PLACES)]
    if any(len(words) != 1 for words in found):
        raise InputError(f"{prompt!r} must name one colour, shape and place, like {SEEN_PROMPTS[0]!r}.")
    return tuple(words[0] for words in found)


def _cover(shape: str, x: float, y: float, width: float, size: int) -> np.ndarray:
    """The share of each pixel that a shape covers."""
    points = (np.arange(size * SUBPIXELS, dtype=np.float32) + 0.5) * SIDE / (size * SUBPIXELS)
    across, down = abs(points - x)[None] * 2 / width, (points - y)[:, None] * 2 / width
    inside = (across <= 1) & (abs(down) <= 1)
    if shape == "circle":
        inside = across**2 <= 1 - down**2
    elif shape == "triangle":
        inside &= across <= (down + 1) / 2
    elif shape == "cross":
        inside &= (across <= 1 / 3) | (abs(down) <= 1 / 3)
    return np.asarray(Image.fromarray(inside.astype(np.float32)).reduce(SUBPIXELS))


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    if sigma == 0:
        return plane
    weights = np.exp(-(np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) ** 2) / (2 * sigma**2))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ plane @ weights.T


def _nearest(choices: dict, value: np.ndarray) -> tuple[str, float]:
    distance, name = min((float(np.linalg.norm(value - point)), name) for name, point in choices.items())
    return name, distance
