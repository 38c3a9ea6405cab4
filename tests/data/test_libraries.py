"""Where webdataset and embedding-reader fall short. If one of these fails, a wrapper of ours can go."""

import io
import pickle

import numpy as np
import pytest
import webdataset as wds
from embedding_reader import EmbeddingReader
from webdataset.tariterators import tar_file_iterator

from dalle2_data import open_source
from dalle2_data.embeddings import files as arrays
from dalle2_data.files.storage import find_in

from .numbered import embeddings, members, npy, scanned, write_files, write_tar
from .test_shards import Marker


def plain(path):
    return wds.WebDataset(str(path), shardshuffle=False)


def test_webdataset_reads_every_byte_and_reports_no_offset_to_resume_from(tmp_path):
    content = write_tar(tmp_path / "a.tar", members({"0": 0}, bin=lambda _: bytes(1 << 20))).read_bytes()

    class Counting(io.BytesIO):
        total = 0

        def read(self, size):
            self.total += size
            return super().read(size)

    file = Counting(content)
    listed = list(tar_file_iterator(file, select_files=lambda name: name.endswith(".txt")))
    assert listed == [{"fname": "0.txt", "data": b"sample 0"}] and file.total > 1 << 20


def test_webdataset_ends_silently_at_a_cut(tmp_path):
    path = write_tar(tmp_path / "a.tar", members({str(n): n for n in range(9)}))
    path.write_bytes(path.read_bytes()[: 6 * 2048])
    assert len(list(plain(path))) == 6
    assert open_source(path).problems == ["a.tar: is cut short or damaged"]


def test_webdataset_cuts_keys_at_the_first_dot(tmp_path):
    path = write_tar(tmp_path / "a.tar", members({"img.v1": 1, "img.v2": 2}))
    assert [sample["__key__"] for sample in plain(path)] == ["img"]
    assert scanned(open_source(path)) == [1, 2]


def test_webdataset_groups_only_neighbours(tmp_path):
    files = sorted(members({"1": 1, "2": 2}).items(), key=lambda file: file[0][2:])
    path = write_tar(tmp_path / "a.tar", files)
    assert not any({"png", "txt"} <= set(sample) for sample in plain(path))
    assert scanned(source := open_source(path)) == [1, 2] and source.has_captions


def test_webdataset_unpickles_when_it_decodes(tmp_path):
    marker = Marker(tmp_path / "unpickled")
    path = write_tar(tmp_path / "a.tar", members({"1": 1}, pkl=lambda _: pickle.dumps(marker)))
    assert scanned(open_source(path)) == [1] and not marker.path.exists()
    list(plain(path).decode())
    assert marker.path.exists()


FIRST, SECOND = embeddings(range(4)), embeddings(range(4, 8))


@pytest.mark.parametrize(
    ("files", "is_read_right"),
    [
        ({"e_0.npy": FIRST, "e_1.npy": SECOND}, True),
        ({"e_9.npy": FIRST, "e_10.npy": SECOND}, False),
        ({"e_0.npy": FIRST.astype(np.float16), "e_1.npy": SECOND}, False),
        ({".partial-0.npy": SECOND, "e_0.npy": FIRST, "e_1.npy": SECOND}, False),
    ],
    ids=["plain", "unpadded names", "mixed dtypes", "a killed write"],
)
def test_embedding_reader_is_used_only_where_it_gives_the_right_rows(
    tmp_path, monkeypatch, files, is_read_right
):
    folder = str(write_files(tmp_path, {name: npy(array) for name, array in files.items()}))
    read_rows, calls = arrays.read_rows, []
    assert (read_rows(EmbeddingReader(folder), 0, 8)[0][:, 0].tolist() == list(range(8))) == is_read_right
    monkeypatch.setattr(arrays, "read_rows", lambda *arguments: calls.append(1) or read_rows(*arguments))
    rows = arrays.ArrayFiles(find_in(folder, "*.npy"), capacity=2).read_all()
    assert rows[:, 0].tolist() == list(range(8)) and rows.dtype == np.float32 and bool(calls) == is_read_right
