import io
import json

import pyarrow.parquet as pq
import pytest
import webdataset as wds
from PIL import Image

from dalle2_data import open_source, write_shards
from dalle2_train.cli.check import pack
from diffusion_core import CheckpointError, InputError

from . import numbered
from .numbered import encoded_image, scanned, write_files, write_folder


def saved_as(kind, number):
    content = io.BytesIO()
    Image.open(io.BytesIO(encoded_image(number))).save(content, kind)
    return content.getvalue()


def test_packed_shards_read_with_plain_webdataset_and_with_ours(tmp_path, capsys):
    others = {"a.v1.bmp": saved_as("BMP", 20), "a.v1.txt": "sample 20", "0003.png": b"junk"}
    pack(str(write_files(write_folder(tmp_path / "data", 10), others)), tmp_path / "out", shard_size=4)
    printed = capsys.readouterr().out
    assert "0003.png: is not a JPEG" in printed and "Wrote 10 samples" in printed
    expected = [0, 1, 2, 4, 5, 6, 7, 8, 9, 20]
    source = open_source(tmp_path / "out")
    assert sorted(scanned(source)) == expected != scanned(source) and source.problems == []

    plain = wds.WebDataset(f"{tmp_path}/out/{{00000..00002}}.tar", shardshuffle=False).decode("pil")
    samples = list(plain.to_tuple("__key__", "png", "txt", "json"))
    assert all(
        text == record["caption"] == f"sample {im.getpixel((0, 0))[0]}" for _, im, text, record in samples
    )
    tables = [pq.read_table(tmp_path / f"out/0000{n}.parquet") for n in range(3)]
    assert [key for table in tables for key in table["key"].to_pylist()] == [key for key, *_ in samples]
    stats = [json.loads((tmp_path / f"out/0000{n}_stats.json").read_text()) for n in range(3)]
    assert [each["count"] for each in stats] == [4, 4, 3] and sum(each["successes"] for each in stats) == 10


def test_the_original_bytes_are_kept_under_the_extension_of_their_format(tmp_path):
    files = {"a.jpeg": saved_as("JPEG", 1), "b.png": saved_as("WEBP", 2), "c.png": encoded_image(3)}
    write_shards(open_source(write_files(tmp_path / "data", files)), tmp_path / "out")
    samples = wds.WebDataset(str(tmp_path / "out/00000.tar"), shardshuffle=False)
    stored = {
        name: sample[name] for sample in samples for name in sample.keys() & {"jpg", "webp", "png", "txt"}
    }
    assert stored == dict(zip(["jpg", "webp", "png"], files.values(), strict=True))


def test_the_fingerprint_follows_the_content(tmp_path):
    def packed(name, numbers):
        write_shards(
            open_source([Image.open(io.BytesIO(encoded_image(n))) for n in numbers]), tmp_path / name
        )
        return open_source(tmp_path / name).fingerprint

    assert packed("a", [1, 2]) == packed("b", [1, 2]) != packed("c", [1, 3])


def test_embeddings_are_packed_with_their_images(tmp_path):
    numbers = numbered.write_shards(tmp_path / "data", [5, 3])
    numbered.write_shard_arrays(tmp_path / "data/img_emb", [5, 3])
    write_shards(open_source(tmp_path / "data"), tmp_path / "out")
    source = open_source(tmp_path / "out")
    assert source.has_image_embed and sorted(scanned(source)) == numbers


def test_a_failure_leaves_nothing_and_nothing_is_overwritten(tmp_path):
    data = write_folder(tmp_path / "data", 10)
    for out in data, data / "0001.png":
        with pytest.raises(InputError, match="already holds something"):
            pack(str(data), out)
    with pytest.raises(InputError, match="shard size is 0"):
        pack(str(data), tmp_path / "out", shard_size=0)
    write_files(data, {f"000{n}.png": b"" for n in range(5)})
    with pytest.raises(InputError, match="unusable"):
        pack(str(data), tmp_path / "out", shard_size=2)
    assert list(tmp_path.iterdir()) == [data]
    (tmp_path / "out").mkdir()
    pack(str(data), tmp_path / "out", shard_size=1, sets=["data.max_bad_share=0.6"])
    assert sorted(scanned(open_source(tmp_path / "out"))) == [5, 6, 7, 8, 9]


def test_a_newer_format_is_refused(tmp_path):
    write_shards(open_source(write_folder(tmp_path / "data", 2)), tmp_path / "out")
    path = tmp_path / "out/00000_stats.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        open_source(tmp_path / "out")
