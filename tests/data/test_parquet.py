import json
import re
import shutil
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

from dalle2_data import open_source, write_shards
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_data.parquet import store
from diffusion_core import InputError

from ..core.hub_server import Handler, local_hub
from .numbered import embed, encoded_image, numbers_of, scanned, take
from .servers import web_server


def pictures(numbers):
    return [{"bytes": encoded_image(n), "path": None} for n in numbers]


def write(path, numbers, features=None, **columns):
    """Row groups of four rows. A column that is None is left out."""
    columns = {"image": pictures(numbers), "text": [f"sample {n}" for n in numbers], **columns}
    table = pa.table({name: cells for name, cells in columns.items() if cells is not None})
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=4)
    return path


@pytest.fixture
def hub(tmp_path):
    write(tmp_path / "set/data/train-00000-of-00002-1a2b.parquet", range(20))
    write(tmp_path / "set/data/train-00001-of-00002-3c4d.parquet", range(20, 40))
    write(tmp_path / "set/data/test-00000-of-00001-5e6f.parquet", range(40, 44))
    (tmp_path / "set/banner.png").write_bytes(encoded_image(900))
    return tmp_path / "set"


def test_every_way_to_name_the_files(hub):
    memory = f"memory://{hub.parent.name}"
    fsspec.filesystem("memory").put(str(hub), memory, recursive=True)
    names = sorted((hub / "data").glob("train*"))
    forms = [hub, hub / "data", f"{hub}/data/*.parquet", f"{hub}/data/train-*", names, memory]
    with web_server(hub) as address:
        sources = [open_source(data) for data in (*forms, [f"{address}/data/{n.name}" for n in names])]
        assert all(scanned(source) == list(range(40)) for source in sources)
    assert len({source.fingerprint for source in sources}) == 1
    assert str(sources[0]).startswith(
        "40 pictures in 2 Parquet files, with captions from the column 'text', without the test"
    )
    assert scanned(open_source(hub, split="test")) == list(range(40, 44))
    assert scanned(open_source(names[1])) == list(range(20, 40))
    fsspec.filesystem("memory").rm(memory, recursive=True)


def test_a_data_set_on_the_hub_is_read_through_the_real_client(hub, tmp_path, monkeypatch):
    def entry(path):
        kind, name = "file" if path.is_file() else "directory", path.relative_to(hub).as_posix()
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0" * 40}

    class DataSets(Handler):
        def do_GET(self):
            address = urlsplit(self.path)
            route, name = re.search(r"me/dogs(?:/([\w-]+)/main/?(.*))?", unquote(address.path)).groups()
            if route == "resolve":
                start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                return self.answer(206, (hub / name).read_bytes()[start : last + 1])
            if route == "paths-info":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                found = [entry(hub / path) for path in asked if (hub / path).exists()]
            elif route == "tree" and not (hub / name).is_dir():
                return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            elif route == "tree":
                is_deep = "recursive=true" in address.query.lower()
                found = list(map(entry, (hub / name).glob("**/*" if is_deep else "*")))
            else:
                found = {"id": "me/dogs", "sha": "0" * 40}
            return self.answer(200, json.dumps(found).encode())

        do_POST = do_GET

    with local_hub(monkeypatch, tmp_path / "cache") as server:
        server.RequestHandlerClass = DataSets
        monkeypatch.setattr(HfFileSystem, "cachable", False)
        source = open_source("hf://datasets/me/dogs")
        assert scanned(source) == list(range(40)) and source.fingerprint == open_source(hub).fingerprint
        assert scanned(open_source("hf://datasets/me/dogs/data/test-*")) == list(range(40, 44))


def test_an_epoch_is_shuffled_across_row_groups_reads_each_once_and_resumes(hub, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 1000)
    source, read, rows_of = open_source(hub), [], store.rows_of
    monkeypatch.setattr(store, "rows_of", lambda *given: read.extend(given[2]) or rows_of(*given))
    stream = source.stream(8, image_size=4, seed=1, workers=2)
    first, state = numbers_of(take(stream, 2)), stream.state_dict()
    rest = numbers_of(take(stream, 3))
    assert sorted(first + rest) == list(range(40)) and len({n // 4 for n in first[:8]}) > 3
    assert len(source._store.part_sizes) > 2 and len(read) == 10
    resumed = open_source(shutil.copytree(hub, hub.with_name("moved"))).stream(8, image_size=4, seed=1)
    resumed.load_state_dict(state)
    assert numbers_of(take(resumed, 3)) == rest


def test_embedding_packing_and_changed_data(hub, tmp_path):
    source = open_source(hub)
    write_embeddings(source, tmp_path / "stored", embed, image_size=4, clip_identity="clip")
    assert scanned(source, embeddings=tmp_path / "stored") == list(range(40))
    write_shards(source, tmp_path / "shards")
    assert sorted(scanned(open_source(tmp_path / "shards"))) == list(range(40))
    write(next((hub / "data").glob("train*")), range(50, 70))
    assert open_source(hub).fingerprint != source.fingerprint


def test_sorted_classes_are_named_and_all_reach_both_sides_of_a_split(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["tabby_cat", "dog"]}}
    path = write(tmp_path / "a.parquet", range(40), features, text=None, label=[0] * 20 + [1] * 19 + [-1])
    rest, held = (source := open_source(path)).split(10)
    assert [set(next(part.scan(64)).captions) for part in (rest, held)] == [{"tabby cat", "dog"}] * 2
    assert source.problems == ["a.parquet: row 39: has no caption"]


def test_numbers_without_names_are_no_captions(tmp_path):
    source = open_source(path := write(tmp_path / "a.parquet", range(2), text=None, label=[3, 7]))
    assert not source.has_captions and "the column 'label': is not used" in source.problems[0]
    assert next(open_source(path, caption_column="label").scan(2)).captions == ["3", "7"]


def test_lists_of_captions_and_a_column_of_splits(tmp_path):
    texts = [[f"view {view} of {n}" for view in range(3)] for n in range(12)]
    path = write(tmp_path / "test/0.parquet", range(12), text=texts, split=["train"] * 10 + ["val", "test"])
    rest, held = map(scanned, open_source(tmp_path).split(4))
    assert sorted(rest + held) == sorted([*range(10)] * 3) and len(held) == 6 and not set(rest) & set(held)
    assert scanned(open_source(path, split="validation")) == [10] * 3


def test_img2datasets_failed_downloads_are_no_samples(tmp_path):
    status = ["failed_to_download"] * 5 + ["success"] * 3
    jpg = [None] * 5 + [encoded_image(n) for n in range(5, 8)]
    columns = {"image": None, "jpg": jpg, "status": status, "error_message": [""] * 8}
    source = open_source(write(tmp_path / "00000.parquet", range(8), **columns))
    assert scanned(source) == [5, 6, 7] and source.problems == []


def test_several_columns_of_pictures_or_text(tmp_path):
    path, spare = tmp_path / "a.parquet", pictures([900] * 2)
    assert scanned(open_source(write(path, [0, 1], conditioning_image=spare))) == [0, 1]
    texts = {"text": None, "en": ["a dog 0", "a dog 1"], "de": ["ein Hund"] * 2}
    write(path, [0, 1], image=None, day=pictures([0, 1]), night=spare, **texts)
    for options, flag in ({}, "--image-column"), ({"image_column": "day"}, "--caption-column"):
        with pytest.raises(InputError, match=flag):
            open_source(path, **options)
    assert scanned(open_source(path, image_column="day", caption_column="en")) == [0, 1]


def test_cut_files_other_columns_and_tables_of_addresses_are_named(hub, tmp_path):
    cut = hub / "data/train-00002.parquet"
    cut.write_bytes(write(cut, range(8)).read_bytes()[:-50])
    assert scanned(source := open_source(hub)) == list(range(40))
    assert any(line.startswith("train-00002.parquet: is cut short") for line in source.problems)
    write(cut, range(8), text=None)
    with pytest.raises(InputError, match=r"train-00002\.parquet has other columns"):
        open_source(hub)
    write(tmp_path / "laion/0.parquet", [0], image=None, url=["https://example.org/a.jpg"])
    with pytest.raises(InputError, match="holds no pictures"):
        open_source(f"{tmp_path}/laion/*.parquet")
