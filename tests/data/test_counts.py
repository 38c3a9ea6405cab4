"""Shards without statistics are read once to be counted."""

import os
from collections import Counter

import pytest

from dalle2_data import open_source
from dalle2_data.shards import store
from dalle2_data.shards.counts import counting

from . import numbered
from .servers import web_server


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """How often each shard has been opened."""
    counts, real = Counter(), store.Tar

    def spy(url, **options):
        counts[int(url[-9:-4])] += 1
        return real(url, **options)

    monkeypatch.setattr(store, "Tar", spy)
    monkeypatch.setenv("DALLE2_CACHE", str(tmp_path / "cache"))
    return counts


def settled(folder, sizes=(3, 4, 5, 6), **fields):
    numbered.write_shards(folder, sizes, **fields)
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    return folder


def test_counts_are_remembered_until_a_shard_or_an_option_changes(tmp_path, reads):
    data = settled(tmp_path / "data")
    first = open_source(data)
    assert sorted(reads) == [0, 1, 2, 3]
    reads.clear()
    again = open_source(data)
    assert (again.fingerprint, str(again), [*reads]) == (first.fingerprint, str(first), [0])

    # The same size and the same date, as after a copy that keeps dates.
    os.utime(
        numbered.write_tar(data / "00002.tar", numbered.members({"a": 1, "b": 2, "c": 3, "d": 4, "e": 5})),
        (1e9, 1e9),
    )
    assert open_source(data).fingerprint != first.fingerprint and sorted(reads) == [0, 2]
    open_source(data, rules=1)
    assert sorted(reads) == [0, 1, 2, 3]


def test_counts_of_several_captions_are_remembered_apart(tmp_path, reads):
    data = settled(tmp_path / "data", txt=lambda number: f"one {number}\ntwo {number}".encode())
    assert [open_source(data, caption_lines=lines).count for lines in ("each", "first")] == [36, 18]
    reads.clear()
    assert [open_source(data, caption_lines=lines).count for lines in ("each", "first")] == [36, 18]
    assert [*reads] == [0]


def test_remote_shards_are_not_fetched_again_unless_they_change(tmp_path, reads):
    with web_server(settled(tmp_path / "data")) as url:
        first = open_source(url + "/{00000..00003}.tar")
        reads.clear()
        assert open_source(url + "/{00000..00003}.tar").fingerprint == first.fingerprint and [*reads] == [0]
        numbered.write_tar(tmp_path / "data/00003.tar", numbered.members({"a": 1}))
        assert open_source(url + "/{00000..00003}.tar").count == 13


def test_damage_is_named_each_time_and_a_bad_cache_does_no_harm(tmp_path, reads, monkeypatch):
    data = settled(tmp_path / "data")
    os.truncate(data / "00002.tar", 4000)
    os.utime(data / "00002.tar", (1e9, 1e9))
    first = open_source(data)
    (file,) = (tmp_path / "cache").glob("shards/*/*")
    file.write_bytes(file.read_bytes()[:-20] + b"\xff\n[]\n")
    for cache in tmp_path / "cache", file:
        monkeypatch.setenv("DALLE2_CACHE", str(cache))
        again = open_source(data)
        assert again.fingerprint == first.fingerprint and again.problems == first.problems != []


def test_ranks_divide_the_shards_even_where_nothing_can_be_remembered(tmp_path, reads):
    pipe, shares = f"pipe:cat {settled(tmp_path / 'data')}/{{00000..00003}}.tar", []
    alone = open_source(pipe)
    with counting(lambda work: shares.extend(work(0, 2)) or shares):
        open_source(pipe)
    reads.clear()
    with counting(lambda work: shares + work(1, 2)):
        assert open_source(pipe).fingerprint == alone.fingerprint
    assert reads == {0: 1, 1: 1, 3: 1}  # The first shard shows what kind of data it is.
