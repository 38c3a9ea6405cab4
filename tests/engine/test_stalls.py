"""What keeps a step from waiting: for the disk, for the other processes or for the device."""

import threading
import zlib
from functools import reduce
from operator import xor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from dalle2_train.cli.training import tune_process
from dalle2_train.engine import ranks, resume
from dalle2_train.engine.checkpoints.checksum import PartialChecksum
from dalle2_train.engine.checkpoints.file import Checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.checkpoints.writing import Snapshot, StagingBuffer
from dalle2_train.engine.config import CheckpointConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.runtime import make_runtime
from diffusion_core.errors import CheckpointError

from .forked import launch
from .toy import Stream, assert_same, snapshot, toy, train

OFTEN = CheckpointConfig(every_steps=4, keep_last=None)


@pytest.mark.parametrize(("memory", "in_background"), [(1e12, True), (1e5, False)])
def test_training_goes_on_while_its_earlier_state_is_written(tmp_path, monkeypatch, memory, in_background):
    engine, states, steps, go = Engine(toy()), {}, [], threading.Event()
    write = Snapshot.write

    def slow(*arguments):
        assert not in_background or go.wait(60)
        steps.append(engine.step)
        write(*arguments)

    def on_batch(*_):
        states[engine.step] = snapshot(engine)
        if engine.step == 6:
            go.set()

    monkeypatch.setattr(Snapshot, "write", slow)
    monkeypatch.setattr(resume, "host_memory", lambda: memory)
    train(tmp_path, 8, engine=engine, stream=Stream(on_batch=on_batch), checkpoints=OFTEN)
    stored = Checkpoint(CheckpointFolder(tmp_path).path_of(4))
    assert (steps[0] >= 6) == in_background and stored.record["data"] == {"position": 16}
    assert_same(stored.under("toy/"), states[4])


@pytest.mark.parametrize("resumed", [False, True])
def test_all_checkpoints_are_copied_into_memory_that_was_touched_before(tmp_path, monkeypatch, resumed):
    engine, states, taken, take = Engine(toy()), {}, [], StagingBuffer.take
    if resumed:
        train(tmp_path, 1, checkpoints=OFTEN)

    def recorded(*arguments):
        taken.append((threading.current_thread() is threading.main_thread(), room := take(*arguments)))
        return room

    monkeypatch.setattr(StagingBuffer, "take", recorded)
    stream = Stream(on_batch=lambda *_: states.update({engine.step: snapshot(engine)}))
    train(tmp_path, 10, engine=engine, stream=stream, checkpoints=OFTEN)
    assert [in_training for in_training, _ in taken] == [False, True, True]
    assert len({room.data_ptr() for _, room in taken}) == 1
    for step in 4, 8:
        assert_same(Checkpoint(CheckpointFolder(tmp_path).path_of(step)).under("toy/"), states[step])


def test_a_state_that_grows_gets_more_memory(tmp_path):
    buffer = StagingBuffer()
    for count in 3, 100, 5:
        tensors = {"bytes": torch.arange(count, dtype=torch.uint8), "floats": torch.arange(count) / 2}
        frozen = Snapshot(tensors)
        frozen.freeze(buffer)
        frozen.write(tmp_path / "state", {})
        assert_same(load_file(tmp_path / "state"), tensors)


def test_a_write_that_fails_in_the_background_stops_training_soon(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def let_it_fail(*_):
        for thread in set(threading.enumerate()) - before:
            thread.join()

    monkeypatch.setattr(Snapshot, "_write_pieces", full)
    engine, before = Engine(toy()), set(threading.enumerate())
    with pytest.raises(CheckpointError, match="No space left"):
        train(tmp_path, 100, engine=engine, stream=Stream(on_batch=let_it_fail), checkpoints=OFTEN)
    assert engine.step == 5 and not list(tmp_path.iterdir())


@given(st.lists(st.tuples(st.integers(0, 2), st.binary(max_size=300))))
def test_the_writers_terms_add_up_to_the_checksum_of_the_whole(pieces):
    writers = [PartialChecksum(first=rank == 0) for rank in range(3)]
    for owner, data in pieces:
        for rank, writer in enumerate(writers):
            writer.add(data) if rank == owner else writer.skip(len(data))
    assert reduce(xor, (writer.term for writer in writers)) == zlib.crc32(b"".join(d for _, d in pieces))


def ahead_of_the_other():
    rank, agreed = make_runtime().process_index, ranks.LaggingLargest(0)
    ranks.wait()
    if rank:
        ranks.wait()  # The other can get here only if its own call does not wait for this one.
    assert agreed(1 + rank) == [0]
    if not rank:
        ranks.wait()
    assert agreed(5) == [2]
    ranks.largest(0)


def test_no_process_waits_for_another_to_agree_on_the_time():
    assert launch(2, ahead_of_the_other)


def tuned():
    tune_process(SimpleNamespace(device=torch.device("cuda")))
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.benchmark


def test_the_command_turns_on_tf32_and_cudnns_tuning():
    assert launch(1, tuned)  # The settings are those of a whole process.
