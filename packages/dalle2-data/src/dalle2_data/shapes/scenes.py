"""The scenes, and their images."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path

COLOURS = {
    "red": (0.9, 0.12, 0.12),
    "green": (0.1, 0.7, 0.15),
    "blue": (0.12, 0.25, 0.92),
    "yellow": (0.95, 0.85, 0.08),
    "purple": (0.7, 0.12, 0.85),
    "cyan": (0.08, 0.82, 0.88),
}
BACKGROUNDS = {"black": 0.06, "grey": 0.5, "white": 0.94}
# Lengths are in 32nds of the image's side, and places are (x, y).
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
    """Write `count` images of the seen prompts, each with a caption file, into a new or empty folder."""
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
    cover = coverage(scene.shape, x, y, random.uniform(*WIDTHS), size)[..., None]
    colour = np.array(COLOURS[scene.colour]) + random.uniform(-TINT_JITTER, TINT_JITTER, 3)
    pixels = cover * colour + (1 - cover) * BACKGROUNDS[scene.background]
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def coverage(shape: str, x: float, y: float, width: float, size: int) -> np.ndarray:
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
