"""Small data of each kind."""

import io
import tarfile

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (40, 50, 230)}


def sample(number, size=16):
    colour = list(COLOURS)[number % 3]
    noise = np.random.default_rng(number).integers(-25, 25, (size, size, 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8)), colour


def write_pictures(folder, count, size=16, captions=True):
    """With `captions="folders"`, each picture lies in a folder named for its colour."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        picture, colour = sample(number, size)
        path = folder / (colour if captions == "folders" else "") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
        if captions is True:
            path.with_suffix(".txt").write_text(f"a {colour} field")
    return folder


def vectors(count, width, seed):
    rows = np.random.default_rng(seed).normal(size=(count, width))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def write_shards(folder, shards=2, size=6, captions=True, inside=False, beside=False, width=12):
    """Keys have one digit for the shard and two for the row; `beside` names a folder for the `.npy` files."""
    folder.mkdir(parents=True)
    for shard in range(shards):
        images, texts = vectors(size, width, shard), vectors(size, width, 100 + shard)
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for row in range(size):
                picture, colour = sample(shard * size + row)
                members = {"png": lambda file, picture=picture: picture.save(file, "PNG")}
                if captions:
                    members["txt"] = lambda file, colour=colour: file.write(f"a {colour} field".encode())
                if inside:
                    members["npy"] = lambda file, array=images[row]: np.save(file, array)
                for suffix, write in members.items():
                    write(file := io.BytesIO())
                    entry = tarfile.TarInfo(f"{shard}{row:02d}.{suffix}")
                    entry.size = file.tell()
                    tar.addfile(entry, io.BytesIO(file.getvalue()))
        for kind, array in (("img_emb", images), ("text_emb", texts)) if beside else ():
            (beside / kind).mkdir(parents=True, exist_ok=True)
            np.save(beside / kind / f"{kind}_{shard}.npy", array)
    return folder
