"""A collection in which each image has its own caption: does a caption bring back its image?

    sudo apt-get install fonts-noto-color-emoji unicode-data tuxpaint-stamps-default
    python -m benchmarks.quality.collection emoji runs/emoji
    python -m benchmarks.quality.collection stamps runs/stamps

WORK keeps the captioned folder and the run, so a second call only scores again. Other options go to the run.
"""

import argparse
import random
import re
from collections import Counter
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from dalle2_data import open_source
from dalle2_train.workflow.folder import RunFolder

from . import stamps
from .__main__ import dalle2_train

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
NAMES = Path("/usr/share/unicode/emoji/emoji-test.txt")
STAMPS = Path("/usr/share/tuxpaint/stamps")
SIDE, ASKED, COLUMNS = 32, 100, 25


def write_emoji(work: Path) -> None:
    """Noto Color Emoji on white, with Unicode's names. `unseen` gets 100 people, each in one skin tone."""
    lines = re.findall(r"; fully-qualified +# (\S+) E[\d.]+ (.+)", NAMES.read_text(encoding="utf-8"))
    toned = [re.fullmatch(r"(.*\b(?:person|man|woman)\b.*): [\w-]+ skin tone", name) for _, name in lines]
    chooser, font = random.Random(0), ImageFont.truetype(FONT, 109)
    people = chooser.sample(sorted({match[1] for match in toned if match}), ASKED)
    unseen = {chooser.choice([each[0] for each in toned if each and each[1] == who]) for who in people}
    for index, (emoji, name) in enumerate(lines):
        image = Image.new("RGB", (136, 128), "white")
        ImageDraw.Draw(image).text((0, 0), emoji, font=font, embedded_color=True)
        # A sequence that the font lacks comes out as several glyphs, or as none.
        if font.getlength(emoji) < 150 and ImageOps.invert(image).getbbox():
            path = work / ("unseen" if name in unseen else "data") / f"{index:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            ImageOps.pad(image, (64, 64), color="white").save(path)
            path.with_suffix(".txt").write_text(name, encoding="utf-8")


def read(source: object) -> tuple[Tensor, list[str]]:
    batch = next(source.scan(source.count, image_size=SIDE))
    return batch.images * 255, batch.captions


def appearing_once(captions: list[str]) -> list[int]:
    """100 images whose subject, which is the caption up to any colon, no other caption contains."""
    subjects = [caption.partition(":")[0].lower() for caption in captions]
    counts, everything = Counter(subjects), "\n".join(subjects)
    once = [row for row, each in enumerate(subjects) if counts[each] == everything.count(each) == 1]
    return random.Random(0).sample(once, ASKED)


def scores(generated: Tensor, real: Tensor, mean: Tensor) -> str:
    distances = torch.cdist(generated.flatten(1), real.flatten(1)) / real[0].numel() ** 0.5
    right = (distances.argmin(1) == torch.arange(len(real))).float().mean()
    own, of_mean = distances.diagonal().mean(), (real - mean).square().mean((1, 2, 3)).sqrt().mean()
    return f"nearest is right {right:.2f}; RMS {own:.1f}, {own / of_mean:.2f} of the mean's {of_mean:.1f}"


def sheet(generated: Tensor, real: Tensor) -> Tensor:
    """Each row of real images lies above the row that their captions gave."""
    rows = torch.stack((real, generated)).unflatten(1, (-1, COLUMNS))
    return rows.permute(1, 0, 4, 2, 5, 3).reshape(-1, COLUMNS * SIDE, 3).round().byte()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("collection", choices=["emoji", "stamps"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--name", default="run")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options, further = parser.parse_known_args()
    work, data = options.work, options.work / "data"
    if not data.exists():
        write_emoji(work) if options.collection == "emoji" else stamps.write_folder(STAMPS, data)
    run = work / f"{options.name}-{options.minutes:g}-minutes-seed-{options.seed}"
    if not (run / "report.html").exists():
        budget = ["--minutes", options.minutes, "--image-size", SIDE, "--seed", options.seed, *further]
        print(f"The run took {dalle2_train('run', data, '--out', run, *budget) / 60:.1f} minutes.")

    images, captions = read(RunFolder(run).config.data.splits(open_source(data))[0])
    rows = appearing_once(captions)
    trials = {"once": (images[rows], [captions[row] for row in rows])}
    if (work / "unseen").exists():
        trials["unseen"] = read(open_source(work / "unseen"))
    sheets = []
    for name, (real, prompts) in trials.items():
        if not (out := run.with_name(f"{run.name}-{name}")).exists():
            dalle2_train("generate", run, *prompts, "--num", 1, "--out", out, "--seed", 0)
        generated = stamps.read_images(sorted(out.glob("*.png"))).float()
        print(f"{name}: {scores(generated, real, images.mean(0))}")
        sheets.append(sheet(generated[: 2 * COLUMNS], real[: 2 * COLUMNS]))
    whole = Image.fromarray(torch.cat(sheets).numpy())
    whole.resize((2 * whole.width, 2 * whole.height), Image.Resampling.NEAREST).save(f"{run}.png")


if __name__ == "__main__":
    main()
