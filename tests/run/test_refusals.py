"""A mistake ends with one message and exit status 2, and nothing is made or changed."""

import errno
import json
import shutil
import subprocess
import sys

import pytest

from dalle2_train.workflow.folder import RunFolder

from .commands import contents, refuse, succeed
from .samples import write_pictures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--minuts 1", "--minutes"),
        ("--set prior.trian.lr=1", "prior has an unknown option 'trian'. Did you mean 'train'?"),
        ("--set decoder.train.0.lrr=1", "Did you mean 'lr'?"),
        ("--set decoder.train.3.lr=1", "Count from 0"),
        ("--set prior.train.lr=fast", "prior.train.lr is 'fast'"),
        ("--set prior=3", "prior is 3"),
        ("--set data=3", "should be"),
        ("--set decoder.model.image_sizes=[a]", "image_sizes"),
        ("--set clip.model.dim_latent=0", "clip.model.dim_latent is 0"),
        ("--set decoder.model.unets.0.image_embed_dim=5", "image_embed_dim is 5, but the CLIP"),
        ("--set data.embeddings=stored", "data.embeddings is stored"),
        ("--set data.held_out=25", "Cannot hold out 25 of 25"),
        ("--set data.image_embeddings=pipe:cat", "pipe:"),
        ("--set checkpoints.copy_to=[nowhere://x]", "nowhere://x"),
        ("--set evaluation.prior_timesteps=[2000]", "at most the prior's 1000"),
        ("--set drawing.prior_timesteps=2000", "drawing.prior_timesteps should be at most"),
        ("--set drawing.cond_scale=[1,2]", "drawing.cond_scale has 2 values"),
        (
            "--set drawing.cond_scale=2 --set decoder.model.image_cond_drop_prob=0",
            "image_cond_drop_prob above 0",
        ),
        ("--set drawing.prior_cond_scale=2 --set prior.model.cond_drop_prob=0", "should be 1"),
        ("--set seed", "KEY=VALUE"),
        ("--preset debgu", "Did you mean 'debug'?"),
        ("--preset finetune", "--from"),
        ("--preset none", "Nothing to train|no end"),
        ("--minutes 1 --steps 1", "Keep one"),
        ("--minutes 0", "minutes is 0"),
        ("--minutes nan", "minutes is nan"),
        ("--precision half", "precision is 'half'"),
        ("--device abacus", "abacus"),
        ("--captions folder", "captions is 'folder'"),
        ("--captions none --set prior.train.lr=1", "a prior that this run does not train"),
        ("--image-size 18", "multiple of 4"),
        ("--unet 2", "no Unet 2 to train: this run trains [1]"),
        ("--clip no-such-clip", "no-such-clip"),
        ("--from /no/such/run", "/no/such/run is not a folder"),
        ("--prior someone/prior", "Add --from"),
        ("--set prior.train.frozen=true", "no weights from --from"),
        ("--image-size 16x", "WIDTHxHEIGHT"),
        ("--config no.yaml", "no.yaml is not a file"),
    ],
)
def test_a_wrong_option_is_named_before_a_folder_is_made(pictures, tmp_path, options, message):
    error = refuse("run", pictures, "--out", tmp_path / "run", "--preset", "debug", *options.split())
    assert any(each in error for each in message.split("|")), error
    assert not (tmp_path / "run").exists()


def test_a_metrics_wrong_keyword_is_named_before_a_folder_is_made(pictures, tmp_path):
    pytest.importorskip("torchmetrics")
    options = "--preset", "debug", "--set", "evaluation.lpips.net_type=nope"
    assert "evaluation.lpips cannot be used" in refuse("run", pictures, "--out", tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


def test_missing_and_empty_data(tmp_path):
    (tmp_path / "empty").mkdir()
    assert "does not exist" in refuse("run", tmp_path / "missing", "--out", tmp_path / "run")
    assert "no usable pictures" in refuse("run", tmp_path / "empty", "--out", tmp_path / "run")
    assert "DATA --out RUN" in refuse("decoder", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_out_that_holds_something_else_is_left_alone(pictures, run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for start in ["run", pictures], ["demo"]:
        assert "something other than a run" in refuse(*start, "--out", tmp_path)
        assert "is a file" in refuse(*start, "--out", tmp_path / "notes.txt")
    assert "other data" in refuse("demo", "--out", run)
    assert "Give either" in refuse("embed", pictures, "--out", run, "--clip", run / "clip")
    assert "something else" in refuse("embed", pictures, "--out", tmp_path, "--clip", run / "clip")
    assert contents(tmp_path) == before


def test_a_stage_that_needs_a_clip_says_how_to_get_one(pictures, tmp_path):
    assert "dalle2-train clip" in refuse("prior", pictures, "--out", tmp_path / "run", "--preset", "debug")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seed 5", "seed 0, and cannot go on with seed 5"),
        ("--preset tiny", "preset debug"),
        ("--image-size 32", "--image-size 16, and cannot go on with --image-size 32"),
        ("--set prior.model.net.depth=2", "prior.model.net.depth 1"),
        ("--set decoder.model.predict_v=false", "decoder.model.predict_v True"),
        ("--set data.held_out=3", "data.held_out 0"),
        ("--set vqgan.unets=[1]", "no vqgan"),
        ("--captions none", "not the data"),
    ],
)
def test_a_changed_config_is_named(run, pictures, options, message):
    before = contents(run)
    assert message in refuse("run", pictures, "--out", run, *options.split())
    assert contents(run) == before


def test_changed_data_is_named(run, pictures, tmp_path):
    data, before = shutil.copytree(pictures, tmp_path / "data"), contents(run)
    (data / "0.txt").write_text("another caption")
    assert "--from" in refuse("run", data, "--out", run)
    assert "not the data" in refuse("embed", data, "--out", run)
    assert contents(run) == before


def test_options_that_do_not_fit_the_fine_tuned_models(finished, pictures, clip_folder, tmp_path):
    start = "run", pictures, "--out", tmp_path / "run", "--from", finished
    assert "change the prior" in refuse(*start, "--set", "prior.model.net.depth=2")
    assert "cannot grow to 8x8" in refuse(*start, "--image-size", 8)
    assert "such as 32x32" in refuse(*start, "--image-size", "48x32")
    assert "CLIP" in refuse(*start, "--clip", clip_folder)
    assert not (tmp_path / "run").exists()


def test_two_runs_cannot_share_a_folder(run, pictures):
    with RunFolder(run).locked():
        assert "Another run is using" in refuse("run", pictures, "--out", run)


def test_a_stage_without_its_checkpoints_cannot_be_extended(run, pictures):
    shutil.rmtree(run / "checkpoints")
    assert "prior cannot be extended" in refuse("run", pictures, "--out", run, "--steps", 9)


def record_of(run):
    return json.loads((run / "run.json").read_text())


def test_a_newer_format_is_refused(run, pictures):
    (run / "run.json").write_text(json.dumps(record_of(run) | {"format_version": 99}))
    assert "format version 99" in refuse("run", pictures, "--out", run)
    assert "Upgrade to the release that wrote it" in succeed("inspect", run)


def test_a_command_in_a_run_from_elsewhere_is_not_run(run, tmp_path):
    record = record_of(run) | {"data": f"pipe:touch {tmp_path / 'ran'}"}
    (run / "run.json").write_text(json.dumps(record))
    assert "--data" in refuse("evaluate", run)
    assert not (tmp_path / "ran").exists()


def test_set_takes_only_the_keys_that_the_command_reads(run, pictures):
    assert "starts with `evaluation.`" in refuse("evaluate", run, "--set", "seed=1")
    assert "unknown option 'held_out'" in refuse("check", pictures, "--set", "data.held_out=1")


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("dalle2_train.workflow.folder.write_json", full)
    data = write_pictures(tmp_path / "data", 3)
    assert "No space left" in refuse("run", data, "--out", tmp_path / "run", "--preset", "debug")


def test_help_and_the_plainest_mistakes_need_no_torch(finished, pictures, tmp_path):
    commands = [
        ["--help"],
        ["run", "--help"],
        ["run", str(tmp_path / "missing"), "--out", str(tmp_path / "run")],
        ["run", str(pictures), "--out", str(pictures)],
        ["run", str(pictures), "--out", str(finished), "--set", "sead=1"],
    ]
    script = f"""
import sys
from dalle2_train.cli import main
for words in {commands}:
    try:
        main(words)
    except SystemExit as end:
        print("status", end.code, "torch" in sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    ends = [line for line in printed.splitlines() if line.startswith("status")]
    assert ends == ["status 0 False"] * 2 + ["status 2 False"] * 3
