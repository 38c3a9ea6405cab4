"""Memory of reading Parquet files that hold their images: `python -m benchmarks.parquet`."""

import argparse
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dalle2_data import open_source

from .data import encoded

ROWS, IMAGE_BYTES, BATCH_SIZE = 2500, 50_000, 64
# The files and the rows in a row group, at `scale` times the data.
LAYOUTS = {
    "files with row groups of 100": lambda scale: (scale, 100),
    "one file with one row group": lambda scale: (1, scale * ROWS),
}


def write(folder: Path, rows: int, files: int, group_size: int) -> None:
    """A decoder ignores what follows a JPEG, so noise gives a small one the size of a photograph."""
    image, random, each = encoded(64, "jpeg"), np.random.default_rng(0), rows // files
    for number in range(files):
        images = [{"bytes": image + random.bytes(IMAGE_BYTES), "path": None} for _ in range(each)]
        table = pa.table({"image": images, "text": [f"picture number {row}" for row in range(each)]})
        pq.write_table(table, folder / f"train-{number:05d}.parquet", row_group_size=group_size)


def measure(folder: str) -> float:
    """The peak resident memory of this process after one shuffled epoch, in MiB. Linux only."""
    stream = open_source(folder).stream(BATCH_SIZE, image_size=16)
    for _ in islice(stream, stream.batches_per_epoch):
        pass
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    if folder := parser.parse_args().measure:
        print(measure(folder))
        return
    for name, layout in LAYOUTS.items():
        peaks = []
        for scale in 1, 10:
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch), scale * ROWS, *layout(scale))
                command = [sys.executable, "-m", "benchmarks.parquet", "--measure", scratch]
                peaks.append(float(subprocess.check_output(command)))
        small, large = peaks
        print(f"{name}: {small:.0f} MiB, and {large:.0f} at ten times the data, {large / small - 1:+.1%}")


if __name__ == "__main__":
    main()
