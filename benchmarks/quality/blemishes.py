"""Two blemishes that the demo's score does not see: a grid on flat backgrounds, and muddy colours.

dalle2-train demo --out runs/demo && python -m benchmarks.quality.blemishes runs/demo
"""

import argparse
import random
from pathlib import Path

import torch
from einops import rearrange, reduce
from torch import Tensor

from dalle2_data.shapes.scenes import COLOURS, SEEN_PROMPTS
from dalle2_train import DALLE2
from dalle2_train.pipeline.images import image_grid

COUNT, SHOWN, FLAT_WITHIN, PURE_WITHIN = 96, 16, 8, 0.15


def grid(images: Tensor) -> float:
    """In flat tiles of 8 by 8 pixels: how many levels of 255 the four places of a 2 by 2 patch lie apart."""
    levels = (images * 255).round()
    tiles = rearrange(levels, "n c (y h a) (x w b) -> (n y x) c (h w) (a b)", h=4, w=4, a=2, b=2)
    patches, places = tiles.mean(3), tiles.mean(2)
    is_flat = (patches.amax(2) - patches.amin(2)).amax(1) < FLAT_WITHIN
    return float((places.amax(2) - places.amin(2))[is_flat].mean())


def pure(images: Tensor) -> float:
    """The share of shapes that have one of the training colours."""
    pixels = reduce(images, "n c (h 2) (w 2) -> n (h w) c", "mean")
    contrast = (pixels - pixels.median(1, keepdim=True).values).norm(dim=2)
    paint = pixels.take_along_dim(contrast.topk(5).indices[..., None], dim=1).median(1).values
    return float((torch.cdist(paint, torch.tensor([*COLOURS.values()])).amin(1) < PURE_WITHIN).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    model, whole = DALLE2.from_pretrained(run), random.Random(0).sample(SEEN_PROMPTS, COUNT)
    trials = {
        "whole prompts": whole,
        "without the colour": [f"a {prompt.split(maxsplit=2)[2]}" for prompt in whole],
        "the shape alone": [f"a {prompt.split()[2]}" for prompt in whole],
    }
    shown = []
    for name, prompts in trials.items():
        images = model(prompts, generator=torch.Generator().manual_seed(0), progress=False).cpu()
        print(f"{name}: a grid of {grid(images):.2f} levels; {pure(images):.0%} have a pure colour")
        shown += zip(images[:SHOWN], prompts, strict=False)
    images, prompts = zip(*shown, strict=True)
    image_grid(torch.stack(images), prompts, SHOWN // 2).save(run / "blemishes.png")


if __name__ == "__main__":
    main()
