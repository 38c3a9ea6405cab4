"""Whether the results are right: the tests that are marked for CUDA, and the demo."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from dalle2_train import cli

TESTS = Path(__file__).parents[2] / "tests" / "gpu"
TOY_IMAGES = 128
LEAST_SCORE = 0.1  # Shuffled prompts score under 0.01.


def run_tests(device: torch.device, folder: Path) -> Iterator[str]:
    os.environ["DALLE2_TEST_DEVICE"] = device.type
    status = pytest.main([str(TESTS), "-m", "cuda", "-q", "--tb=short", "-p", "no:cacheprovider"])
    sys.stdout.flush()
    yield (folder / "log").read_text(errors="replace").strip().splitlines()[-1]
    if status:
        sys.exit(int(status))


def train_demo(device: torch.device, folder: Path) -> Iterator[str]:
    is_toy, run = device.type == "cpu", folder / "demo"
    flags = ["--preset", "debug", "--steps", "4"] if is_toy else ["--minutes", "0.75"]
    if is_toy:
        cli.training.DEMO_IMAGES = TOY_IMAGES
    cli.app(["demo", "--out", str(run), "--device", device.type, *flags], standalone_mode=False)
    scores = json.loads((run / "scores.json").read_text())
    yield (
        f"`dalle2-train demo {' '.join(flags)}`: {scores['seen']:.1%} of the images match their prompts, "
        f"and {scores['unseen']:.1%} for combinations never trained on."
    )
    if not is_toy and scores["seen"] < LEAST_SCORE:
        sys.exit(f"The demo should reach {LEAST_SCORE:.0%}.")
