"""Speed and memory beside the predecessor: the same calls in turn, on the same threads, in fp32.

python -m benchmarks.speed --predecessor OLD_VENV/bin/python     the comparison
python -m benchmarks.speed --checkout OTHER_CLONE                ours beside another version of ours
python -m benchmarks.speed --growth                              ours at ten times the batch or pixels
python -m benchmarks.speed --diffusers                           our prior beside PriorTransformer
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F

from diffusion_core._kernels import linear

from .work import DECODER_STEPS, FEW_STEPS, PRIOR_STEPS

Answer = dict[str, float]
Ask = Callable[..., Answer]
ROOT = Path(__file__).parents[2]


class Timing(NamedTuple):
    label: str | None  # Rounds without one only warm caches up.
    rounds: int
    short_rounds: int
    request: dict[str, int]


TIMINGS = {
    "prior_sampling": [
        Timing(None, 1, 1, {"steps": 2}),
        Timing(f"prior sampling, {PRIOR_STEPS} steps", 2, 1, {"steps": PRIOR_STEPS}),
    ],
    "decoder_sampling": [
        Timing(f"decoder sampling, {FEW_STEPS} steps, first call", 1, 1, {"steps": FEW_STEPS}),
        Timing(f"decoder sampling, {FEW_STEPS} steps", 5, 1, {"steps": FEW_STEPS}),
        Timing(f"decoder sampling, {DECODER_STEPS} steps", 2, 1, {"steps": DECODER_STEPS}),
    ],
    "decoder_step": [Timing(None, 3, 2, {}), Timing("decoder training step", 15, 5, {})],
    "prior_step": [Timing(None, 2, 1, {}), Timing("prior training step", 9, 2, {})],
}
LARGER = [
    ("prior_sampling", {"batch": 80}),
    ("decoder_sampling", {"batch": 20}),
    ("decoder_sampling", {"side": 200}),
    ("decoder_step", {"batch": 320}),
    ("decoder_step", {"side": 100}),
    ("prior_step", {"batch": 320}),
]


@contextmanager
def worker(
    python: str, libraries: list[str], work: str, device: str, checkout: Path = ROOT, **sizes: int
) -> Iterator[list[Ask]]:
    """One process, and for each of its libraries a function that runs the work there."""
    command = [python, str(Path(__file__).with_name("work.py")), json.dumps([libraries, work, device, sizes])]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, checkout.glob("packages/*/src")))}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True, env=env) as process:

        def answer() -> Answer:
            if not (line := process.stdout.readline()):
                sys.exit(f"This failed; run it to see why: echo | {shlex.join(command)}")
            return json.loads(line)

        def ask(**request: object) -> Answer:
            print(json.dumps(request), file=process.stdin, flush=True)
            return answer()

        answer()  # Its set-up must not run beside a timed round.
        yield [partial(ask, library=library) for library in libraries]


def matmul_rate(device: str) -> float:
    """Operations a second in a large fp32 product, at best, by either of the kernels that we use."""
    a, best = torch.randn(2048, 2048, device=device), float("inf")
    for product in [F.linear, linear] * 10:
        started = time.perf_counter()
        product(a, a)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


def compare(python: str, library: str, checkout: Path, works: list[str], device: str, short: bool) -> None:
    print(f"{torch.get_num_threads()} threads on {device}.")
    rate = None if short else matmul_rate(device)
    if rate:
        print(f"Share is of the {rate / 1e9:.0f} GFLOP/s that matrix products reach.")
    print("\n| Work | Theirs | Ours | Faster by (range) | Peak memory | Share |\n" + "|---" * 6 + "|")
    for work in works:
        with (
            worker(python, [library], work, device, checkout) as (other,),
            worker(sys.executable, ["ours"], work, device) as (us,),
        ):
            for timing, pairs in _in_turn(work, other, us, short):
                before, after = (run["bytes"] / 2**20 for run in pairs[-1])
                memory, share = f"{after:.0f} of {before:.0f} MiB, {after / before:.2f}x", ""
                if rate:
                    seconds = median(ours["seconds"] for _, ours in pairs)
                    share = f"{us(count=True, **timing.request)['operations'] / seconds / rate:.0%}"
                print(f"| {timing.label} | {_times(pairs)} | {memory} | {share} |", flush=True)
        if (work, library) == ("decoder_sampling", "predecessor"):
            # In one process they share the allocator, whose state decides how many pages each must fault in.
            with worker(python, [library, "ours"], work, device) as (other, us):
                for timing, pairs in _in_turn(work, other, us, short):
                    print(f"| {timing.label}, in one process | {_times(pairs)} | | |", flush=True)


def _in_turn(
    work: str, other: Ask, us: Ask, short: bool
) -> Iterator[tuple[Timing, list[tuple[Answer, Answer]]]]:
    for timing in TIMINGS[work]:
        rounds = timing.short_rounds if short else timing.rounds
        pairs = [(other(**timing.request), us(**timing.request)) for _ in range(rounds)]
        if timing.label:
            yield timing, pairs


def _times(pairs: list[tuple[Answer, Answer]]) -> str:
    ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]
    slow, fast = (median(run["seconds"] for run in side) for side in zip(*pairs, strict=True))
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{slow:.3f} s | {fast:.3f} s | {median(ratios):.2f}x{spread}"


def import_time() -> None:
    code = (
        "import time, torch; t = time.time(); from dalle2_unet import Unet, Decoder; print(time.time() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"\nImporting Unet and Decoder after torch: {median(times):.2f} s.")


def growth(device: str) -> None:
    def measure(work: str, **sizes: int) -> dict[str, float]:
        sizes |= {"steps": 2} if work == "decoder_sampling" else {}
        with worker(sys.executable, ["ours"], work, device, **sizes) as (us,):
            return [us() for _ in range(3 if work.endswith("step") else 1)][-1]

    print("| Work | At | Time | Peak memory |\n" + "|---" * 4 + "|")
    usual = {work: measure(work) for work in TIMINGS}
    for work, sizes in LARGER:
        large = measure(work, **sizes)
        seconds, memory = (large[key] / usual[work][key] for key in ("seconds", "bytes"))
        at = ", ".join(f"{name} {size}" for name, size in sizes.items())
        print(f"| {work} | {at} | {seconds:.1f}x | {memory:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    table = parser.add_mutually_exclusive_group(required=True)
    table.add_argument("--predecessor", metavar="PYTHON", help="a Python that has dalle2-pytorch 1.15.6")
    table.add_argument("--checkout", type=Path, metavar="FOLDER", help="a clone at another commit")
    table.add_argument("--growth", action="store_true")
    table.add_argument("--diffusers", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=TIMINGS, nargs="+", default=list(TIMINGS), help="of the comparison")
    parser.add_argument("--short", action="store_true", help="fewer rounds, and no count of operations")
    options = parser.parse_args()
    if options.growth:
        growth(options.device)
    elif options.checkout:
        if not any(options.checkout.glob("packages/*/src")):
            sys.exit(f"{options.checkout} has no packages/*/src. Give the root of a clone.")
        compare(sys.executable, "ours", options.checkout, options.only, options.device, options.short)
    elif options.diffusers:
        compare(sys.executable, "diffusers", ROOT, ["prior_sampling"], options.device, options.short)
    else:
        compare(options.predecessor, "predecessor", ROOT, options.only, options.device, options.short)
        if not options.short:
            import_time()


if __name__ == "__main__":
    main()
