"""Checks and measures the project on one GPU, offline. The output can be pasted into a bug report.

python -m benchmarks.gpu                  on the first GPU, in under ten minutes
python -m benchmarks.gpu --device cpu     the same parts at a toy size, which only shows that they run
"""

import argparse
import os
import sys
import time
from functools import partial

import torch

from . import checks, machine, sampling, training
from .parts import Part, run

MOST_TIME_FOR_A_PART = 0.4


def all_parts(is_toy: bool) -> dict[str, Part]:
    """The compiler comes last, because its time is the hardest to foresee."""
    presets = ["debug"] if is_toy else ["base", "small"]
    return {
        "Machine": machine.describe,
        "Tests": checks.run_tests,
        "Demo": checks.train_demo,
        **{f"Training {name}": partial(training.measure, name, False) for name in presets},
        "Sampling": sampling.measure,
        **{f"Training {name} with --compile": partial(training.measure, name, True) for name in presets},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all parts together")
    parser.add_argument("--only", metavar="WORD", default="", help="only the parts with this in their title")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Check the driver, or add --device cpu.")
    chosen = {
        title: part
        for title, part in all_parts(device.type == "cpu").items()
        if options.only.lower() in title.lower()
    }
    if not chosen:
        parser.error(f"No part has {options.only!r} in its title. Try tests, demo, training or sampling.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    limit, began, outcomes = options.minutes * 60, time.monotonic(), {}
    for title, part in chosen.items():
        print(f"## {title}\n", flush=True)
        started = time.monotonic()
        seconds = min(began + limit - started, limit * max(MOST_TIME_FOR_A_PART, 1 / len(chosen)))
        outcomes[title] = run(part, device, seconds) if seconds > 0 else "ran out of time"
        print(f"\nThis part {outcomes[title]} after {time.monotonic() - started:.0f} s.\n", flush=True)
    if "ran out of time" in outcomes.values():
        print(
            "To finish a part that ran out of time, add --only with a word of its title, or raise --minutes."
        )
    if others := [f"{title} {outcome}." for title, outcome in outcomes.items() if outcome != "passed"]:
        sys.exit(" ".join(others))
    print(f"All parts passed, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
