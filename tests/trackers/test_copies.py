"""Checkpoints copied to other places and loaded from them. No test here leaves the machine."""

import shutil
import threading
from types import SimpleNamespace
from unittest.mock import create_autospec

import fsspec
import huggingface_hub
import pytest

from dalle2_train.engine.checkpoints import remote
from dalle2_train.engine.checkpoints.file import read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.checkpoints.remote import download
from dalle2_train.engine.config import CheckpointConfig
from dalle2_train.engine.engine import Engine
from diffusion_core.errors import CheckpointError, InputError
from tests.engine.toy import Stream, assert_same, toy, train

from .wandb_files import records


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


def test_the_hub(tmp_path, monkeypatch):
    files = {}

    def upload_file(*, path_or_fileobj, path_in_repo, repo_id):
        files[repo_id, path_in_repo] = shutil.copy(path_or_fileobj, tmp_path / path_in_repo.replace("/", "-"))

    def fetch(repo_id, filename, local_dir):
        if (repo_id, filename) not in files:
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return shutil.copy(files[repo_id, filename], local_dir / "fetched")

    # Autospecs hold the calls to the real client's signatures.
    api = create_autospec(huggingface_hub.HfApi)
    api.return_value.upload_file.side_effect = upload_file
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        create_autospec(huggingface_hub.hf_hub_download, side_effect=fetch),
    )
    round_trip(tmp_path, "hf://owner/repository/run")
    assert ("owner/repository", "run/toy/latest.safetensors") in files
    api.return_value.create_repo.assert_called_with("owner/repository", private=True, exist_ok=True)


@pytest.mark.parametrize("tracked", [True, False])
def test_copies_to_wandb(tmp_path, wandb, caplog, tracked):
    if tracked:
        wandb.init(project="toys")
    train(tmp_path / "run", 2, checkpoints=CheckpointConfig(copy_to=("wandb://team/toys",)))
    wandb.finish()
    assert "Could not copy" not in caplog.text
    (artifact,) = [record.artifact for record in records(tmp_path) if record.HasField("artifact")]
    (entry,) = artifact.manifest.contents
    assert (artifact.name, entry.path) == ("toy-latest", "latest.safetensors")
    assert entry.size == CheckpointFolder(tmp_path / "run").latest().stat().st_size


def test_loads_from_wandb(tmp_path, wandb, monkeypatch):
    engine, _ = train(tmp_path / "old", 2)
    saved = CheckpointFolder(tmp_path / "old").latest()
    api = create_autospec(wandb.Api)
    api.return_value.artifact_exists.side_effect = lambda name: name == "team/toys/toy-latest:latest"
    api.return_value.artifact.return_value = SimpleNamespace(
        download=lambda root: shutil.copy(saved, f"{root}/latest.safetensors") and root
    )
    monkeypatch.setattr(wandb, "Api", api)
    moved, result = train(tmp_path / "new", 2, checkpoints=CheckpointConfig(load_from="wandb://team/toys"))
    assert not result.trained
    assert_same(moved.state_dict(), engine.state_dict())
    assert download("wandb://team/toys/runs/abc/x/a.pth", tmp_path) == tmp_path / "x/a.pth"
    api.return_value.run.assert_called_once_with("team/toys/abc")
    api.return_value.run.return_value.file.assert_called_once_with("x/a.pth")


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

    def upload(path, _):
        started.set()
        release.wait(30)
        sent.append(read_record(path)["step"])

    def pace(number, _):
        if number == 2:
            started.wait(30)
        if number == 5:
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
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "get_file", lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match="Cannot fetch memory://down/toy/latest"):
        train(tmp_path, checkpoints=CheckpointConfig(load_from="memory://down"))


@pytest.mark.parametrize("place", ["nonesuch://bucket", "hf://owner"])
def test_a_place_that_could_never_work_is_refused_before_training(tmp_path, place):
    with pytest.raises(InputError, match=place):
        train(tmp_path, checkpoints=CheckpointConfig(copy_to=(place,)))
    assert not list(tmp_path.iterdir())
