"""Does one learning rate serve Unets of any width, once it is divided by the square root of the width?

    python -m benchmarks.quality.widths runs/cifar/data runs/widths

It trains the first Unet of the preset `tiny` without captions, and prints a table of held-out losses.
"""

import argparse
from pathlib import Path

from dalle2_train import train
from dalle2_train.engine.trackers import iter_metrics
from dalle2_train.workflow.config import load_preset

TINY = load_preset("tiny")["decoder"]
TINY_DIM, TINY_LR, FACTORS = TINY["model"]["unets"][0]["dim"], TINY["train"][0]["lr"], (0.5, 1, 2, 4)
BRIEF = {"data.max_samples": 10_000, "evaluation.samples": 2, "evaluation.pictures": 1}


def held_out_loss(data: Path, run: Path, steps: int, batch: int, dim: int, lr: float) -> float:
    settings = {"decoder.model.unets.0.dim": dim, "decoder.train.lr": lr, "decoder.train.batch_size": batch}
    if not (run / "report.html").exists():
        train(data, out=run, preset="tiny", captions="none", steps=steps, set=BRIEF | settings)
    return [row["validation/loss"] for row in iter_metrics(run) if "validation/loss" in row][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--dims", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    options = parser.parse_args()
    table = [["Width", *(f"{factor:g}x" for factor in FACTORS)], ["---"] * (1 + len(FACTORS))]
    for dim in options.dims:
        table.append([str(dim)])
        for factor in FACTORS:
            run, lr = options.work / f"{dim}-{factor:g}", factor * TINY_LR * (TINY_DIM / dim) ** 0.5
            table[-1].append(f"{held_out_loss(options.data, run, options.steps, options.batch, dim, lr):.4f}")
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
