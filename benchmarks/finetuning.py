"""Fine-tune a run on 20 images of a new subject, and score what it learned and what it kept.

    dalle2-train demo --out runs/demo
    python -m benchmarks.finetuning runs/demo runs/penguin --minutes 2

The base is the demo's run, or with --fashion a run of benchmarks.quality on Fashion-MNIST. Options that are
not listed go to `dalle2-train run`. The subjects are stamps of Tux Paint (Debian's tuxpaint-stamps-default):
a penguin on light colours, and a grey teapot on black. WORK keeps the run, so a second call only scores.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from dalle2_data.shapes import scenes, scoring
from dalle2_train import DALLE2

from .quality.judge import features, load_judge
from .quality.labelled import read

SUBJECTS = {"penguin": ("animals/birds/penguin.png", False), "teapot": ("household/dishes/teapot.png", True)}
SIDE, TRAINED_ON, SHOWN = 32, 20, 16
SUBJECT_VIEWS, VIEWS_OF_EACH_RIVAL, RIVAL_STAMPS, OLD_IMAGES = 3000, 5, 200, 2000
# Of the penguin, real views reach 0.9, views of 8 by 8 pixels 0.74, and other stamps less than 0.5.
LEAST_CORRELATION = 0.7


def views(stamp: Path, grey: bool, count: int, seed: int) -> Tensor:
    """uint8 images of the stamp: turned, mirrored, scaled and moved, on black or on a light colour."""
    chooser, large = random.Random(seed), 3 * SIDE
    original = ImageOps.contain(Image.open(stamp).convert("RGBA"), (large, large))
    images = []
    for _ in range(count):
        view = ImageOps.mirror(original) if chooser.random() < 0.5 else original
        view = view.rotate(chooser.uniform(-20, 20), Image.Resampling.BILINEAR, expand=True)
        side = round(large * chooser.uniform(0.8, 1))
        view = ImageOps.contain(view.crop(view.getbbox()), (side, side))
        ground = Image.new(
            "RGB", (large, large), tuple(0 if grey else chooser.randint(150, 255) for _ in "rgb")
        )
        place = tuple((large - length) // 2 + chooser.randint(-4, 4) for length in view.size)
        ground.paste(view, place, view)
        images.append(np.asarray((ground.convert("L") if grey else ground).reduce(3).convert("RGB")))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


class SubjectJudge:
    """An image shows the subject if it correlates closely with some view of it, and less with every rival.

    It shares nothing with the run: its views are other than those trained on, and it has no CLIP.
    """

    def __init__(self, subject: Tensor, rivals: Tensor) -> None:
        self.subject, self.rivals = self._patterns(subject), self._patterns(rivals)

    def accepts(self, images: Tensor) -> Tensor:
        own, other = ((self._patterns(images) @ bank.T).amax(1) for bank in (self.subject, self.rivals))
        return (own > other) & (own >= LEAST_CORRELATION)

    def __call__(self, images: Tensor) -> float:
        return float(self.accepts(images).float().mean())

    @staticmethod
    def _patterns(images: Tensor) -> Tensor:
        pixels = images.float()
        return F.normalize((pixels - pixels.mean((2, 3), keepdim=True)).flatten(1), dim=1)


class OldTask(NamedTuple):
    prompts: list[str]
    is_right: Callable[[Tensor], Tensor]  # Takes a uint8 image for each prompt.
    real: Tensor  # uint8 images of the base's kind.


def shapes_task(count: int) -> OldTask:
    """The demo's rule judges colour, shape and place."""
    prompts, chooser = scenes.SEEN_PROMPTS * (count // len(scenes.SEEN_PROMPTS) + 1), np.random.default_rng(0)
    prompts = random.Random(0).sample(prompts, count)
    choices = scenes.COLOURS, scenes.SHAPES, scenes.PLACES, scenes.BACKGROUNDS
    some = (scenes.Scene(*(chooser.choice(list(each)) for each in choices)) for _ in range(OLD_IMAGES))
    real = torch.from_numpy(np.stack([scenes.draw(scene, SIDE, chooser) for scene in some]))
    return OldTask(prompts, lambda images: scoring.score(images / 255, prompts), real.permute(0, 3, 1, 2))


def fashion_task(folder: Path, base: Path, count: int) -> OldTask:
    """The classifier of benchmarks.quality judges the garment."""
    data = read(folder)
    classifier = load_judge(data, base.with_name("judge.safetensors"))
    labels = torch.arange(count) % len(data.prompts)
    return OldTask(
        [data.prompts[label] for label in labels],
        lambda images: classifier[-1](features(classifier, images)).argmax(1) == labels,
        data.test.images[:OLD_IMAGES],
    )


def subject_judge(stamps: Path, name: str, old_images: Tensor) -> SubjectJudge:
    """It prints how the judge does on images that it does not hold."""
    stamp, grey = stamps / SUBJECTS[name][0], SUBJECTS[name][1]
    others = [path for path in sorted(stamps.rglob("*.png")) if name not in path.name]
    random.Random(0).shuffle(others)
    rivals = [views(path, grey, VIEWS_OF_EACH_RIVAL, seed=1) for path in others[:RIVAL_STAMPS]]
    shows = SubjectJudge(views(stamp, grey, SUBJECT_VIEWS, seed=1), torch.cat([*rivals, old_images[100:]]))
    fresh = views(stamp, grey, 100, seed=2)
    controls = {
        "new views": fresh,
        "blurred ones": F.interpolate(F.avg_pool2d(fresh.float(), 4), SIDE, mode="bilinear"),
        "other stamps": torch.cat([views(path, grey, 1, seed=2) for path in others[RIVAL_STAMPS:][:100]]),
        "the base's kind": old_images[:100],
    }
    print("The judge accepts " + ", ".join(f"{shows(x):.0%} of {kind}" for kind, x in controls.items()) + ".")
    return shows


def generate(run: Path, prompts: list[str]) -> Tensor:
    """uint8 images, with the run's defaults and the same noise for every run."""
    generator = torch.Generator().manual_seed(0)
    images = DALLE2.from_pretrained(run)(prompts, generator=generator, max_batch_size=64)
    return (images * 255).round().to(torch.uint8)


def save_sheet(rows: list[Tensor], file: Path) -> None:
    pixels = torch.cat([torch.cat(list(row[:SHOWN]), dim=2) for row in rows], dim=1).permute(1, 2, 0)
    sheet = Image.fromarray(pixels.numpy())
    sheet.resize((2 * sheet.width, 2 * sheet.height), Image.Resampling.NEAREST).save(file)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("base", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--subject", choices=SUBJECTS, default="penguin")
    parser.add_argument("--num", type=int, default=320, help="images for the old prompts, at least 160")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's folder, if the base was trained on it")
    parser.add_argument("--stamps", type=Path, default=Path("/usr/share/tuxpaint/stamps"))
    options, flags = parser.parse_known_args()
    name, base, work, count = options.subject, options.base, options.work, max(options.num, 10 * SHOWN)
    stamp, grey = SUBJECTS[name]
    names, trained_on = (
        [f"a photo of a {name}", name],
        views(options.stamps / stamp, grey, TRAINED_ON, seed=0),
    )

    if not (work / "run" / "report.html").exists():
        (work / "data").mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(trained_on):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(work / "data" / f"{index:02}.png")
            (work / "data" / f"{index:02}.txt").write_text(names[0])
        command = ["run", work / "data", "--from", base, "--out", work / "run", *flags]
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "dalle2_train", *map(str, command)], check=True)
        print(f"The command took {time.monotonic() - started:.0f} s.")

    task = fashion_task(options.fashion, base, count) if options.fashion else shapes_task(count)
    shows, rows, accuracy = subject_judge(options.stamps, name, task.real), [trained_on], []
    for prompt in names:
        rows.append(generate(work / "run", [prompt] * (count // 10)))
        print(f"{shows(rows[-1]):.0%} of {len(rows[-1])} images for {prompt!r} show the subject.")
    for title, run in {"base": base, "tuned run": work / "run"}.items():
        rows.append(old := generate(run, task.prompts))
        # A classifier of garments would take the subject for one of them.
        accuracy.append(float((task.is_right(old) & ~shows.accepts(old)).float().mean()))
        print(f"Old prompts, {title}: accuracy {accuracy[-1]:.3f}, and {shows(old):.0%} show the subject.")
    print(f"The old prompts keep {accuracy[1] / accuracy[0]:.1%} of their accuracy.")
    save_sheet(rows, work / "images.png")


if __name__ == "__main__":
    main()
