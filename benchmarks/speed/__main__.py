"""Speed and memory beside the predecessor: the same calls in turn, on the same threads, in fp32.

python -m benchmarks.speed --predecessor OLD_VENV/bin/python     the comparison
python -m benchmarks.speed --checkout OTHER_CLONE                ours beside another version of ours
python -m benchmarks.speed --growth                              ours at ten times the batch or pixels
python -m benchmarks.speed --diffusers                           our prior beside PriorTransformer
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

from diffusion_core._kernels import linear

Ask = Callable[[str], dict[str, float]]
# Timed rounds, and rounds before them that warm caches up. The predecessor's sampling is too slow to need it.
ROUNDS = {"prior_sampling": (2, 0), "decoder_sampling": (2, 0), "decoder_step": (15, 3), "prior_step": (9, 2)}
SHORT_ROUNDS = {
    "prior_sampling": (3, 0),
    "decoder_sampling": (2, 0),
    "decoder_step": (9, 2),
    "prior_step": (4, 2),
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
    python: str, library: str, work: str, device: str, checkout: Path | None = None, **sizes: int
) -> Iterator[Ask]:
    command = [python, str(Path(__file__).with_name("work.py")), library, work, device, json.dumps(sizes)]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    sources = {"PYTHONPATH": os.pathsep.join(map(str, checkout.glob("packages/*/src")))} if checkout else {}
    env = os.environ | sources
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True, env=env) as process:

        def ask(request: str) -> dict[str, float]:
            print(request, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit(f"This failed; run it to see why: echo | {subprocess.list2cmdline(command)}")
            return json.loads(answer)

        yield ask


def matmul_rate(device: str) -> float:
    """Operations a second in a large fp32 product, at best, by either of the kernels that we use."""
    a, best = torch.randn(2048, 2048, device=device), float("inf")
    for product in [F.linear, linear] * 10:
        started = time.perf_counter()
        product(a, a)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


def compare(python: str, library: str, works: list[str], device: str) -> None:
    rate = matmul_rate(device)
    print(f"{torch.get_num_threads()} threads on {device}; matrix products reach {rate / 1e9:.0f} GFLOP/s.\n")
    print(
        f"| Work | {library} | Ours | Ratio (range) | Peak memory | Share of that rate |\n" + "|---" * 6 + "|"
    )
    for work in works:
        rounds, warm_up = ROUNDS[work]
        with (
            worker(python, library, work, device) as other,
            worker(sys.executable, "ours", work, device) as us,
        ):
            pairs = [(other("run"), us("run")) for _ in range(warm_up + rounds)][warm_up:]
            operations = us("count")["operations"]
        fast = median(ours["seconds"] for _, ours in pairs)
        print(f"{_row(work, pairs)} {operations / fast / rate:.0%} |", flush=True)


def compare_checkouts(checkout: Path, works: list[str], device: str) -> None:
    """A short comparison, with 10 steps of decoder sampling, to see whether a change cost speed."""
    if not any(checkout.glob("packages/*/src")):
        sys.exit(f"{checkout} has no packages/*/src. Give the root of a clone.")
    print(f"| Work | {checkout} | Ours | Faster by (range) | Peak memory |\n" + "|---" * 5 + "|")
    for work in works:
        rounds, warm_up = SHORT_ROUNDS[work]
        sizes = {"steps": 10} if work == "decoder_sampling" else {}
        with (
            worker(sys.executable, "ours", work, device, checkout, **sizes) as other,
            worker(sys.executable, "ours", work, device, **sizes) as us,
        ):
            pairs = [(other("run"), us("run")) for _ in range(warm_up + rounds)][warm_up:]
        print(_row(work, pairs), flush=True)


def _row(work: str, pairs: list[tuple[dict[str, float], dict[str, float]]]) -> str:
    ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]
    slow, fast = (median(run["seconds"] for run in side) for side in zip(*pairs, strict=True))
    before, after = (run["bytes"] / 2**20 for run in pairs[-1])
    return (
        f"| {work} | {slow:.3f} s | {fast:.3f} s | {median(ratios):.2f}x ({min(ratios):.2f} to "
        f"{max(ratios):.2f}) | {after:.0f} of {before:.0f} MiB, {after / before:.2f}x |"
    )


def import_time() -> None:
    code = (
        "import time, torch; t = time.time(); from dalle2_unet import Unet, Decoder; print(time.time() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"\nImporting Unet and Decoder after torch: {median(times):.2f} s.")


def growth(device: str) -> None:
    def measure(work: str, **sizes: int) -> dict[str, float]:
        sizes |= {"steps": 2} if work == "decoder_sampling" else {}
        with worker(sys.executable, "ours", work, device, **sizes) as us:
            return [us("run") for _ in range(3 if work.endswith("step") else 1)][-1]

    print("| Work | At | Time | Peak memory |\n" + "|---" * 4 + "|")
    usual = {work: measure(work) for work in ROUNDS}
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
    parser.add_argument("--only", choices=ROUNDS, nargs="+", default=list(ROUNDS), help="of the comparison")
    options = parser.parse_args()
    if options.growth:
        growth(options.device)
    elif options.checkout:
        compare_checkouts(options.checkout, options.only, options.device)
    elif options.diffusers:
        compare(sys.executable, "diffusers", ["prior_sampling"], options.device)
    else:
        compare(options.predecessor, "predecessor", options.only, options.device)
        import_time()


if __name__ == "__main__":
    main()
