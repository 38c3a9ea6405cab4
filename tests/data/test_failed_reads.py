import errno
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dalle2_data import get_reader, open_source
from dalle2_data.embeddings import joins
from dalle2_data.files import storage
from dalle2_data.source import Source
from diffusion_core import InputError

from .numbered import embed, encoded_image, scanned, take, write_folder, write_shards
from .test_embeddings import contents, write


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(storage, "LOCAL_WAITS", (0,))


@pytest.mark.parametrize("rules", [1, 2])
@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_data_that_is_away_stops_the_embedding_and_leaves_no_gap(tmp_path, kind, rules):
    data = tmp_path / "data"
    write_folder(data, 300) if kind == "folder" else write_shards(data, [70, 70])

    def leaving(batch):
        if data.exists():
            data.rename(tmp_path / "away")
        return embed(batch)

    source = open_source(data, rules=rules)
    with pytest.raises(storage.Unavailable, match="no longer there"):
        write(source, tmp_path / "stored", leaving)
    assert not source.problems
    (tmp_path / "away").rename(data)
    assert contents(write(source, tmp_path / "stored")) == contents(
        write(open_source(data), tmp_path / "whole")
    )


def test_a_stream_waits_for_a_file_and_never_replaces_it(tmp_path, monkeypatch):
    source = open_source(write_folder(tmp_path, 8))
    (tmp_path / "0003.png").rename(tmp_path / "away")
    with pytest.raises(storage.Unavailable, match=r"0003\.png"):
        take(source.stream(8, image_size=4), 1)
    monkeypatch.setattr(storage.time, "sleep", lambda _: (tmp_path / "away").rename(tmp_path / "0003.png"))
    assert len(set(take(source.stream(8, image_size=4), 1)[0].keys)) == 8 and not source.problems


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.EACCES])
def test_an_error_of_the_disk_is_no_bad_picture(tmp_path, monkeypatch, code):
    def failing(*arguments, **options):
        raise OSError(code, os.strerror(code))

    source = open_source(write_folder(tmp_path, 4), max_bad_share=1)
    monkeypatch.setattr(storage, "open", failing, raising=False)
    with pytest.raises(InputError, match=os.strerror(code)):
        scanned(source)
    assert not source.problems


def test_a_picture_that_was_half_copied_is_embedded_later(tmp_path):
    source = open_source(write_folder(tmp_path / "data", 8))
    (tmp_path / "data/0003.png").write_bytes(encoded_image(3)[:40])
    folder = write(source, tmp_path / "stored")
    write(source, folder, lambda batch: pytest.fail("nothing has changed"))
    (tmp_path / "data/0003.png").write_bytes(encoded_image(3))
    assert 3 not in scanned(open_source(write(Source(source._store, rules=1), folder)))
    assert scanned(open_source(write(source, folder))) == list(range(8))


def test_a_shard_that_was_cut_for_a_while_is_embedded_later(tmp_path):
    numbers, shard = write_shards(tmp_path / "data", [20]), tmp_path / "data/00000.tar"
    (tmp_path / "data/00000_stats.json").write_text('{"successes": 20}')
    whole = shard.read_bytes()
    shard.write_bytes(whole[: 18 * 2048])
    assert len(scanned(open_source(write(open_source(shard), tmp_path / "stored")))) == 18
    shard.write_bytes(whole)
    assert sorted(scanned(open_source(write(open_source(shard), tmp_path / "stored")))) == numbers


@pytest.mark.parametrize("budget", [0, 1 << 20])
@pytest.mark.parametrize(
    "name", ["img_emb/img_emb_0.npy", "text_emb/text_emb_0.npy", "metadata/metadata_0.parquet"]
)
def test_an_altered_file_is_named_and_embedded_again(tmp_path, monkeypatch, caplog, name, budget):
    monkeypatch.setattr(joins, "EMBEDDING_BUDGET", budget)
    source = open_source(write_folder(tmp_path / "data", 8))
    folder = write(source, tmp_path / "stored")
    sound, content = contents(folder), bytearray((folder / name).read_bytes())
    content[-3 if name.endswith("npy") else content.index(b"0000.png")] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        scanned(open_source(folder))
    if name.endswith("npy"):
        with pytest.raises(InputError, match=name):
            scanned(source, embeddings=folder)
        with pytest.raises(InputError, match=name):
            get_reader(False, folder / "img_emb", txt_url=folder / "text_emb")
    assert contents(write(source, folder)) == sound and name in caplog.text


def test_embeddings_without_checksums_are_kept(tmp_path):
    source = open_source(write_folder(tmp_path / "data", 8))
    folder = write(source, tmp_path / "stored")
    path = folder / "metadata/metadata_0.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    write(source, folder, lambda batch: pytest.fail("nothing has changed"))
    assert scanned(source, embeddings=folder) == list(range(8))


def test_embeddings_follow_the_fit_and_the_clips_filter(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded_image(0, (16, 8)))
    store, seen = open_source(tmp_path)._store, []

    def looking(batch):
        seen.append(batch.images[0, 0])
        return batch.images.flatten(1), None

    write(Source(store, fit="pad"), tmp_path / "stored", looking)
    assert seen[0][:, 0].tolist() == [1, 0, 0, 1]
    with pytest.raises(InputError, match="--fit pad"):
        write(Source(store), tmp_path / "stored")
    Image.fromarray(np.indices((8, 8)).sum(0) % 2 == 0).save(tmp_path / "a.png")
    write(Source(store), tmp_path / "sharp", looking, interpolation="nearest")
    assert seen[1].min() == 1
