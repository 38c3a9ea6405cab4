"""What a run says while it trains, its model card, and uploading it."""

import json
import shlex
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
from PIL import Image

from dalle2_data import write_shapes
from dalle2_train.pipeline import publishing

from .commands import command, succeed

CAPTION = "a `red` <b>circle</b>; it's $(big)"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_shapes(folder / "data", 12, size=16)
    for caption in folder.glob("data/*.txt"):
        caption.write_text(CAPTION)
    outcome = command("run", folder / "data", "--out", folder / "run", "--preset", "debug", "--steps", 2)
    return SimpleNamespace(run=folder / "run", data=folder / "data", said=outcome.out + outcome.error)


@pytest.fixture
def hub(monkeypatch):
    client = create_autospec(huggingface_hub.HfApi)
    api = client.return_value
    api.create_repo.return_value = huggingface_hub.RepoUrl("https://huggingface.co/owner/model")
    api.repo_info.return_value.private = True
    api.upload_folder.side_effect = lambda folder_path, **_: api.files.extend(
        x.name for x in folder_path.iterdir()
    )
    api.files, api.file_exists.return_value = [], False
    monkeypatch.setattr(publishing, "HfApi", client)
    return api


def test_a_run_names_its_samples_and_claims_no_held_out_figures(trained):
    assert f"sample images in {trained.run / 'samples/unet1/step-000000002.png'}" in trained.said
    assert ", held out" not in trained.said
    assert "validation" not in (trained.run / "report.html").read_text().partition("<footer")[0]


def test_the_card_shows_samples_and_their_prompts_as_text(trained, tmp_path):
    succeed("export", trained.run, "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "](samples.png)" in card and Image.open(tmp_path / "out/samples.png").width > 128
    assert "pip install ./packages/*" in card and "[pretrained]" not in card
    (line,) = (line for line in card.splitlines() if "circle" in line)
    assert shlex.split(line)[:4] == ["dalle2-train", "generate", "FOLDER", CAPTION]


def test_the_card_shows_no_samples_of_other_weights(trained, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    record = json.loads((run / "evaluation.json").read_text())
    record["steps"]["unet1"] = 1
    (run / "evaluation.json").write_text(json.dumps(record))
    succeed("export", run, "--out", tmp_path / "out")
    assert "samples.png" not in (tmp_path / "out/README.md").read_text()


def test_a_push_is_private(trained, hub):
    assert "owner/model, which is private" in succeed("export", trained.run, "--push", "owner/model")
    hub.create_repo.assert_called_once_with("owner/model", private=True, exist_ok=True)
    assert sorted(hub.files) == ["README.md", "clip", "decoder", "pipeline.json", "prior", "samples.png"]


def test_a_card_on_the_hub_stays(trained, hub):
    hub.file_exists.return_value = True
    succeed("export", trained.run, "--push", "owner/model")
    assert hub.upload_folder.call_args.kwargs["ignore_patterns"] == ["README.md"]


def test_a_public_repository_needs_the_flag(trained, hub):
    hub.repo_info.return_value.private = False
    assert "Add --public" in command("export", trained.run, "--push", "owner/model").error
    assert not hub.files
    assert "which is public" in succeed("export", trained.run, "--push", "owner/model", "--public")


def test_a_refused_push_keeps_the_export(trained, hub, tmp_path):
    hub.create_repo.side_effect = error = RuntimeError("401 Unauthorized")
    error.response = SimpleNamespace(status_code=401)
    outcome = command("export", trained.run, "--push", "owner/model", "--out", tmp_path / "out")
    assert outcome.status == 2 and "hf auth login" in outcome.error
    assert (tmp_path / "out/decoder").is_dir()


def test_adapters_on_a_local_base_are_pushed_only_merged(trained, hub, tmp_path):
    options = (
        "--from",
        trained.run,
        "--lora",
        2,
        "--steps",
        1,
        "--no-preserve",
        "--set",
        "evaluation.pictures=2",
    )
    succeed("run", trained.data, "--out", tmp_path / "run", *options)
    assert "Add --merge" in command("export", tmp_path / "run", "--push", "owner/model").error
    assert not hub.method_calls
    succeed("export", tmp_path / "run", "--push", "owner/model", "--merge")


@pytest.mark.parametrize("options", [(), ("--push", "a/b/c"), ("--public", "--out", "out")])
def test_an_export_needs_a_place(trained, hub, options):
    outcome = command("export", trained.run, *options)
    assert outcome.status == 2 and "--push" in outcome.error
