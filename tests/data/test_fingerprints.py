"""Runs and embeddings record fingerprints, so a release that changed one would refuse them."""

import pytest

from dalle2_data import open_source

from .numbered import members, write_files, write_retrieval, write_shard_arrays, write_tar

FILES = members({"00": 0, "01": 1}, png=lambda number: b"picture %d" % number)


def shards_with_arrays(folder):
    write_tar(folder / "0.tar", FILES)
    return write_shard_arrays(folder, [2])


def shards_with_statistics(folder):
    write_tar(folder / "0.tar", FILES)
    return write_files(folder, {"0_stats.json": '{"successes": 2}'})


@pytest.mark.parametrize(
    ("write", "fingerprint"),
    [
        (lambda folder: write_files(folder, FILES), "ccdf13db9c721266"),
        (shards_with_arrays, "0f771f4a66a32355"),
        (shards_with_statistics, "cccd4f0db7782982"),
        (lambda folder: write_retrieval(folder, [range(2)]), "0fe391c19a83a175"),
    ],
)
def test_the_same_data_has_the_same_fingerprint_in_every_release(tmp_path, write, fingerprint):
    assert open_source(write(tmp_path)).fingerprint == fingerprint
