import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dalle2_data import ImageEmbeddingDataset, get_reader, open_source
from dalle2_data.embeddings import joins
from dalle2_data.embeddings.writing import write_embeddings
from diffusion_core import CheckpointError, InputError

from .numbered import (
    embed,
    embeddings,
    encoded_image,
    members,
    npy,
    numbers_of,
    scanned,
    take,
    write_files,
    write_folder,
    write_retrieval,
    write_shards,
    write_tar,
)


def write(source, folder, embed=embed, identity="clip-a", **options):
    write_embeddings(source, folder, embed, identity, image_size=4, **options)
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_written_embeddings_join_their_folder_and_its_splits(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(joins, "EMBEDDING_BUDGET", budget)
    source = open_source(write_files(write_folder(tmp_path / "data", 300), {"0007.png": b"broken"}))
    told = []
    folder = write(source, tmp_path / "stored", workers=2, progress=lambda *counts: told.append(counts))
    assert told[-1] == (300, 300)
    good = [n for n in range(300) if n != 7]
    rest, held = source.split(20)
    assert sorted(scanned(rest, embeddings=folder) + scanned(held, embeddings=folder)) == good
    batches = take(rest.stream(32, embeddings=folder), 9)
    assert batches[0].images is None and batches[0].text_embed.shape == (32, 4)
    assert 7 not in numbers_of(batches)
    assert len(source.problems) == 1  # The picture is named, and not its gap as well.

    alone = open_source(folder)
    assert scanned(alone) == good and alone.clip_identity == "clip-a"
    assert np.load(folder / "img_emb/img_emb_1.npy").dtype == np.float16
    assert get_reader(True, folder / "img_emb", folder / "metadata").count == 300


def test_embedding_resumes_under_other_ranks_and_gives_the_same_files(tmp_path):
    write_shards(tmp_path / "data", [4, 5, 6, 7, 8])
    source, embedded = open_source(tmp_path / "data"), []

    def failing(batch):
        if len(embedded) == 9 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyboardInterrupt
        embedded.extend(batch.keys)
        return embed(batch)

    with pytest.raises(KeyboardInterrupt):
        write(source, tmp_path / "broken", failing)
    with pytest.raises(InputError, match="2 of its 5"):
        open_source(tmp_path / "broken")
    for rank in 0, 1, 0:
        write(source, tmp_path / "broken", failing, rank=rank, world_size=2)
    assert len(embedded) == len(set(embedded)) == 30
    assert contents(tmp_path / "broken") == contents(write(source, tmp_path / "whole"))


def test_a_prior_needs_no_shards_once_they_are_embedded(tmp_path):
    numbers = write_shards(tmp_path / "data", [4, 5])
    source = open_source(tmp_path / "data")
    folder = write(source, tmp_path / "stored")
    assert sorted(scanned(source, embeddings=folder)) == numbers
    shutil.rmtree(tmp_path / "data")
    assert sorted(numbers_of(source.scan(4, embeddings=folder))) == numbers


def test_no_captions_and_a_shard_of_nothing_but_bad_images(tmp_path):
    write_shards(tmp_path / "data", [1, 8], txt=None, png=lambda n: encoded_image(n) if n else b"")
    folder = write(open_source(tmp_path / "data"), tmp_path / "stored", lambda batch: (embed(batch)[0], None))
    stored = open_source(folder)
    assert sorted(scanned(stored)) == list(range(100, 108))
    assert not stored.has_captions and not stored.has_text_embed


def test_nothing_is_mixed_or_overwritten(tmp_path):
    source = open_source(write_folder(tmp_path / "data", 4))
    folder = write(source, tmp_path / "stored")
    changed = open_source(write_files(tmp_path / "data", {"0001.txt": "another caption"}))
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another CLIP"):
        write(source, folder, identity="clip-b")
    with pytest.raises(InputError, match="holds something else"):
        write(source, tmp_path / "data")
    with pytest.raises(InputError, match="other data"):
        write(changed, folder)
    with pytest.raises(InputError, match="other data"):
        changed.stream(2, embeddings=folder)
    assert contents(tmp_path) == before
    with pytest.raises(InputError, match="not finite"):
        write(source, tmp_path / "nan", lambda batch: (torch.full((len(batch), 2), torch.nan), None))
    (folder / "embeddings.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(CheckpointError, match="format version 2"):
        open_source(folder)


def test_untidy_clip_retrieval_files(tmp_path):
    write_retrieval(tmp_path, [[] if n == 3 else [2 * n, 2 * n + 1] for n in range(12)])
    with_gap = embeddings([10, 11], dtype=np.float64) * [[1], [0]]
    write_files(tmp_path, {"img_emb/img_emb_5.npy": npy(with_gap), "img_emb/._img_emb_5.npy": b""})
    (tmp_path / "metadata/metadata_2.parquet").rename(tmp_path / "metadata/metadata_0002.parquet")
    for data in tmp_path, tmp_path / "img_emb":
        assert scanned(open_source(data)) == [n for n in range(24) if n not in (6, 7, 11)]
    with pytest.raises(InputError, match="no pictures"):
        open_source(tmp_path).stream(2, image_size=8)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata/metadata_1.parquet", None, r"img_emb_1\.npy has no partner"),
        ("metadata/metadata_1.parquet", b"junk", "not a readable Parquet file"),
        ("text_emb/text_emb_0.npy", None, r"img_emb_0\.npy has no partner"),
        ("img_emb/img_emb_1.npy", npy(embeddings([])), "has 0 rows, but"),
        ("img_emb/img_emb_1.npy", npy(embeddings([2, 3], width=5)), "mixed widths"),
    ],
    ids=["no metadata", "bad metadata", "no text", "empty", "wide"],
)
def test_files_that_disagree_are_named(tmp_path, name, content, message):
    write_retrieval(tmp_path, [[0, 1], [2, 3], [4, 5]])
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)
    with pytest.raises(InputError, match=message):
        get_reader("text_emb" not in name, tmp_path / "img_emb", tmp_path / "metadata", tmp_path / "text_emb")


def test_a_folder_is_joined_on_paths_from_another_machine(tmp_path):
    names = {0: "cat/1.png", 1: "dog/1.png", 2: "bulldog/1.png"}
    source = open_source(
        write_files(tmp_path / "data", {name: encoded_image(n) for n, name in names.items()}), captions="none"
    )
    stored = write_retrieval(tmp_path / "stored", [[2, 0, 1]], key=lambda n: f"/mnt/pets/{names[n]}")
    assert scanned(source, embeddings=stored) == [2, 0, 1]


def test_folders_that_lie_apart(tmp_path):
    write_retrieval(tmp_path, [[0, 1], [2]])
    images, captions = (
        (tmp_path / "img_emb").rename(tmp_path / "a"),
        (tmp_path / "metadata").rename(tmp_path / "b"),
    )
    with_captions = open_source(images, metadata=captions)
    with_texts = open_source(images, text_embeddings=tmp_path / "text_emb")
    assert with_captions.has_captions and with_texts.has_text_embed
    assert scanned(with_captions) == scanned(with_texts) == [0, 1, 2]
    with pytest.raises(InputError, match="nowhere"):
        open_source(images, metadata=tmp_path / "nowhere")


@pytest.mark.parametrize("keys", [{"b": 1, "a": 0}, {"a": 7, "b": 1}], ids=["reordered", "recaptioned"])
def test_a_shard_packed_anew_beside_its_old_statistics_is_refused(tmp_path, keys):
    data = write_files(tmp_path / "data", {"0_stats.json": '{"successes": 2}'})
    write_tar(data / "0.tar", members({"a": 0, "b": 1}))
    folder = write(open_source(data), tmp_path / "stored")
    assert len(list(ImageEmbeddingDataset(data, folder))) == 2  # It reads no captions to compare.
    write_tar(data / "0.tar", members(keys))
    with pytest.raises(InputError, match="the data has changed"):
        scanned(open_source(data), embeddings=folder)


def test_one_file_without_captions_does_not_drop_those_of_the_others(tmp_path):
    file = write_retrieval(tmp_path, [[0, 1], [2]]) / "metadata/metadata_1.parquet"
    pq.write_table(pq.read_table(file, columns=["image_path"]), file)
    with pytest.raises(InputError, match=r"metadata_1\.parquet has no caption column"):
        open_source(tmp_path)


@pytest.mark.parametrize("content", [b'{"format_version": 1}', b"{", b"\xff\xff\xff"])
def test_a_damaged_manifest_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"embeddings\.json is damaged"):
        open_source(write_files(write_retrieval(tmp_path, [[0]]), {"embeddings.json": content}))


@pytest.mark.parametrize("caption", [None, "", " \n"])
def test_a_stored_row_without_a_caption_is_skipped(tmp_path, caption):
    file = write_retrieval(tmp_path, [range(5)]) / "metadata/metadata_0.parquet"
    pq.write_table(pa.table({"caption": [caption, "a 1", "a 2", "a 3", "a 4"]}), file)
    source = open_source(tmp_path)
    assert scanned(source) == [1, 2, 3, 4] and source.problems == ["img_emb_0.npy, row 0: has no caption"]
