"""Streams whose workers are processes."""

import os
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

from dalle2_data import Augmentation, open_source
from dalle2_data.batches.workers import _Result, in_processes
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_data.problems import Problems
from diffusion_core import InputError

from . import numbered
from .numbered import numbers_of, take
from .servers import QuietHandler, web_server
from .test_streams import source  # noqa: F401 (a fixture)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def process_ids(captions):
    return torch.full((len(captions), 1), os.getpid())


def readers(batches):
    return {int(batch.tokens[0]) for batch in batches}


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert (batch.keys, batch.captions) == (other.keys, other.captions)
        for name in "images", "image_embed", "text_embed":
            torch.testing.assert_close(getattr(batch, name), getattr(other, name), atol=0, rtol=0)


def test_processes_give_the_same_batches_and_positions_as_no_workers(source):  # noqa: F811
    options = {"image_size": 4 if source.has_images else None, "rank": 1, "world_size": 2}
    plain, state = source.stream(4, **options), torch.get_rng_state()
    forked = source.stream(4, workers=3, processes=True, tokenize=process_ids, **options)
    for count in 17, 11:  # The second iteration goes on from where the first was left.
        batches = take(forked, count)
        assert_same(batches, take(plain, count))
        assert forked.state_dict() == plain.state_dict()
        assert len(readers(batches) - {os.getpid()}) == 3
    assert not any(map(psutil.pid_exists, readers(batches)))
    assert torch.equal(state, torch.get_rng_state())


def test_bytes_become_the_same_floats_under_augmentation(tmp_path):
    Image.linear_gradient("L").rotate(90).save(tmp_path / "ramp.png")
    augmentation = Augmentation(crop_scale=(0.9, 1), flip_prob=0.5)
    options = {"image_size": 256, "channels": 1, "augmentation": augmentation}
    batches = take(open_source(tmp_path).stream(4, workers=2, processes=True, **options), 3)
    assert_same(batches, take(open_source(tmp_path).stream(4, **options), 3))
    assert len(torch.cat([batch.images for batch in batches]).unique()) > 250


def test_batches_arrive_on_the_device_and_tokens_on_the_host(source):  # noqa: F811
    options = {"image_size": 4 if source.has_images else None, "device": "meta", "tokenize": process_ids}
    (batch,) = take(source.stream(4, workers=1, **options), 1)
    tensors = [each for each in (batch.images, batch.image_embed, batch.text_embed) if each is not None]
    assert {(each.device.type, each.dtype) for each in tensors} == {("meta", torch.float32)}
    assert readers([batch]) == {os.getpid()}


def test_a_remote_shard_is_fetched_once_for_all_workers(tmp_path):
    numbers, fetched = numbered.write_shards(tmp_path, [12] * 8), Counter()

    class Counting(QuietHandler):
        def do_GET(self):
            fetched[self.path] += 1
            super().do_GET()

    with web_server(tmp_path, Counting) as url:
        stream = open_source(url + "/{00000..00007}.tar").stream(4, image_size=4, workers=3, processes=True)
        fetched.clear()
        assert sorted(numbers_of(take(stream, 48))) == sorted(numbers * 2)
    assert list(fetched.values()) == [1] * 8


def test_more_packed_shards_than_stay_open_are_read_whole(tmp_path):
    for shard in range(30):
        keys = {f"{shard}-{row}": 3 * shard + row for row in range(3)}
        numbered.write_tar(tmp_path / f"{shard}.tar.gz", numbered.members(keys), "w:gz")
    stream = open_source(tmp_path).stream(5, image_size=4, workers=3, processes=True)
    assert sorted(numbers_of(take(stream, 54))) == sorted([*range(90)] * 3)


def test_an_image_that_one_worker_decoded_is_there_for_all(tmp_path):
    opened = open_source(numbered.write_folder(tmp_path, 12))
    take(opened.stream(4, image_size=4, workers=2, processes=True), 3)
    for file in tmp_path.iterdir():
        file.unlink()
    assert numbered.scanned(opened) == [*range(12)]


def test_the_workers_problems_warnings_and_errors_reach_the_parent(tmp_path):
    def cutting(captions):
        warnings.warn("A text is cut.", stacklevel=1)
        return process_ids(captions)

    numbered.write_folder(tmp_path, 20)
    (tmp_path / "0003.png").write_bytes(b"broken")
    opened, options = open_source(tmp_path), {"image_size": 4, "workers": 2, "processes": True}
    with pytest.warns(UserWarning) as caught:
        batches = take(opened.stream(5, tokenize=cutting, **options), 8)
    assert [str(each.message) for each in caught].count("A text is cut.") == 1
    assert [line[:8] for line in opened.problems] == ["0003.png"]
    assert_same(batches, take(open_source(tmp_path).stream(5, image_size=4), 8))

    for number in range(6):  # No worker need meet enough of them by itself.
        (tmp_path / f"{number:04d}.png").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"^6 of 20 samples are unusable"):
        take(open_source(tmp_path).stream(5, **options), 4)


def test_a_warning_survives_the_pinning_that_makes_lists_of_tuples(monkeypatch):
    pinned = _Result(7, None, [], [["A text is cut.", UserWarning]])
    monkeypatch.setattr("dalle2_data.batches.workers._started", lambda _: [pinned, pinned])
    with pytest.warns(UserWarning, match="A text is cut") as caught:
        assert list(in_processes([], 1, Problems(), pin_memory=False)) == [7, 7]
    assert len(caught) == 1


def test_threads_serve_a_python_data_set_and_a_machine_without_shared_memory(tmp_path, monkeypatch):
    options = {"image_size": 4, "workers": 2, "processes": True, "tokenize": process_ids}
    pairs = [(numbered.encoded_image(number), f"sample {number}") for number in range(4)]
    assert readers(take(open_source(pairs).stream(2, **options), 2)) == {os.getpid()}
    monkeypatch.setattr("dalle2_data.batches.delivery.SHARED_MEMORY", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="--shm-size"):
        batches = take(open_source(numbered.write_folder(tmp_path, 4)).stream(2, **options), 2)
    assert readers(batches) == {os.getpid()}


def test_processes_write_the_same_embeddings(tmp_path):
    numbered.write_shards(tmp_path / "data", [7, 2, 9], png=lambda n: numbered.encoded_image(n) * (n != 100))
    for name, options in ("plain", {}), ("forked", {"workers": 2, "processes": True}):
        opened = open_source(tmp_path / "data")
        write_embeddings(
            opened, tmp_path / name, numbered.embed, "clip", image_size=4, batch_size=1, **options
        )
    plain, forked = (sorted((tmp_path / name).glob("*/*")) for name in ("plain", "forked"))
    assert len(plain) == 9 and [*map(Path.read_bytes, plain)] == [*map(Path.read_bytes, forked)]


SCRIPT = """
import os, signal, sys, torch
from dalle2_data import open_source

for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, lambda *_: None)
ids = lambda captions: torch.tensor([os.getpid()])
for batch in open_source(sys.argv[1]).stream(2, image_size=4, workers=2, processes=True, tokenize=ids):
    print(int(batch.tokens), flush=True)
    input()
"""


def test_workers_outlast_a_signal_to_stop_but_not_their_parent(tmp_path):
    def has_ended(worker):
        return not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

    command = [sys.executable, "-c", SCRIPT, numbered.write_folder(tmp_path / "data", 4)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, start_new_session=True, env=variables, **pipes) as parent:
        with closing(parent.stdin):
            first = parent.stdout.readline()
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                os.killpg(parent.pid, number)
            parent.stdin.write("\n" * 20)
            workers = [
                psutil.Process(int(pid)) for pid in {first, *(parent.stdout.readline() for _ in range(20))}
            ]
            assert len(workers) == 2 and list(tmp_path.glob("dalle2-data-*"))
            parent.kill()
        deadline = time.monotonic() + 60
        while not all(map(has_ended, workers)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert not list(tmp_path.glob("dalle2-data-*"))
