"""Speed and memory of dalle2_data: `python -m benchmarks.data speed|workers|memory|folder`."""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from dalle2_data import create_image_embedding_dataloader, get_reader, make_splits, open_source
from dalle2_data.files.images import Frame, load_pixels
from dalle2_data.stats import collect_stats

BATCH_SIZE, SIDE = 64, 64


def encoded(side: int, extension: str, seed: int = 0) -> bytes:
    """A smooth random picture, which compresses about as a photograph does."""
    coarse = np.random.default_rng(seed).integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((side, side)).save(file, extension, quality=90)
    return file.getvalue()


def write_shards(folder: Path, shards: int, samples: int, side: int) -> str:
    """As img2dataset does, statistics included."""
    folder.mkdir()
    images = [encoded(side, "jpeg", seed) for seed in range(16)]
    for shard in range(shards):
        with webdataset.TarWriter(str(folder / f"{shard:05d}.tar")) as tar:
            for row in range(samples):
                sample = {"jpg": images[row % 16], "txt": f"picture number {row}", "json": {"row": row}}
                tar.write({"__key__": f"{shard:05d}{row:04d}", **sample})
        (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"successes": samples}))
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"


def write_stored(folder: Path, files: int, rows: int) -> str:
    for name in "img_emb", "metadata":
        (folder / name).mkdir(parents=True)
    for n in range(files):
        np.save(folder / f"img_emb/img_emb_{n}.npy", np.ones((rows, 512), np.float16))
        table = pa.table({"caption": [f"a caption of usual length for row {row}" for row in range(rows)]})
        pq.write_table(table, folder / f"metadata/metadata_{n}.parquet")
    return str(folder)


def prepare(data: bytes) -> torch.Tensor:
    return torch.from_numpy(load_pixels(data, Frame(3, SIDE, SIDE))) / 255


def plain_pass(urls: str, workers: int) -> int:
    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).to_tuple("jpg", "txt")
    batches = samples.map_tuple(prepare, bytes.decode).batched(BATCH_SIZE)
    return sum(len(images) for images, _ in DataLoader(batches, batch_size=None, num_workers=workers))


def our_pass(urls: str, workers: int) -> int:
    stream = open_source(urls).stream(BATCH_SIZE, image_size=SIDE, workers=workers)
    return sum(map(len, islice(stream, stream.batches_per_epoch)))


def speed(scratch: Path) -> None:
    """Opening and one shuffled epoch of 256-pixel JPEGs, with one decoding function for both."""
    urls = write_shards(scratch / "shards", 4, 512, 256)
    for workers in 0, 2:
        rates: dict[str, list[float]] = {"plain": [], "ours": []}
        for _ in range(9):
            for name, one_pass in ("plain", plain_pass), ("ours", our_pass):
                start = time.perf_counter()
                rates[name].append(one_pass(urls, workers) / (time.perf_counter() - start))
        plain, ours = (statistics.median(rates[name]) for name in ("plain", "ours"))
        print(f"{workers} workers: webdataset {plain:.0f}, ours {ours:.0f} samples/s, {ours / plain:.2f}x")


def plain_loader(urls: str, workers: int) -> Iterable[object]:
    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).to_tuple("jpg", "txt")
    decoded = samples.map_tuple(partial(load_pixels, frame=Frame(3, 256, 256)), bytes.decode)
    return webdataset.WebLoader(decoded.batched(BATCH_SIZE), batch_size=None, num_workers=workers)


def our_loader(urls: str, workers: int) -> Iterable[object]:
    """The meta device stands in for a GPU, which turns the bytes into floats at no cost to the host."""
    return open_source(urls).stream(
        BATCH_SIZE, image_size=256, workers=workers, processes=True, device="meta"
    )


def workers(scratch: Path) -> None:
    """From opening to the last batch of one shuffled epoch of 256-pixel JPEGs, as bytes and at that size."""
    shards, samples = 16, 256
    urls = write_shards(scratch / "shards", shards, samples, 256)
    loaders = {"webdataset's `WebLoader`": plain_loader, "`stream`": our_loader}
    rates: dict[tuple[str, int], list[float]] = {(name, count): [] for name in loaders for count in (1, 2)}
    next(iter(our_loader(urls, 1)))  # The first use of the meta device imports much of torch.
    for _ in range(3):
        for (name, count), measured in rates.items():
            start = time.perf_counter()
            batches = islice(loaders[name](urls, count), shards * samples // BATCH_SIZE)
            end = max(time.perf_counter() for _ in batches)
            measured.append(shards * samples / (end - start))
    print("| Loader | One worker, samples/s | Two workers | Gain |\n|---|---|---|---|")
    for name in loaders:
        one, two = (statistics.median(rates[name, count]) for count in (1, 2))
        print(f"| {name} | {one:,.0f} | {two:,.0f} | {two / one:.2f}x |")


def made_unique(sample: dict) -> tuple[bytes, bytes]:
    """Equal images would be copied only once. A decoder ignores what follows the end of a JPEG."""
    return sample["jpg"] + sample["__key__"].encode() * 1000, sample["txt"]


def epoch_of(reader: str, data: str) -> Iterable[object]:
    if reader == "make_splits":
        return make_splits(True, 256, 1e12, 1, 0, get_reader(True, f"{data}/img_emb", f"{data}/metadata"))[0]
    if reader == "dataloader":
        return create_image_embedding_dataloader(data, 0, BATCH_SIZE, shuffle_num=1000)
    if reader == "pipeline":
        source = open_source(webdataset.WebDataset(data, shardshuffle=False).map(made_unique))
    else:
        source = open_source(data)
    stream = source.stream(256, image_size=16 if source.has_images else None)
    return islice(stream, stream.batches_per_epoch)


def memory(scratch: Path) -> None:
    """The peak resident memory of a fresh process that reads one epoch."""
    shards = [write_shards(scratch / f"shards{n}", n, 250, 16) for n in (8, 80)]
    stored = [write_stored(scratch / f"stored{n}", n, 8192) for n in (6, 60)]
    command = [sys.executable, "-m", "benchmarks.data", "memory", "--measure"]
    cases = {
        "shards": shards,
        "dataloader": shards,
        "pipeline": shards,
        "stored": stored,
        "make_splits": stored,
    }
    processes = {
        reader: [subprocess.Popen([*command, reader, data], stdout=subprocess.PIPE) for data in sizes]
        for reader, sizes in cases.items()
    }
    for reader, pair in processes.items():
        small, large = (float(process.communicate()[0]) for process in pair)
        print(f"{reader}: {small:.0f} MiB, and {large:.0f} at ten times the data, {large / small - 1:+.1%}")


def folder(scratch: Path) -> None:
    """From opening 250,000 pictures and their caption files to the first batch."""
    image = encoded(32, "png")
    for number in range(250_000):
        (scratch / f"{number}.png").write_bytes(image)
        (scratch / f"{number}.txt").write_text(f"picture number {number}")
    start, start_cpu = time.perf_counter(), time.process_time()
    source = open_source(scratch)
    collect_stats(source)
    next(iter(source.split(1000)[0].stream(BATCH_SIZE, image_size=32)))
    print(
        f"500,000 files: {time.perf_counter() - start:.1f} s, {time.process_time() - start_cpu:.1f} s of CPU"
    )


def main() -> None:
    benchmarks = {"speed": speed, "workers": workers, "memory": memory, "folder": folder}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        for _ in epoch_of(*arguments.measure):
            pass
        # Linux only. getrusage would report the parent's peak too.
        print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024)
        return
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.benchmark](Path(scratch))


if __name__ == "__main__":
    main()
