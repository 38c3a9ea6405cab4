"""Kills a run at random moments, starts it again, and compares its pictures with an unbroken run's.

python -m benchmarks.kill_resume [--moments 30] [--seed 0]

Each command runs in a fork of this process, so that the moments fall into the work and not into importing
torch. They are counted in CPU time, which a busy machine does not stretch.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from PIL import Image

from dalle2_data.shapes.scenes import SEEN_PROMPTS, write_shapes
from dalle2_train import cli
from dalle2_train.workflow.folder import RunFolder

PRELOADED = ("dalle2_train.workflow.run", "dalle2_train.pipeline.writer", "torch._dynamo", "pyarrow.parquet")
# A cascade, several checkpoints a stage, an epoch that ends within it, threads that read ahead, and crops.
OPTIONS = ["--preset=debug", "--steps=20", "--seed=1", "--image-size=32", "--device=cpu"]
OPTIONS += [
    "--set=checkpoints.every_steps=8",
    "--set=data.workers=2",
    "--set=data.augmentation.crop_scale=[0.8,1]",
]
PICTURES = 41


def execute(
    words: list[object], kill_at: float | None = None, how: int = signal.SIGKILL
) -> tuple[int, float]:
    """The command's exit status and CPU seconds. With `kill_at`, it gets the signal `how` after that many."""

    def quietly() -> None:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        cli.main([str(word) for word in words])

    with tempfile.TemporaryDirectory() as scratch:
        log, used = Path(scratch, "log"), 0.0
        child = multiprocessing.get_context("fork").Process(target=quietly)
        child.start()
        process = psutil.Process(child.pid)
        while child.is_alive():
            used = sum(process.cpu_times()[:2])
            if kill_at is not None and used >= kill_at:
                process.send_signal(how)
                child.join()
            time.sleep(0.01)
        if child.exitcode not in ((0,) if kill_at is None else (0, -how, 128 + how)):
            sys.exit(f"{words} ended with status {child.exitcode}:\n{log.read_text()}")
        return child.exitcode or 0, used


def pictures_of(run: Path) -> list[bytes]:
    drawn = run.with_name(f"{run.name}-pictures")
    execute(["generate", run, *SEEN_PROMPTS[:2], "--seed", 0, "--device", "cpu", "--out", drawn])
    return [Image.open(path).tobytes() for path in sorted(drawn.glob("*.png"))]


def stage_reached(run: RunFolder) -> str:
    if not run.exists:
        return "planning"
    stage = next((name for name in run.config.stages if name not in run.finished), "evaluation")
    embedded = any(run.embeddings.glob("metadata/*.parquet"))
    return "embed" if stage == "prior" and not embedded else stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for module in PRELOADED:
        importlib.import_module(module)
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_shapes(root / "data", PICTURES)
        command: list[object] = ["run", root / "data", *OPTIONS, "--out"]
        _, seconds = execute([*command, root / "unbroken"])
        expected = pictures_of(root / "unbroken")
        assert len(set(expected)) == 2, "Pictures that are all alike would prove nothing."
        stages: Counter[str] = Counter()
        different = 0
        for number in range(arguments.moments):
            how = (signal.SIGKILL, signal.SIGTERM)[number % 2]
            # One moment from each stretch of the run; an earlier one if the run was over before it.
            moment = (number + chance.random()) / arguments.moments * seconds
            while not execute([*command, run := Path(tempfile.mkdtemp(dir=root))], moment, how)[0]:
                moment *= 0.9
            stages[stage := stage_reached(RunFolder(run))] += 1
            execute([*command, run])
            same = pictures_of(run) == expected
            different += not same
            print(
                f"{how.name} at {moment:.2f} s, in {stage}: {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{arguments.moments - different} of {arguments.moments} identical; killed in {dict(stages)}")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
