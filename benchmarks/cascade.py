"""A two-stage cascade and a latent stage, each trained on the drawn shapes and scored by the pixel rule.

    python -m benchmarks.cascade cascade runs/cascade --images docs/images
    python -m benchmarks.cascade latent runs/latent --images docs/images

A folder that already holds the run is only scored again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle2_data.shapes.scenes import SEEN_PROMPTS
from dalle2_train import DALLE2
from dalle2_train.pipeline.images import image_grid
from dalle2_train.workflow.folder import RunFolder, reopen

OPTIONS = {"cascade": ["--image-size", "64"], "latent": ["--set", "vqgan.unets=[1]"]}


def edge_slope(images: Tensor) -> float:
    """The steepest hundredth of each image's steps between neighbouring pixels, on average."""
    across, down = images.diff(dim=3)[:, :, 1:], images.diff(dim=2)[..., 1:]
    slopes = torch.hypot(across, down).amax(1).flatten(1)
    return slopes.topk(slopes.shape[1] // 100).values.mean().item()


def upsampler(run: Path, figures: Path | None) -> None:
    _, held_out = reopen(RunFolder(run))
    real = next(held_out.scan(64, image_size=64)).images
    small = F.interpolate(real, size=32, mode="bicubic", antialias=True).clamp(0, 1)
    large = {
        "bicubic": F.interpolate(small, size=64, mode="bicubic").clamp(0, 1),
        "upsampler": DALLE2.from_pretrained(run).upscale(small, generator=torch.Generator().manual_seed(0)),
        "original": real,
    }
    for name, images in large.items():
        error = (images - real).square().mean().sqrt() * 255
        print(f"{name}: edge slope {edge_slope(images):.3f}, error {error:.1f} of 255 levels")
    if figures:
        shown = torch.stack([images[::16] for images in large.values()], dim=1).flatten(0, 1)
        image_grid(shown, list(large) * 4, 6).save(figures / "upscale.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=OPTIONS)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=Path, help="a folder for the images")
    options = parser.parse_args()
    if not (options.run / "scores.json").exists():
        demo = ["demo", "--out", str(options.run), "--minutes", "4", *OPTIONS[options.kind]]
        subprocess.run([sys.executable, "-m", "dalle2_train", *demo], check=True)
    print((options.run / "scores.json").read_text())
    if options.images:
        prompts = SEEN_PROMPTS[::55]
        images = DALLE2.from_pretrained(options.run)(prompts, generator=torch.Generator().manual_seed(0))
        image_grid(images, prompts, 6).save(options.images / f"{options.kind}.png")
    if options.kind == "cascade":
        upsampler(options.run, options.images)


if __name__ == "__main__":
    main()
