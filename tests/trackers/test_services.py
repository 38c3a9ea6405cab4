"""Copies on the Hub and in W&B, against mocks that hold the calls to the real clients' signatures."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import huggingface_hub
import pytest
from huggingface_hub import errors

from dalle2_train.engine.checkpoints import services
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.checkpoints.remote import download, fetched
from dalle2_train.engine.config import CheckpointConfig
from diffusion_core.errors import CheckpointError
from tests.engine.toy import Stream, assert_same, train

from .test_copies import round_trip
from .wandb_files import records


@pytest.fixture
def hub(monkeypatch):
    """Like the Hub, it stores each content once, under the name that first had it, until that is deleted."""
    state = SimpleNamespace(trees={"main": {}}, stored={}, error=None)

    def upload_file(*, path_or_fileobj, path_in_repo, repo_id):
        content = Path(path_or_fileobj).read_bytes()
        state.trees["main"][path_in_repo] = oid = hashlib.sha256(content).hexdigest()
        state.stored.setdefault(oid, SimpleNamespace(file_oid=oid, filename=path_in_repo, content=content))

    def fetch(repo_id, filename, local_dir):
        if state.error or filename not in state.trees["main"]:
            raise state.error or errors.EntryNotFoundError(filename)
        (local_dir / "fetched").write_bytes(state.stored[state.trees["main"][filename]].content)
        return local_dir / "fetched"

    client = create_autospec(huggingface_hub.HfApi)
    state.api = api = client.return_value
    api.upload_file.side_effect = upload_file
    api.list_lfs_files.side_effect = lambda _: list(state.stored.values())
    api.list_repo_refs.side_effect = lambda _, include_pull_requests: SimpleNamespace(
        branches=[], pull_requests=[], tags=[SimpleNamespace(target_commit=name) for name in state.trees]
    )
    api.list_repo_tree.side_effect = lambda _, revision, recursive: [
        SimpleNamespace(lfs=SimpleNamespace(sha256=oid)) for oid in state.trees[revision].values()
    ]
    api.permanently_delete_lfs_files.side_effect = lambda _, files, rewrite_history: [
        state.stored.pop(file.file_oid) for file in files
    ]
    monkeypatch.setattr(huggingface_hub, "HfApi", client)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        create_autospec(huggingface_hub.hf_hub_download, side_effect=fetch),
    )
    services._warn_if_public.cache_clear()
    return state


def test_the_hub_keeps_only_the_latest_and_the_best(tmp_path, hub, caplog):
    round_trip(tmp_path, "hf://owner/repository/run")
    assert set(hub.trees["main"]) == {"run/toy/latest.safetensors", "run/toy/best.safetensors"}
    assert len(hub.stored) == 3  # The first machine's last upload is not the second's to delete.
    assert set(hub.stored) > set(hub.trees["main"].values())
    hub.api.create_repo.assert_called_with("owner/repository", private=True, exist_ok=True)
    assert "public" not in caplog.text and "Could not" not in caplog.text


def test_tagged_versions_and_other_files_on_the_hub_stay(tmp_path, hub):
    hub.stored["theirs"] = SimpleNamespace(file_oid="theirs", filename="old/model.safetensors")
    config = CheckpointConfig(copy_to=("hf://owner/repository",))
    train(tmp_path, 2, checkpoints=config)
    hub.trees["v1"] = dict(hub.trees["main"])
    for steps in 4, 6:
        train(tmp_path, steps, checkpoints=config)
    assert set(hub.stored) == {"theirs", *hub.trees["v1"].values(), *hub.trees["main"].values()}
    assert len(hub.stored) == 3


def test_a_run_that_starts_anew_deletes_nothing_of_the_one_before(tmp_path, hub):
    config = CheckpointConfig(copy_to=("hf://owner/repository",))
    train(tmp_path / "long", 9, checkpoints=config)
    (earlier,) = hub.stored
    for steps in 1, 2, 3:
        train(tmp_path / "anew", steps, checkpoints=config)
    assert set(hub.stored) == {earlier, *hub.trees["main"].values()}


def test_the_newest_upload_stays_though_the_hub_does_not_list_it_yet(tmp_path, hub):
    hub.api.list_repo_tree.side_effect = lambda *_, **__: [SimpleNamespace(lfs=SimpleNamespace(sha256="old"))]
    for steps in 1, 2:
        train(tmp_path, steps, checkpoints=CheckpointConfig(copy_to=("hf://owner/repository",)))
    assert set(hub.stored) == set(hub.trees["main"].values())


def test_a_public_repository_is_named_once_before_the_first_step(tmp_path, hub, caplog):
    hub.api.repo_info.return_value.private = False
    said = []
    stream = Stream(on_batch=lambda *_: said.append(caplog.text))
    train(tmp_path, 2, stream=stream, checkpoints=CheckpointConfig(copy_to=("hf://owner/open",)))
    assert "hf://owner/open is public" in said[0] and caplog.text.count("is public") == 1


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        ("RepositoryNotFoundError", 401),
        ("GatedRepoError", 403),
        ("HfHubHTTPError", 401),
        ("HfHubHTTPError", 503),
    ],
)
def test_a_hub_that_refuses_is_no_reason_to_start_over(tmp_path, hub, kind, status):
    config = CheckpointConfig(load_from="hf://owner/repository")
    hub.error = getattr(errors, kind)("no", response=Mock(status_code=status, headers={}))
    with pytest.raises(CheckpointError, match="Cannot fetch hf://owner/repository/toy/latest"):
        train(tmp_path, 1, checkpoints=config)
    hub.error = errors.RepositoryNotFoundError("no", response=Mock(status_code=404, headers={}))
    assert train(tmp_path, 1, checkpoints=config)[1].trained


@pytest.mark.parametrize("tracked_by", ["team", "somebody-else", None])
def test_copies_to_wandb_go_to_their_entity_and_are_not_staged(tmp_path, wandb, caplog, tracked_by):
    if tracked_by:
        wandb.init(entity=tracked_by, project="toys")
    train(tmp_path / "run", 2, checkpoints=CheckpointConfig(copy_to=("wandb://team/toys",)))
    wandb.finish()
    assert "Could not copy" not in caplog.text
    (artifact,) = [record.artifact for record in records(tmp_path) if record.HasField("artifact")]
    (entry,) = artifact.manifest.contents
    assert (artifact.entity, artifact.name, entry.path) == ("team", "toy-latest", "latest.safetensors")
    assert Path(entry.local_path) == CheckpointFolder(tmp_path / "run").latest() and entry.skip_cache
    assert not list((tmp_path / "run").glob(".copied-*"))  # Offline, nothing has arrived.


def test_a_wandb_copy_counts_once_it_has_arrived_and_replaces_older_ones(tmp_path, wandb, monkeypatch):
    run = Mock(entity="team", project="toys", offline=False, disabled=False)
    run.log_artifact.side_effect = lambda artifact: artifact.finalize()
    versions = [Mock(digest="another run's", aliases=[], tags=[])]
    marks = [None, (["paper"], []), ([], ["keep"]), ([], []), ([], [])]

    def wait(artifact):
        if not (mark := marks.pop(0)):
            raise ValueError("over quota")
        versions.append(Mock(digest=artifact.digest, aliases=mark[0], tags=mark[1]))

    api = create_autospec(wandb.Api)
    api.return_value.artifacts.return_value = versions
    monkeypatch.setattr(wandb, "run", run)
    monkeypatch.setattr(wandb, "Api", api)
    monkeypatch.setattr(wandb.Artifact, "wait", wait)
    config = CheckpointConfig(copy_to=("wandb://team/toys",))
    train(tmp_path / "run", 2, checkpoints=config)
    assert not list((tmp_path / "run").glob(".copied-*"))
    for steps in 3, 4, 5, 6:
        train(tmp_path / "run", steps, checkpoints=config)
    assert list((tmp_path / "run").glob(".copied-*"))
    assert [version.delete.called for version in versions] == [False, False, False, True, False]


def failure(wandb, cause):
    """What the client makes of any error."""
    return wandb.errors.CommError(str(cause), cause)


def test_loads_from_wandb(tmp_path, wandb, monkeypatch):
    engine, _ = train(tmp_path / "old", 2)
    saved = CheckpointFolder(tmp_path / "old").latest()

    def artifact(name):
        if name != "team/toys/toy-latest:latest":
            raise failure(wandb, ValueError(f"artifact membership {name!r} not found in 'team/toys'"))
        return Mock(
            download=lambda root, skip_cache: shutil.copy(saved, f"{root}/latest.safetensors") and root
        )

    api = create_autospec(wandb.Api)
    api.return_value.artifact.side_effect = artifact
    monkeypatch.setattr(wandb, "Api", api)
    moved, result = train(tmp_path / "new", 2, checkpoints=CheckpointConfig(load_from="wandb://team/toys"))
    assert not result.trained
    assert_same(moved.state_dict(), engine.state_dict())
    assert download("wandb://team/toys/runs/abc/x/a.pth", tmp_path) == tmp_path / "x/a.pth"
    api.return_value.run.assert_called_once_with("team/toys/abc")
    api.return_value.run.return_value.file.assert_called_once_with("x/a.pth")


def test_a_wandb_that_refuses_is_no_reason_to_start_over(tmp_path, wandb, monkeypatch):
    api = Mock(viewer=SimpleNamespace(entity="me", teams=[]))
    monkeypatch.setattr(wandb, "Api", lambda: api)
    config = CheckpointConfig(load_from="wandb://team/toys")
    for cause in RuntimeError("HTTP 401"), ValueError("project 'toys' not found under entity 'team'"):
        api.artifact.side_effect = failure(wandb, cause)
        with pytest.raises(CheckpointError, match="Cannot fetch wandb://team/toys"):
            train(tmp_path / "run", 1, checkpoints=config)
    api.viewer.teams.append("team")
    assert train(tmp_path / "run", 1, checkpoints=config)[1].trained


def test_a_download_is_let_go_before_it_is_deleted(tmp_path):
    """Windows refuses to delete a file that is open or mapped."""
    psutil = pytest.importorskip("psutil")
    train(tmp_path / "run", 1)
    with fetched(f"file://{CheckpointFolder(tmp_path / 'run').latest()}", tmp_path) as checkpoint:
        assert checkpoint.weights()
    assert not [each for each in psutil.Process().memory_maps() if str(checkpoint.path) in each.path]
    assert not checkpoint.path.exists()
