import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dalle2_data import Augmentation, open_source
from dalle2_data.batches import loading
from dalle2_data.batches.order import Order, Share, cut, hold_out
from dalle2_data.stats import collect_stats
from diffusion_core import CheckpointError, ConfigError, InputError

from . import numbered
from .numbered import numbers_of, scanned, take

SIZES = {"few shards": [50, 53], "many shards": [20, 1, 7, 0, 15, 12, 9, 11, 5, 23]}


@pytest.fixture(scope="module", params=["folder", "few shards", "many shards", "embeddings"])
def source(request, tmp_path_factory):
    """103 samples of each kind."""
    folder = tmp_path_factory.mktemp("data")
    if request.param == "folder":
        numbered.write_folder(folder, 103)
    elif request.param == "embeddings":
        numbered.write_retrieval(folder, [range(start, min(start + 9, 103)) for start in range(0, 103, 9)])
    else:
        numbered.write_shards(folder, SIZES[request.param])
        numbered.write_shard_arrays(folder / "img_emb", SIZES[request.param])
        numbered.write_shard_arrays(folder / "text_emb", SIZES[request.param], mark=2)
    return open_source(folder)


def streams(source, batch_size, world_size=1, **options):
    size = 4 if source.has_images else None
    ranks = range(world_size)
    return [
        source.stream(batch_size, image_size=size, rank=r, world_size=world_size, **options) for r in ranks
    ]


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 2), (8, 4)])
def test_each_sample_comes_once_an_epoch_and_the_remainder_changes(source, world_size, workers):
    steps = 103 // (4 * world_size)
    ranks = [take(stream, 2 * steps) for stream in streams(source, 4, world_size, workers=workers)]
    assert {len(batch) for batches in ranks for batch in batches} == {4}
    first, second = (
        numbers_of(b for batches in ranks for b in batches[at : at + steps]) for at in (0, steps)
    )
    assert len(set(first)) == len(set(second)) == steps * 4 * world_size
    assert set(first) != set(second)


def test_batches_depend_on_the_seed_and_not_on_workers(source):
    def order(**options):
        return numbers_of(take(streams(source, 8, **options)[0], 30))

    assert order(workers=0) == order(workers=2) == order(workers=4) != order(seed=1)


@pytest.mark.parametrize("stop", [0, 5, 12, 13, 24])
def test_a_saved_position_resumes_exactly(source, stop):
    unbroken = [numbers_of(take(stream, 30)) for stream in streams(source, 4, 2)]
    before = streams(source, 4, 2, workers=2)
    heads = [numbers_of(take(stream, stop)) for stream in before]
    assert before[0].state_dict() == before[1].state_dict()
    state = json.loads(json.dumps(before[0].state_dict()))
    assert state["batches"] == stop
    for head, stream, whole in zip(heads, streams(source, 4, 2), unbroken, strict=True):
        stream.load_state_dict(state)
        assert head + numbers_of(take(stream, 30 - stop)) == whole


def test_another_world_size_shares_out_the_rest_of_the_epoch(source):
    before = streams(source, 5, 2)
    seen = [n for stream in before for n in numbers_of(take(stream, 4))]
    for stream in streams(source, 7, 3):
        stream.load_state_dict(before[0].state_dict())
        seen += numbers_of(take(stream, 3))
    assert sorted(seen) == sorted(scanned(source))


def test_a_position_of_other_data_or_seed_is_refused(source):
    state = streams(source, 4)[0].state_dict()
    with pytest.raises(CheckpointError, match="other data"):
        streams(source.split(3)[0], 4)[0].load_state_dict(state)
    with pytest.raises(CheckpointError, match="seed 0, not 1"):
        streams(source, 4, seed=1)[0].load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_scan_covers_everything_with_equal_batch_counts(source, workers):
    ranks = [list(source.scan(6, rank=rank, world_size=8, workers=workers)) for rank in range(8)]
    assert {len(batches) for batches in ranks} == {3}
    assert [n for batches in ranks for n in numbers_of(batches)] == scanned(source)
    assert len(set(scanned(source))) == source.count == 103


@pytest.mark.parametrize("count", [0, 1, 30, 102])
def test_splits_never_overlap(source, count):
    rest, held = source.split(count)
    assert (rest.count, held.count) == (103 - count, count)
    assert sorted(scanned(rest) + scanned(held)) == sorted(scanned(source))
    assert scanned(held) == scanned(source.split(count)[1])
    assert set(numbers_of(take(streams(rest, 16)[0], 14))) <= set(scanned(rest))


def test_data_smaller_than_a_batch_is_repeated_evenly(source):
    tiny = source.split(3)[1]
    counts = Counter(n for stream in streams(tiny, 16, 2) for n in numbers_of(take(stream, 1)))
    assert sorted(counts.values()) == [10, 11, 11]


def test_the_global_random_state_is_left_alone(source):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    augmentation = Augmentation(crop_scale=(0.5, 1), flip_prob=0.5)
    take(streams(source.split(5)[0], 8, workers=2, augmentation=augmentation)[0], 20)
    collect_stats(source)
    assert state() == before


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"rank": 1}, {"workers": -1}, {"seed": -1}, {"image_size": 0}, {"channels": 2}],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        open_source(numbered.write_folder(tmp_path, 1)).stream(**{"batch_size": 2, "image_size": 4} | options)


def test_a_bad_image_gives_its_place_to_the_same_sample_every_time(tmp_path):
    numbered.write_folder(tmp_path, 20)
    (tmp_path / "0003.png").write_bytes(b"broken")
    runs = [take(open_source(tmp_path).stream(5, image_size=4, workers=w), 12) for w in (0, 2)]
    assert {len(batch) for batch in runs[0]} == {5}
    assert numbers_of(runs[0]) == numbers_of(runs[1])
    assert set(numbers_of(runs[0][:4])) == set(range(20)) - {3}


def test_images_are_decoded_once_while_they_fit_the_budget(tmp_path, monkeypatch):
    source = open_source(numbered.write_folder(tmp_path / "data", 10))
    monkeypatch.setattr(loading, "PIXEL_BUDGET", 10_000)
    list(source.scan(4, image_size=4)), list(source.scan(4, image_size=64))
    shutil.rmtree(tmp_path / "data")
    assert sorted(numbers_of(take(source.split(2)[0].stream(4, image_size=4), 2))) == scanned(
        source.split(2)[0]
    )
    assert source.problems == []
    monkeypatch.setattr("dalle2_data.files.storage.LOCAL_WAITS", ())
    with pytest.raises(InputError, match="no longer there"):
        list(source.scan(4, image_size=64))


def test_augmentation_is_seeded_and_does_what_it_says(tmp_path):
    Image.linear_gradient("L").rotate(90).save(tmp_path / "ramp.png")
    source = open_source(tmp_path)

    def rows(workers=0, **options):
        stream = source.stream(40, image_size=16, workers=workers, augmentation=Augmentation(**options))
        return torch.cat([batch.images[:, 0, 8] for batch in take(stream, 2)])

    plain = rows()
    assert (plain == plain[0]).all()
    assert torch.equal(rows(flip_prob=1), plain.flip(1))
    assert 20 < (rows(flip_prob=0.5) == plain).all(1).sum() < 60
    cropped = rows(crop_scale=(0.25, 0.25))
    assert torch.equal(cropped, rows(2, crop_scale=(0.25, 0.25)))
    assert cropped[:, 0].std() > 0.1
    half = (plain[:, -1] - plain[:, 0]) / 2
    torch.testing.assert_close(cropped[:, -1] - cropped[:, 0], half, atol=0.01, rtol=0)
    narrow = rows(crop_scale=(1, 1), crop_ratio=(0.5, 0.5))
    torch.testing.assert_close(narrow[:, -1] - narrow[:, 0], half, atol=0.01, rtol=0)
    with pytest.raises(ConfigError, match="crop_scale"):
        Augmentation(crop_ratio=(0.5, 2))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(0, 99), st.data())
def test_orders_and_splits_are_permutations(sizes, seed, data):
    ends = np.cumsum(sizes).tolist()
    blocks, total = [range(end - size, end) for size, end in zip(sizes, ends, strict=True)], ends[-1]
    edge = data.draw(st.integers(0, total - 1))
    rows = Order(blocks, [seed]).rows([(0, total)])
    assert sorted(rows) == list(range(total))
    assert Order(blocks, [seed]).rows(cut([(0, total)], edge, total)).tolist() == rows[edge:].tolist()
    kept, held = ([row for block in side for row in block] for side in hold_out(blocks, edge))
    assert len(held) == edge and sorted(kept + held) == list(range(total))


@given(st.integers(16, 300), st.integers(2, 20), st.integers(1, 8))
def test_even_batches_tile_the_pass(count, batch_size, world_size):
    ranks = [Share(batch_size, rank, world_size).batches(count) for rank in range(world_size)]
    assert len({len(spans) for spans in ranks}) == 1
    assert all(0 < stop - start <= batch_size for spans in ranks for start, stop in spans)
    assert [i for spans in ranks for span in spans for i in range(*span)] == list(range(count))
