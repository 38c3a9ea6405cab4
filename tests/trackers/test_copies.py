"""Checkpoints copied to other places and loaded from them. No test here leaves the machine."""

import threading
import time

import fsspec
import pytest

from dalle2_train.engine.checkpoints import remote
from dalle2_train.engine.checkpoints.file import read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.checkpoints.remote import download
from dalle2_train.engine.config import CheckpointConfig
from dalle2_train.engine.engine import Engine
from diffusion_core.errors import CheckpointError, InputError
from tests.engine.toy import Stream, assert_same, toy, train


def round_trip(folder, place):
    """Trains with copies to `place`, then goes on from there in an empty folder, as a new machine would."""
    config = CheckpointConfig(every_steps=2, copy_to=(place,), load_from=place)
    engine, losses = Engine(toy()), {2: 3.0, 4: 1.0, 6: 2.0}
    train(
        folder / "old", 6, engine=engine, checkpoints=config, validate=lambda _: {"loss": losses[engine.step]}
    )
    moved, result = train(folder / "new", 6, engine=Engine(toy(seed=1)), checkpoints=config)
    assert not result.trained
    assert_same(moved.state_dict(), engine.state_dict())
    assert sorted(path.stem for path in (folder / "new").iterdir()) == ["step-000000004", "step-000000006"]
    train(folder / "new", 8, checkpoints=config, validate=lambda _: {"loss": 1.5})
    assert read_record(download(f"{place}/toy/latest.safetensors", folder))["step"] == 8
    assert read_record(download(f"{place}/toy/best.safetensors", folder))["step"] == 4


@pytest.mark.parametrize("scheme", ["memory://", "file://", ""])
def test_fsspec(tmp_path, scheme):
    place = f"{scheme}{tmp_path}/copies"
    round_trip(tmp_path, place)
    filesystem, path = fsspec.url_to_fs(place)
    assert [name.rpartition("/")[2] for name in filesystem.find(path)] == [
        "best.safetensors",
        "latest.safetensors",
    ]


def test_a_failed_upload_is_named_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "in the way").touch()
    places = (f"{tmp_path}/in the way", f"{tmp_path}/fine")
    assert (
        train(tmp_path / "run", 4, checkpoints=CheckpointConfig(every_steps=2, copy_to=places))[1].steps == 4
    )
    assert "Could not copy" in caplog.text
    assert read_record(tmp_path / "fine/toy/latest.safetensors")["step"] == 4


def test_a_slow_upload_holds_up_no_step_and_keeps_its_file(tmp_path, monkeypatch):
    started, release, sent = threading.Event(), threading.Event(), []
    deadline = time.monotonic() + 30

    def upload(path, _):
        started.set()
        release.wait(30)
        sent.append(read_record(path)["step"])

    def pace(number, _):
        if number == 2:
            started.wait(30)
        if number == 5:
            while [path.stem[-1] for path in CheckpointFolder(tmp_path).paths()] != ["1", "4"]:
                assert time.monotonic() < deadline  # The fourth is written in the background.
                time.sleep(0.01)
            assert not sent
            release.set()

    monkeypatch.setattr(remote, "upload", upload)
    config = CheckpointConfig(every_steps=1, keep_last=1, copy_to=("memory://slow",))
    train(tmp_path, 5, stream=Stream(on_batch=pace), checkpoints=config)
    assert sent in ([1, 5], [1, 4, 5])


def test_one_file_resumes_its_own_stage_only(tmp_path):
    train(tmp_path / "old", 2)
    config = CheckpointConfig(load_from=str(CheckpointFolder(tmp_path / "old").latest()))
    assert not train(tmp_path / "same", 2, checkpoints=config)[1].trained
    assert train(tmp_path / "other", 2, name="other", checkpoints=config)[1].trained


def test_a_source_that_fails_is_no_reason_to_start_over(tmp_path, monkeypatch):
    with pytest.raises(CheckpointError, match="no checkpoint at memory://typo"):
        train(tmp_path, checkpoints=CheckpointConfig(load_from="memory://typo/a.safetensors"))
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "_open", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("dalle2_data.files.storage.RETRY_WAITS", ())
    with pytest.raises(CheckpointError, match="Cannot read memory://down/toy/latest"):
        train(tmp_path, checkpoints=CheckpointConfig(load_from="memory://down"))


@pytest.mark.parametrize("place", ["nonesuch://bucket", "hf://owner"])
def test_a_place_that_could_never_work_is_refused_before_training(tmp_path, place):
    with pytest.raises(InputError, match=place):
        train(tmp_path, checkpoints=CheckpointConfig(copy_to=(place,)))
    assert not list(tmp_path.iterdir())
