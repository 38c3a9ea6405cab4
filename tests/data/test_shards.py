import json
import pickle
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds

from dalle2_data import ImageEmbeddingDataset, open_source
from dalle2_data.files import storage
from dalle2_data.shards import store as shards
from diffusion_core import InputError

from .numbered import (
    embeddings,
    encoded_image,
    members,
    npy,
    numbers_of,
    scanned,
    take,
    write_files,
    write_retrieval,
    write_shard_arrays,
    write_shards,
    write_tar,
)
from .servers import QuietHandler, web_server


@pytest.mark.parametrize("form", ["{}", "{}/*.tar", "{}/{{00000..00002}}.tar", "file://{}/0000?.tar"])
def test_every_way_to_name_shards(tmp_path, form):
    numbers = write_shards(tmp_path, [3, 4, 5])
    source = open_source(form.format(tmp_path))
    assert sorted(scanned(source)) == numbers
    assert str(source) == "12 pictures in 3 shards, with captions"
    assert source.fingerprint == open_source(sorted(tmp_path.iterdir())).fingerprint


def test_a_missing_shard_is_named(tmp_path):
    write_shards(tmp_path, [3])
    with pytest.raises(InputError, match=r"00001\.tar does not exist"):
        open_source(f"{tmp_path}/{{00000..00001}}.tar")
    with pytest.raises(InputError, match=r"Found no \.tar shards"):
        open_source(f"{tmp_path}/x*.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_untidy_members(tmp_path, mode):
    files = members({"./img.v1": 1, "./img.v2": 2, "img": 3, "a dir/猫": 4})
    files |= {
        "5.PNG": encoded_image(5),
        "5.TXT": "sample 5\r\n".encode("utf-16"),
        "._img.png": b"",
        "README": b"",
    }
    files |= {"6.png": encoded_image(6), "6.png.txt": b"sample 6"}
    source = open_source(
        write_tar(tmp_path / "a.tar", dict(sorted(files.items(), key=lambda f: f[0][::-1])), mode)
    )
    assert sorted(scanned(source)) == [1, 2, 3, 4, 5, 6] and source.problems == []


def test_a_header_with_a_negative_size_ends_the_listing(tmp_path):
    path, header = write_tar(tmp_path / "a.tar", members({"0": 0})), tarfile.TarInfo("1.png")
    header.size = -512
    path.write_bytes(path.read_bytes()[:2048] + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    source = open_source(path)
    assert scanned(source) == [0] and source.problems == ["a.tar: is cut short or damaged"]


def test_damage_to_one_of_webdatasets_timestamp_headers_is_named(tmp_path):
    with wds.TarWriter(str(path := tmp_path / "a.tar"), mtime=1.5) as tar:
        for number in range(6):
            tar.write({"__key__": str(number), "png": encoded_image(number)})
    assert scanned(source := open_source(path)) == list(range(6)) and source.problems == []
    content = path.read_bytes()
    path.write_bytes(content[: 4 * 2048] + b"?" + content[4 * 2048 + 1 :])
    assert scanned(source := open_source(path)) == list(range(4))
    assert source.problems == ["a.tar: is cut short or damaged"]


def test_captions_in_json_members(tmp_path):
    write_shards(tmp_path, [3], txt=None, json=lambda n: json.dumps({"caption": f"sample {n}"}).encode())
    assert open_source(tmp_path).has_captions and sorted(scanned(open_source(tmp_path))) == [0, 1, 2]
    assert not open_source(tmp_path, captions="none").has_captions


def test_outside_shards(reference):
    captioned = open_source(reference / "shards/0.tar")
    assert len(next(captioned.scan(9, image_size=8)).captions) == 7
    plain = open_source(f"{reference}/shards/image*.tar")
    assert not plain.has_captions and next(plain.scan(9, image_size=8)).keys.count("123_456") == 2


@pytest.mark.parametrize("extra_bytes", [0, 100, 520, 1024, 1540])
def test_a_cut_tar_is_named_wherever_it_is_cut(tmp_path, extra_bytes):
    path = write_tar(tmp_path / "cut.tar", members({str(n): n for n in range(9)}))
    path.write_bytes(path.read_bytes()[: 6 * 2048 + extra_bytes])
    source = open_source(path)
    assert scanned(source) == list(range(6))
    assert source.problems[0] == "cut.tar: is cut short or damaged"


def test_cut_gzip_and_files_that_are_no_tars_are_named(tmp_path):
    write_shards(tmp_path, [2, 2, 2, 2])
    path = write_tar(tmp_path / "cut.tar", members({str(n): 1000 + n for n in range(90)}), "w:gz")
    write_files(tmp_path, {"cut.tar": path.read_bytes()[:-30], "page.tar": b"<html>" * 200})
    source = open_source(tmp_path)
    assert set(source.problems) == {"cut.tar: is cut short", "page.tar: is not a readable tar file"}
    assert 8 < len(scanned(source)) <= 98
    with pytest.raises(InputError, match="1 of 1 shards are unreadable"):
        open_source(tmp_path / "page.tar")


def test_a_repeated_key_is_left_out(tmp_path):
    files = [*members({str(n): n for n in range(5)}).items(), ("2.png", encoded_image(77))]
    source = open_source(write_tar(tmp_path / "a.tar", files))
    assert scanned(source) == [0, 1, 3, 4]
    assert source.problems == ["a.tar: 2: shares its key with another sample"]


@pytest.fixture
def opened(monkeypatch):
    urls, tar = [], shards.Tar
    monkeypatch.setattr(shards, "Tar", lambda url, **options: urls.append(url) or tar(url, **options))
    return urls


def test_statistics_spare_reading_and_each_rank_opens_its_own_shards(tmp_path, opened):
    write_shards(tmp_path, [4] * 32)
    write_files(tmp_path, {f"{n:05d}_stats.json": '{"count": 9, "successes": 4}' for n in range(32)})
    source = open_source(tmp_path)
    assert source.count == 128 and len(opened) == 1
    assert len(set(numbers_of(take(source.stream(4, image_size=4, rank=1, world_size=4, workers=4), 2)))) == 8
    assert len(opened) == len(set(opened)) <= 1 + 8 + 4 * 3


def test_statistics_that_promise_more_than_the_tar_holds(tmp_path):
    write_shards(tmp_path, [9])
    source = open_source(write_files(tmp_path, {"00000_stats.json": '{"successes": 10}'}))
    assert sorted(scanned(source)) == list(range(9))
    assert source.problems[0] == "00000.tar: does not hold the samples that were counted (9, not 10)"


class Marker:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_are_never_loaded(tmp_path):
    marker = Marker(tmp_path / "unpickled")
    fields = {"pkl": lambda n: pickle.dumps(marker), "pyd": lambda n: pickle.dumps(marker)}
    write_shards(tmp_path, [8], npy=lambda n: npy(embeddings([n])[0] if n else np.array([marker])), **fields)
    assert sorted(scanned(open_source(tmp_path))) == list(range(1, 8))
    assert next(iter(ImageEmbeddingDataset(tmp_path, extra_keys=["pkl"])))[2] == pickle.dumps(marker)
    assert not marker.path.exists()


def test_a_pipe_runs_only_when_written_as_one(tmp_path, monkeypatch):
    numbers = write_shards(tmp_path / "a", [2, 3])
    assert (
        sorted(scanned(open_source(f"pipe:cat {shlex.quote(str(tmp_path))}/a/0000{{0..1}}.tar"))) == numbers
    )
    monkeypatch.chdir(tmp_path)
    name = write_tar(Path("pipe:touch ran.tar"), members({"1": 1}))
    for data in name, "*.tar", "{pipe:touch ran.tar,pipe:touch ran.tar}":
        assert scanned(open_source(data)) == [1]
    assert not Path("ran.tar").exists()


def test_retries_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_WAITS", (0, 0))
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path, [2])
    assert open_source("pipe:echo >> tries; test $(wc -l < tries) -eq 3 && cat 00000.tar").count == 2
    with pytest.raises(InputError, match="exit status 1"):
        open_source("pipe:echo >> failures; false")
    assert Path("failures").read_text() == "\n" * 3


def test_embeddings_inside_samples(tmp_path):
    fields = {
        "npy": lambda n: npy(embeddings([n])[0] * (n != 2)),
        "text_emb.npy": lambda n: npy(embeddings([n], 2)),
    }
    write_shards(tmp_path, [4], **fields)
    source = open_source(tmp_path)
    assert source.has_image_embed and source.has_text_embed and sorted(scanned(source)) == [0, 1, 3]
    write_shards(tmp_path, [4], npy=lambda n: npy(embeddings([n], width=4 + n)[0]))
    with pytest.raises(InputError, match="mixed widths"):
        scanned(open_source(tmp_path))


def test_gaps_in_keys_and_in_reordered_files(tmp_path):
    write_tar(tmp_path / "0001.tar", members({f"0001{n:04d}": n for n in (509, 3, 7, 600, 0)}))
    rows = np.zeros((510, 4))
    rows[[0, 3, 509]] = embeddings([0, 3, 509])
    folder = write_files(tmp_path / "vectors", {"img_emb_0001.npy": npy(rows)})
    for width in None, 4:
        source = open_source(tmp_path, image_embeddings=folder, index_width=width)
        assert scanned(source) == [509, 3, 0] and len(source.problems) == 2
    with pytest.raises(InputError, match="index_width"):
        open_source(tmp_path, image_embeddings=folder, index_width=3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "needs one embedding file numbered 1"),
        (b"", "not a readable .npy file"),
        (npy(embeddings(range(3)))[:-5], "cut short"),
        (npy(embeddings(range(3), width=5)), "mixed widths"),
        (npy(np.asfortranarray(embeddings(range(3)))), "Fortran"),
        (npy(np.arange(3)), "rows of floats"),
        (npy(embeddings(range(2))), "has 2 rows, but"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_embedding_file_is_named(tmp_path, content, message):
    write_shards(tmp_path, [3, 3])
    write_shard_arrays(tmp_path / "text_emb", [3, 3], mark=2)
    path = write_shard_arrays(tmp_path / "img_emb", [3, 3]) / "img_emb_1.npy"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)


def test_rows_in_the_order_of_a_tar_with_gaps_are_refused(tmp_path):
    write_tar(tmp_path / "0.tar", members({f"0{n}": n for n in (0, 2, 3)}))
    with pytest.raises(InputError, match="not at the rows that the keys name"):
        open_source(write_files(tmp_path, {"img_emb_0.npy": npy(embeddings([0, 2, 3]))}))


def test_clip_retrieval_files_are_joined_on_their_keys(tmp_path):
    numbers = write_shards(tmp_path / "shards", [5, 5])
    stored = write_retrieval(
        tmp_path / "stored", [numbers[:4:-1], numbers[4:0:-1]], key=lambda n: f"{n // 100:05d}{n % 100:04d}"
    )
    source = open_source(tmp_path / "shards", image_embeddings=stored / "img_emb")
    assert source.has_text_embed and sorted(scanned(source)) == numbers[1:]
    assert source.problems == ["00000.tar: 000000000: has no embeddings under its name and caption"]
    assert sorted(scanned(open_source(tmp_path / "shards"), embeddings=stored)) == numbers[1:]


def test_a_key_that_repeats_across_shards_never_takes_the_other_row(tmp_path):
    write_tar(tmp_path / "shards/a.tar", members({str(n): n for n in range(8)}))
    write_tar(tmp_path / "shards/b.tar", members({"0": 100}))
    stored = write_retrieval(tmp_path / "stored", [range(8)])
    assert scanned(open_source(tmp_path / "shards"), embeddings=stored) == list(range(8))


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_folders_and_links_in_each_tar_dialect(tmp_path, dialect):
    keys = {f"{'deep/' * 22}写真 {n}": n for n in range(3)} | {"short": 3}
    folder = write_files(tmp_path / "files", members(keys))
    (folder / "link.png").symlink_to("short.png")
    with tarfile.open(tmp_path / "a.tar", "w", format=dialect) as archive:
        archive.add(folder, ".")
    source = open_source(tmp_path / "a.tar")
    assert next(source.scan(9)).keys == list(keys) and scanned(source) == [0, 1, 2, 3]
    assert source.problems == []


@pytest.mark.parametrize("data", ["{pipe:touch ran #://,pipe:touch ran #://}", "{pip*,file://none/*}"])
def test_braces_hide_no_command(tmp_path, monkeypatch, data):
    monkeypatch.chdir(write_files(tmp_path, {"pipe:touch ran #.tar": b""}))
    with pytest.raises(InputError):
        open_source(data)
    assert not Path("ran").exists()


@pytest.mark.parametrize("rest", [bytes(2 << 20), bytes(4096) + b"more"], ids=["zeros", "a hole"])
def test_an_unfinished_download_of_the_full_size_is_named(tmp_path, rest):
    path = write_tar(tmp_path / "a.tar", members({str(n): n for n in range(9)}))
    path.write_bytes(path.read_bytes()[: 6 * 2048] + rest)
    source = open_source(path)
    assert scanned(source) == list(range(6)) and source.problems == ["a.tar: is cut short or damaged"]


def test_an_empty_first_shard_costs_only_its_own_share(tmp_path, monkeypatch):
    monkeypatch.setattr("dalle2_data.problems.ENOUGH_TO_JUDGE", 4)
    numbers = write_shards(tmp_path, [20] * 5)
    write_files(tmp_path, {f"{n:05d}_stats.json": '{"successes": 20}' for n in range(5)} | {"00000.tar": b""})
    source = open_source(tmp_path)
    assert source.has_captions and sorted(scanned(source)) == numbers[20:]
    with pytest.raises(InputError, match=r"unusable.*00000\.tar: does not hold .*0, not 20"):
        scanned(open_source(write_files(tmp_path, {"00001.tar": b""})))


def test_a_server_that_denies_what_it_does_not_have(tmp_path):
    class Denying(QuietHandler):
        def send_error(self, *_):
            super().send_error(403)

    numbers = write_shards(tmp_path, [3])
    with web_server(tmp_path, Denying) as address:
        assert sorted(scanned(open_source(f"{address}/00000.tar"))) == numbers


def test_namesakes_without_captions_never_share_an_embedding(tmp_path):
    write_tar(tmp_path / "shards/a.tar", members({"0": 0, "1": 1}, txt=None))
    write_tar(tmp_path / "shards/b.tar", members({"0": 100}, txt=None))
    write_files(tmp_path / "folder", {"0.png": encoded_image(100), "dog/0.png": encoded_image(0)})
    for data, key in ("shards", str), ("folder", "/mnt/dog/{}.png".format):
        stored = write_retrieval(tmp_path / f"of {data}", [range(2)], key)
        with pytest.raises(InputError, match="both match row 0"):
            scanned(open_source(tmp_path / data), embeddings=stored)


@pytest.mark.parametrize("statistics", ['{"successes": "many"}', '{"successes": Infinity}', "[]", ""])
def test_statistics_that_give_no_count_are_passed_over(tmp_path, statistics):
    numbers = write_shards(tmp_path, [3])
    assert sorted(scanned(open_source(write_files(tmp_path, {"00000_stats.json": statistics})))) == numbers


def test_a_member_is_never_taken_for_the_image(tmp_path):
    write_shards(tmp_path, [3], picture=lambda n: b"a note")
    assert sorted(scanned(open_source(tmp_path))) == [0, 1, 2]
