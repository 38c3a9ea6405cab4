"""Trains a Unet of 100 million parameters on four CPU processes, as replicas and in shards.

    python -m benchmarks.sharding [--processes 4] [--dim 152] [--only replicas|shards]

For each, it gives the peak memory of the largest process over the whole command, the bytes of training state
that a process holds per parameter, and how long training waits for a checkpoint. The replicas need 14 GB.
Exits with 1 if the shards need more than 0.65 of the replicas' memory, or the two models differ.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from safetensors import safe_open

MOST_MEMORY, MOST_DIFFERENCE = 0.65, 1e-5
AS_RANK = "--as-rank"
UNET = "{dim_mults: [1, 2, 3, 4], layout: classic, num_resnet_blocks: 2, patch_size: 1, dim: %d}"
# The checkpoints after steps 2 and 4 are written while training goes on, and that after 5 ends the stage.
OPTIONS = ["--preset=debug", "--steps=5", "--precision=fp32", "--device=cpu", "--captions=none"]
OPTIONS += [
    "--set=checkpoints.every_steps=2",
    "--set=decoder.train.batch_size=2",
    "--set=decoder.train.lr=1e-4",
]
OPTIONS += ["--set=data.held_out=8"]


def as_rank(reports: Path, words: list[str]) -> None:
    """The command, with a stopwatch around each save."""
    from dalle2_train import cli
    from dalle2_train.engine.resume import StageStore

    save, wait, report = StageStore.save, StageStore.wait, {"saves": []}
    waits: list[float] = []

    def timed_wait(store: StageStore) -> None:
        began = time.perf_counter()
        wait(store)
        waits.append(time.perf_counter() - began)

    def timed(store: StageStore, *arguments: Any, **keywords: Any) -> None:
        began = time.perf_counter() - sum(waits)  # For the write before, or for the memory to copy into.
        save(store, *arguments, **keywords)
        report["saves"].append(time.perf_counter() - began)
        waits.clear()
        own = [getattr(each, "_local_tensor", each) for each in store.engine.state_dict().values()]
        report["parameters"] = sum(each.numel() for each in store.engine.module.parameters())
        report["state"] = sum(each.nbytes for each in own)

    StageStore.save, StageStore.wait = timed, timed_wait
    try:
        cli.main(words)
    finally:
        report["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        (reports / f"{os.environ['RANK']}.json").write_text(json.dumps(report))


def measure(root: Path, kind: str, processes: int, dim: int) -> float:
    """Prints the figures of one run, and returns its peak memory."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (reports := root / f"{kind}-reports").mkdir()
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", processes, "--master_addr", "127.0.0.1"]
    job = ["--master_port", port, "-m", "benchmarks.sharding", AS_RANK, reports, "run", root / "data"]
    options = [*OPTIONS, "--out", root / kind, f"--set=decoder.model.unets.0={UNET % dim}"]
    words = [sys.executable, *launcher, *job, *options, *["--shard"] * (kind == "shards")]
    ended = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    ranks = [json.loads(path.read_text()) for path in reports.iterdir()]
    peak, state, count = (
        max(rank.get(name, 0) for rank in ranks) for name in ("peak", "state", "parameters")
    )
    first, second, last = map(max, zip(*(rank["saves"] for rank in ranks if rank["saves"]), strict=True))
    print(
        f"{kind}: {count / 1e6:.1f} M parameters; peak {peak / 1e9:.2f} GB; {state / count:.2f} bytes per "
        f"parameter in weights, EMA and moments; training waits {first:.2f} s for the first checkpoint and "
        f"{second:.2f} s for the second, and {last:.2f} s until the last one is on disk",
        flush=True,
    )
    return peak


def largest_difference(first: Path, second: Path) -> float:
    with safe_open(first, "pt") as left, safe_open(second, "pt") as right:
        names = left.keys()
        return max(float((left.get_tensor(name) - right.get_tensor(name)).abs().max()) for name in names)


def main() -> None:
    from dalle2_data import write_shapes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--dim", type=int, default=152)
    parser.add_argument("--only", choices=["replicas", "shards"])
    options = parser.parse_args()
    kinds = [options.only] if options.only else ["replicas", "shards"]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_shapes(root / "data", 64)
        peaks = [measure(root, kind, options.processes, options.dim) for kind in kinds]
        if not options.only:
            share = peaks[1] / peaks[0]
            difference = largest_difference(*(root / kind / "decoder/model.safetensors" for kind in kinds))
            print(
                f"The shards need {share:.2f} of the memory. The weights differ by at most {difference:.1e}."
            )
            sys.exit(share > MOST_MEMORY or difference > MOST_DIFFERENCE)


if __name__ == "__main__":
    as_rank(Path(sys.argv[2]), sys.argv[3:]) if sys.argv[1:2] == [AS_RANK] else main()
