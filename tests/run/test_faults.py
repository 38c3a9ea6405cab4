"""Trouble with the machine, as opposed to the options: it is told plainly, and the run goes on afterwards."""

import gc
import json
import shutil
import weakref

import pytest
import torch

from dalle2_train.engine import bar
from dalle2_train.engine.checkpoints import remote
from dalle2_train.engine.checkpoints.file import read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.trackers import read_metrics

from .commands import command, refuse, succeed, train
from .samples import write_pictures


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def exhaust_memory(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("fail", [exhaust_memory, raising(torch.OutOfMemoryError("CUDA out of memory."))])
def test_too_little_memory_names_the_option_that_helps(run, pictures, monkeypatch, fail):
    start = "decoder", pictures, "--out", run, "--steps", 5
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "backward", fail)
        assert "--set decoder.train.0.max_batch_size=4" in refuse(*start)
    monkeypatch.setattr("dalle2_train.evaluation.run.embed_source", fail)
    assert "--set evaluation.batch_size=32" in refuse(*start, "--set", "decoder.train.0.max_batch_size=4")
    assert "--set evaluation.batch_size=32" in refuse("evaluate", run)


def test_other_errors_are_not_disguised(run, pictures, monkeypatch):
    monkeypatch.setattr(Engine, "backward", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        command("decoder", pictures, "--out", run, "--steps", 5)


def test_a_compiler_that_fails_is_named_with_the_way_round_it(run, pictures, monkeypatch):
    real, broken = torch.compile, raising(RuntimeError("no working C++ compiler"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=broken))
    start = "prior", pictures, "--out", run, "--steps", 5
    assert "--no-compile" in refuse(*start, "--compile")
    succeed(*start, "--no-compile")


def test_the_compiler_is_given_no_strings(pictures, tmp_path, monkeypatch):
    texts = []

    def spy(function, **_):
        return lambda **inputs: texts.append(inputs["text"]) or function(**inputs)

    monkeypatch.setattr(torch, "compile", spy)
    train("clip", pictures, tmp_path / "run", "--compile")
    assert [text.shape for text in texts] == [(8, 77)] * 2


@pytest.mark.parametrize(("flags", "compiled"), [((), 1), (("--no-compile",), 0)])
def test_the_launcher_decides_on_compiling_unless_the_command_does(
    run, pictures, monkeypatch, flags, compiled
):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: calls.append(function) or function)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    succeed("prior", pictures, "--out", run, "--steps", 5, *flags)
    assert len(calls) == compiled


def test_a_path_through_a_file_is_one_message(pictures, finished, tmp_path):
    (tmp_path / "file").touch()
    out = tmp_path / "file" / "run"
    for start in ["demo"], ["run", pictures], ["embed", pictures, "--clip", finished / "clip"]:
        assert refuse(*start, "--out", out).count("Error") == 1


def test_a_write_that_fails_without_a_number_is_one_message(pictures, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.save", raising(OSError("400 requested and 0 written")))
    assert "free space" in refuse("embed", pictures, "--clip", finished / "clip", "--out", tmp_path / "new")


def test_ctrl_c_outside_training_is_no_traceback(run, pictures, monkeypatch):
    monkeypatch.setattr("dalle2_train.workflow.run.evaluate_run", raising(KeyboardInterrupt()))
    assert command("run", pictures, "--out", run).status == 130


def test_a_file_system_without_locks_is_named(run, pictures, monkeypatch):
    monkeypatch.setattr("dalle2_train.workflow.folder.FileLock.acquire", raising(NotImplementedError()))
    assert "has no locks" in refuse("run", pictures, "--out", run)


def test_an_empty_volume_serves_as_out(pictures, tmp_path):
    (tmp_path / "lost+found").mkdir()
    train("clip", pictures, tmp_path, steps=1)


def test_a_damaged_record_and_a_missing_clip_are_named(run, pictures):
    shutil.rmtree(run / "clip")
    assert "no finished CLIP" in refuse("embed", pictures, "--out", run)
    record = json.loads((run / "run.json").read_text())
    del record["finished"]
    (run / "run.json").write_text(json.dumps(record))
    assert "finished is required" in refuse("run", pictures, "--out", run)


def test_copies_that_are_missing_are_made_by_the_next_command_and_only_once(
    run, pictures, tmp_path, monkeypatch
):
    place, upload, sent = tmp_path / "copies", remote.upload, []
    start = "run", pictures, "--out", run
    monkeypatch.setattr(remote, "upload", raising(ConnectionError("cut off")))
    succeed(*start, "--set", f"checkpoints.copy_to=[{place}]")
    monkeypatch.setattr(remote, "upload", lambda path, url: sent.append(url) or upload(path, url))
    for _ in range(2):
        succeed(*start)
        assert len(sent) == 6
    for stage in "clip", "prior", "unet1":
        latest = CheckpointFolder(run / "checkpoints" / stage).latest()
        assert read_record(place / stage / "latest.safetensors") == read_record(latest)


def test_an_extension_warms_up_again(run, pictures):
    options = "--set", "prior.train.warmup_steps=2", "--set", "tracker.every_steps=1"
    succeed("prior", pictures, "--out", run, "--steps", 8, *options)
    rates = [row["lr"] / 2e-3 for row in read_metrics(run) if row["stage"] == "prior" and row["step"] > 4]
    assert rates == pytest.approx([0.5 * 0.875, 0.625, 0.375, 0.125])


def test_a_log_file_gets_lines_of_embedding_progress(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(bar, "_SECONDS_BETWEEN_LINES", 0)
    data = write_pictures(tmp_path / "data", 130)
    printed = command("embed", data, "--clip", finished / "clip", "--out", tmp_path / "new").error
    assert printed == "embed: 130 of 130 images, 0:00:00 left\n"


def test_a_stage_frees_its_memory_before_the_next_begins(pictures, tmp_path, monkeypatch):
    weights, alive, update = [], [], Engine.update

    def spy(engine, *schedule):
        alive.extend(weight for weight in weights if weight() is not None)
        weights.append(weakref.ref(next(engine.ema_module.parameters())))
        update(engine, *schedule)

    monkeypatch.setattr(Engine, "update", spy)
    gc.disable()
    try:
        train("run", pictures, tmp_path / "run", steps=1)
    finally:
        gc.enable()
    assert len(weights) == 3 and not alive
