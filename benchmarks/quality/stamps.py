"""What a pretrained Unet and a pretrained CLIP each give on a small collection: Tux Paint's stamps.

    sudo apt-get install tuxpaint-stamps-default
    python -m benchmarks.quality.stamps /usr/share/tuxpaint/stamps runs/stamps

Four runs train for the same time. DINOv2, which none of them uses, finds the stamp nearest to each generated
image, and the image is right if that stamp lies in the folder of the prompt's subject. WORK keeps everything,
so a second call goes on where the first stopped.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoModel

from .__main__ import dalle2_train
from .judge import frechet_distance

BASE, CLIP, JUDGE = "google/ddpm-cifar10-32", "google/siglip-base-patch16-224", "facebook/dinov2-small"
SIDE, STORED_SIDE, JUDGED_SIDE = 32, 128, 112
# Each subject's folder, with a prompt that is a caption, and one whose noun is in no caption.
SUBJECTS = {
    "animals/birds": ("A crow.", "A raven."),
    "animals/fish": ("A coral trout.", "A salmon."),
    "animals/insects": ("A grasshopper.", "A locust."),
    "animals/mammals": ("A horse.", "A pony."),
    "food/fruit": ("An orange.", "A tangerine."),
    "hobbies/music": ("A violin.", "A ukulele."),
    "household/tools": ("A wrench.", "A screwdriver."),
    "plants/flowers": ("A flower.", "A dahlia."),
    "town/houses": ("A fortress.", "A citadel."),
    "vehicles": ("A fire truck.", "A van."),
}


def write_folder(stamps: Path, folder: Path) -> None:
    """Each stamp on a white square, with its English caption. Letters, digits and signs are left out."""
    for path in sorted(stamps.rglob("*.png")):
        place, caption = path.relative_to(stamps), path.with_suffix(".txt")
        if place.parts[0] != "symbols" and caption.exists():
            stamp = Image.open(path).convert("RGBA")
            flat = Image.alpha_composite(Image.new("RGBA", stamp.size, "white"), stamp).convert("RGB")
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            ImageOps.pad(flat, (STORED_SIDE, STORED_SIDE), color="white").save(folder / place)
            (folder / place).with_suffix(".txt").write_text(caption.read_text().splitlines()[0])


def read_images(paths: list[Path]) -> Tensor:
    small = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths]
    return torch.from_numpy(np.stack(small)).permute(0, 3, 1, 2)


@torch.no_grad()
def features(judge: torch.nn.Module, images: Tensor) -> Tensor:
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    large = (F.interpolate(images / 255, JUDGED_SIDE, mode="bicubic") - mean) / std
    return F.normalize(torch.cat([judge(part).pooler_output for part in large.split(32)]), dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--per-prompt", type=int, default=8)
    parser.add_argument("--base", default=BASE)
    options = parser.parse_args()
    work, count = options.work, options.per_prompt
    data, embeddings = work / "data", work / "embeddings"
    if not data.exists():
        write_folder(options.source, data)
    paths = sorted(data.rglob("*.png"))
    words = set(re.findall(r"\w+", " ".join(path.with_suffix(".txt").read_text() for path in paths).lower()))
    known, new = zip(*SUBJECTS.values(), strict=True)
    assert not words & {prompt[2:-1] for prompt in new}

    dalle2_train("embed", data, "--clip", CLIP, "--out", embeddings)
    base = ["--from", options.base]
    clip = ["--clip", CLIP, "--set", f"data.image_embeddings={embeddings}"]
    # The runs' own evaluation is cut short, since with SigLIP it would outlast their training.
    brief = [f"--set=evaluation.{name}=4" for name in ("samples", "validation_samples", "pictures")]
    starts = {"neither": [], "base": base, "siglip": clip, "both": base + clip}
    for name, start in starts.items():
        if not (work / f"{name}-pictures").exists():
            budget = ["--minutes", options.minutes, "--image-size", SIDE]
            dalle2_train("run", data, "--out", work / name, *budget, *start, *brief)
            out = ["--out", work / f"{name}-pictures", "--seed", 0]
            dalle2_train("generate", work / name, *known, *new, "--num", count, *out)

    judge = AutoModel.from_pretrained(JUDGE)
    real = features(judge, read_images(paths))
    shows = torch.tensor([[path.is_relative_to(data / subject) for subject in SUBJECTS] for path in paths])
    others = (real @ real.T).fill_diagonal_(-1).argmax(1)
    chance, ceiling = shows.float().mean(), ((shows & shows[others]).sum(0) / shows.sum(0)).mean()
    print(f"{len(paths)} stamps. By chance {chance:.2f} are right, and of the stamps {ceiling:.2f}.\n")
    print("| Start | Right, captions | Right, new words | Distance |\n" + "|---" * 4 + "|")
    subjects, sheets = torch.arange(len(SUBJECTS)).repeat_interleave(count).repeat(2), []
    for name in starts:
        images = read_images(sorted((work / f"{name}-pictures").glob("*.png")))
        seen = features(judge, images)
        old, fresh = shows[(seen @ real.T).argmax(1), subjects].view(2, -1).float().mean(1)
        print(f"| {name} | {old:.2f} | {fresh:.2f} | {frechet_distance(seen, real):.2f} |")
        rows = images.view(2, len(SUBJECTS), count, 3, SIDE, SIDE).permute(1, 4, 0, 2, 5, 3)
        sheets.append(F.pad(rows.reshape(len(SUBJECTS) * SIDE, -1, 3), (0, 0, 0, 4), value=128))
    Image.fromarray(torch.cat(sheets, dim=1).numpy()).save(work / "stamps.png")


if __name__ == "__main__":
    main()
