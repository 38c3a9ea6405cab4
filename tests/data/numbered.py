"""Data in which every picture, caption and embedding spells out its sample's number."""

import io
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image


def encoded_image(number, size=(8, 8)):
    encoded = io.BytesIO()
    Image.new("RGB", size, (number % 256, number // 256, 7)).save(encoded, "PNG")
    return encoded.getvalue()


def embeddings(numbers, mark=1, width=4, dtype=np.float32):
    """Image embeddings have the mark 1, and text embeddings 2."""
    rows = np.full((len(numbers), width), mark, dtype)
    rows[:, 0] = numbers
    return rows


def npy(array):
    encoded = io.BytesIO()
    np.save(encoded, array)
    return encoded.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def members(keys, **fields):
    """The files of the samples {key: number}. Each extra field is a function of the number."""
    fields = {"png": encoded_image, "txt": lambda number: f"sample {number}".encode(), **fields}
    return {f"{key}.{name}": make(n) for key, n in keys.items() for name, make in fields.items() if make}


def write_folder(folder, count):
    return write_files(folder, members({f"{number:04d}": number for number in range(count)}))


def write_tar(path, files, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_shards(folder, sizes, **fields):
    """As img2dataset does: shard N has keys that start with N, in any order. Returns all the numbers."""
    numbers = []
    for shard, size in enumerate(sizes):
        rows = np.random.default_rng(shard).permutation(size).tolist()
        keys = {f"{shard:05d}{row:04d}": 100 * shard + row for row in rows}
        write_tar(folder / f"{shard:05d}.tar", members(keys, **fields))
        numbers += keys.values()
    return sorted(numbers)


def write_shard_arrays(folder, sizes, mark=1):
    """As embedding-dataset-reordering does, with names that are not padded like those of the shards."""
    arrays = {n: embeddings(range(100 * n, 100 * n + size), mark) for n, size in enumerate(sizes)}
    return write_files(folder, {f"img_emb_{n}.npy": npy(array) for n, array in arrays.items()})


def write_retrieval(folder, files, key=str):
    """As clip-retrieval does; `files` lists the numbers in each file."""
    (folder / "metadata").mkdir(parents=True)
    for n, numbers in enumerate(files):
        arrays = {"img_emb": embeddings(numbers, 1), "text_emb": embeddings(numbers, 2)}
        write_files(folder, {f"{kind}/{kind}_{n}.npy": npy(array) for kind, array in arrays.items()})
        columns = {"image_path": list(map(key, numbers)), "caption": [f"sample {i}" for i in numbers]}
        table = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
        pq.write_table(table, folder / "metadata" / f"metadata_{n}.parquet")
    return folder


def spelled(images):
    pixels = (images[:, :, 0, 0] * 255).round().long()
    return (pixels[:, 0] + 256 * pixels[:, 1]).tolist()


def embed(batch):
    numbers = spelled(batch.images)
    return torch.tensor(embeddings(numbers, 1)), torch.tensor(embeddings(numbers, 2))


def numbers_of(batches):
    """The samples' numbers, after checking that all the parts of each sample agree."""
    numbers = []
    for batch in batches:
        readings = [] if batch.images is None else [spelled(batch.images)]
        readings += [[int(caption.split()[-1]) for caption in batch.captions]] if batch.captions else []
        for mark, stored in enumerate([batch.image_embed, batch.text_embed], 1):
            if stored is not None:
                assert stored.dtype == torch.float32 and (stored[:, 1] == mark).all()
                readings.append(stored[:, 0].long().tolist())
        assert all(reading == readings[0] for reading in readings)
        numbers += readings[0]
    return numbers


def scanned(source, **options):
    return numbers_of(source.scan(16, image_size=4 if source.has_images else None, **options))


def take(stream, count):
    return list(islice(stream, count))
