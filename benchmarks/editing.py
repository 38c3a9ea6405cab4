"""Score the ways of changing an image with the demo's pixel rule, and draw the figures of docs/editing.md.

dalle2-train demo --out RUN --minutes 4
python -m benchmarks.editing RUN --images docs/images
"""

import argparse
import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from dalle2_data.shapes.scenes import BACKGROUNDS, COLOURS, PLACES, SHAPES, SIDE, Scene, draw
from dalle2_data.shapes.scoring import read_scene
from dalle2_train import DALLE2
from dalle2_train.pipeline.images import image_grid

SCENES = [Scene(*words) for words in product(COLOURS, SHAPES, PLACES, BACKGROUNDS)]
COLUMNS = 6

Rows = dict[str, Tensor]


class Trials:
    """Each trial prints its lines of the table, and returns the captioned rows of its figure."""

    def __init__(self, model: DALLE2, count: int) -> None:
        self.model, self.count = model, count
        self.size = model.decoder.config.stages[-1].size[0]

    def variations(self) -> Rows:
        scenes, images = self.given(SCENES)
        rows = {"given": images}
        for eta in (0.0, 0.5, 1.0):
            rows[f"eta {eta:g}"] = varied = self.model.variations(images, eta=eta)
            report(f"Variations, eta {eta:g}", varied, scenes, images)
        return rows

    def edit(self) -> Rows:
        scenes, images = self.given([scene for scene in SCENES if scene.colour == "red"])
        blue = [scene._replace(colour="blue") for scene in scenes]
        rows = {"given": images}
        for strength in (0.25, 0.5):
            edited = self.model.edit(images, "red", "blue", strength=strength)
            rows[f'"red" to "blue", strength {strength}'] = edited
            report(f'Edit "red" to "blue", strength {strength}', edited, blue, images)
        report(
            "Edit red to blue, whole captions",
            self.model.edit(images, prompts(scenes), prompts(blue)),
            blue,
            images,
        )
        crosses = [scene._replace(shape="cross" if scene.shape != "cross" else "square") for scene in scenes]
        rows["to another shape, by whole captions"] = edited = self.model.edit(
            images, prompts(scenes), prompts(crosses)
        )
        report("Edit to another shape, whole captions", edited, crosses, images)
        return rows

    def inpaint(self) -> Rows:
        scenes, images = self.given(SCENES)
        across = (torch.arange(self.size) + 0.5) * SIDE / self.size
        keep = torch.stack([(across < PLACES[scene.place][0]).expand(self.size, -1) for scene in scenes])
        stripes = (torch.arange(self.size)[:, None] + torch.arange(self.size)) // 2 % 2 * 0.2 + 0.6
        holed = torch.where(keep[:, None], images, stripes)
        filled = self.model.inpaint(holed, keep, prompts(scenes))
        report("Inpainting right of the shape's middle, with the caption", filled, scenes, images)
        return {"given, with the hole striped": holed, "filled, with the caption": filled}

    def interpolate(self) -> Rows:
        pairs = [
            (Scene("red", "circle", "centre", "white"), Scene("blue", "square", "centre", "white")),
            (Scene("yellow", "cross", "top left", "black"), Scene("green", "triangle", "top left", "grey")),
        ]
        return {
            f"{a.prompt}, to {b.prompt}": self.model.interpolate(*self.drawn([a, b]), COLUMNS)
            for a, b in pairs
        }

    def given(self, choices: Sequence[Scene]) -> tuple[list[Scene], Tensor]:
        scenes = random.Random(0).choices(choices, k=self.count)
        return scenes, self.drawn(scenes)

    def drawn(self, scenes: Sequence[Scene]) -> Tensor:
        """New images: the demo's own come from seed 0."""
        jitter = np.random.default_rng(1)
        return torch.stack([to_tensor(draw(scene, self.size, jitter)) for scene in scenes])


def prompts(scenes: Sequence[Scene]) -> list[str]:
    return [scene.prompt for scene in scenes]


def report(name: str, results: Tensor, wanted: Sequence[Scene], given: Tensor) -> None:
    right = sum(read_scene(result) == scene for result, scene in zip(results, wanted, strict=True))
    distance = 255 * (results - given).square().mean().sqrt()
    print(f"| {name} | {right} of {len(wanted)} | {distance:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="a run of the demo")
    parser.add_argument("--count", type=int, default=32, help="images in each trial")
    parser.add_argument("--images", type=Path, help="a folder for the figures")
    arguments = parser.parse_args()
    trials = Trials(DALLE2.from_pretrained(arguments.run), arguments.count)
    print("| Method | Right | Distance |\n|---|---|---|")
    for trial in (trials.variations, trials.edit, trials.inpaint, trials.interpolate):
        torch.manual_seed(0)
        rows = {caption: images[:COLUMNS] for caption, images in trial().items()}
        if arguments.images:
            arguments.images.mkdir(parents=True, exist_ok=True)
            captions = [caption for caption, images in rows.items() for _ in images]
            grid = image_grid(torch.cat(list(rows.values())), captions, min(COLUMNS, arguments.count))
            grid.save(arguments.images / f"{trial.__name__}.png", optimize=True)


if __name__ == "__main__":
    main()
