"""Trains a small Unet through `fit`, and measures memory growth and the cost of saving and of updates.

    python -m benchmarks.endurance [--steps 2000] [--optimizer muon] [--device cuda]

Exits with 1 if memory grows by more than 2% after step 200, or saving takes more than 2% of the time.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import Budget, EngineConfig, TrackerConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import Loop
from dalle2_train.engine.resume import StageStore
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.trackers import Sink, open_tracker
from dalle2_train.trainers import DecoderTrainer
from dalle2_train.trainers.options import Setup
from dalle2_unet import Decoder, Unet

SETTLED_STEP = 200
LIMIT = 0.02
UNET: dict[str, Any] = {
    "dim": 32,
    "image_embed_dim": 64,
    "dim_mults": (1, 2),
    "layout": "lean",
    "patch_size": 2,
    "num_resnet_blocks": 1,
    "cross_attn": False,
    "attend_at_middle": False,
    "init_cross_embed": False,
    "init_conv_kernel_size": 3,
}


class RandomBatches:
    def __init__(self, batch_size: int, image_size: int) -> None:
        self.shape = (batch_size, 3, image_size, image_size)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        while True:
            yield {"images": torch.rand(self.shape), "image_embed": torch.randn(self.shape[0], 64)}

    def state_dict(self) -> None: ...
    def load_state_dict(self, state: None) -> None: ...


class MemoryWatch(Sink):
    """Resident memory, plus what a GPU has reserved, in MB by step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.readings: dict[int, float] = {}

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        reserved = torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else 0
        self.readings[step] = (psutil.Process().memory_info().rss + reserved) / 1e6

    def between(self, first: int, last: int) -> float:
        return median(value for step, value in self.readings.items() if first <= step <= last)


def timed(function: Callable[..., Any], durations: list[float], device: torch.device) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = function(*args, **kwargs)
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - began)
        return result

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--image-size", type=int, default=16)
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.steps < 3 * SETTLED_STEP:
        parser.error(f"--steps must be at least {3 * SETTLED_STEP}")

    decoder = Decoder(Unet(**UNET), image_size=options.image_size)
    runtime = make_runtime(options.precision, options.device)
    trainer = DecoderTrainer(decoder, setup=Setup(runtime, EngineConfig(optimizer=options.optimizer), 1))
    durations: dict[str, list[float]] = defaultdict(list)
    for owner, method in ((Engine, "backward"), (Engine, "update"), (StageStore, "save")):
        setattr(owner, method, timed(getattr(owner, method), durations[method], runtime.device))

    memory = MemoryWatch(runtime.device)
    with tempfile.TemporaryDirectory() as folder, open_tracker(TrackerConfig(), folder) as tracker:
        tracker.sinks.append(memory)
        batches, budget = RandomBatches(options.batch_size, options.image_size), Budget(steps=options.steps)
        began = time.perf_counter()
        Loop(trainer, batches, dict, budget, Path(folder), tracker).fit()
        seconds = time.perf_counter() - began
        megabytes = CheckpointFolder(folder).paths()[-1].stat().st_size / 1e6

    early = memory.between(SETTLED_STEP, 2 * SETTLED_STEP)
    late = memory.between(options.steps - SETTLED_STEP, options.steps)
    saving = sum(durations["save"]) / seconds
    rest = (seconds - sum(map(sum, durations.values()))) / options.steps
    print(f"{sum(p.numel() for p in decoder.parameters()):,} weights, {torch.get_num_threads()} threads")
    print(f"memory: {early:,.0f} MB after step {SETTLED_STEP}, {late:,.0f} MB at the end")
    print(
        f"saving: {len(durations['save'])} checkpoints of {megabytes:.0f} MB, {saving:.2%} of {seconds:.0f} s"
    )
    print(
        f"a step: {median(durations['backward']) * 1e3:.1f} ms forward and backward, "
        f"{median(durations['update']) * 1e3:.1f} ms update, {rest * 1e3:.2f} ms for the loop and the data"
    )
    sys.exit(late > early * (1 + LIMIT) or saving > LIMIT)


if __name__ == "__main__":
    main()
