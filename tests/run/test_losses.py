"""A run keeps its good models through divergence and damage, and refuses absurd sizes."""

import math
import shutil

import pytest
from torch import nn

from dalle2_train.engine import memory
from dalle2_train.engine.checkpoints.file import Checkpoint, write_checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.stages.spec import Footprint, Training
from dalle2_train.workflow.limits import check_limits, check_memory
from diffusion_core.errors import ConfigError

from .commands import contents, refuse, same, succeed, train, weights


def test_a_diverged_stage_keeps_its_model_and_goes_on_at_a_lower_rate(run, finished, pictures):
    extend = "decoder", pictures, "--out", run, "--steps", 12
    assert "--set decoder.train.0.lr=" in refuse(*extend, "--set", "decoder.train.lr=1e10")
    assert same(weights(run, "decoder"), weights(finished, "decoder"))
    succeed(*extend, "--set", "decoder.train.lr=1e-3")
    before, after = weights(finished, "decoder"), weights(run, "decoder")
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.05


@pytest.mark.parametrize("rate", [1e10, 10])  # The second collapses it, and its loss stays that of chance.
def test_a_diverged_clip_does_not_lock_the_run(pictures, tmp_path, rate):
    start = "run", pictures, "--out", tmp_path, "--preset", "debug", "--steps", 4
    assert "clip diverged" in refuse(*start, "--set", f"clip.train.lr={rate}")
    succeed(*start, "--set", "clip.train.lr=1e-3")


def test_lost_cut_and_altered_models_come_back_from_their_checkpoints(run, finished, pictures):
    shutil.rmtree(run / "clip")
    cut, altered = run / "prior" / "model.safetensors", run / "decoder" / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    altered.write_bytes(altered.read_bytes()[:-100] + b"\xff" * 100)
    assert succeed("run", pictures, "--out", run).count("rebuilt from its checkpoints") == 3
    assert all(same(weights(run, part), weights(finished, part)) for part in ("clip", "prior", "decoder"))


@pytest.mark.parametrize("loss", [1e6, math.nan])
def test_a_wreck_that_the_first_release_saved_is_set_aside(run, finished, pictures, loss):
    folder = CheckpointFolder(run / "checkpoints" / "prior")
    good = Checkpoint(folder.latest())
    record = {key: value for key, value in good.record.items() if key != "first_loss"}
    write_checkpoint(folder.path_of(9), {}, record | {"step": 9, "validation": {"loss": loss}})
    assert "prior had diverged" in succeed("run", pictures, "--out", run)
    assert same(weights(run, "prior"), weights(finished, "prior")) and folder.latest() == good.path


def test_the_origin_does_not_pass_for_a_model_whose_repair_failed(run, pictures, tmp_path):
    out = tmp_path / "tuned"
    train("prior", pictures, out, "--from", run, "--lora", 2, "--no-preserve")
    shutil.rmtree(out / "prior")
    CheckpointFolder(out / "checkpoints" / "prior").latest().write_bytes(b"cut")
    for _ in range(2):
        assert "is damaged" in refuse("prior", pictures, "--out", out)
    shutil.rmtree(out / "clip")
    assert f"It came from {run}" in refuse("prior", pictures, "--out", out)


def test_a_run_that_has_trained_is_not_refused_on_a_smaller_machine(run, pictures, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    assert "at least" in refuse("prior", pictures, "--out", run, "--set", "prior.train.batch_size=9")
    succeed("prior", pictures, "--out", run)


def test_a_lost_model_without_a_checkpoint_is_named(run, pictures):
    shutil.rmtree(run / "prior")
    shutil.rmtree(run / "checkpoints" / "prior")
    before = contents(run)
    assert "prior has no checkpoint" in refuse("run", pictures, "--out", run)
    assert contents(run) == before


def test_weights_that_were_never_trained_come_back_from_the_origin(run, pictures, tmp_path):
    out = tmp_path / "grown"
    train("run", pictures, out, "--from", run, "--image-size", 32)
    whole = weights(out, "decoder")
    shutil.rmtree(out / "decoder")
    succeed("run", pictures, "--out", out)
    assert same(weights(out, "decoder"), whole)
    for lost in out / "decoder", run:
        shutil.rmtree(lost)
    assert "that it began from does not load" in refuse("run", pictures, "--out", out)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("decoder.train.batch_size=1000000000", "at most 1,000,000"),
        ("prior.model.net.depth='1000000'", "at most 1,000"),
        ("vqgan.model.layers=1000", "too large|at least|multiple of"),
        ("drawing.prior_num_samples=10000000", "at most 1,000"),
        ("drawing.cond_scale=[-1e9]", "at most 1,000"),
        ("tuning.samples=1000000000", "at most 100,000"),
        ("data.workers=100000", "at most 256"),
        ("seed=99999999999999999999999", "seed is"),
        ("steps=1e300", "steps is"),
        ("decoder.model.image_sizes=[[16,100000]]", "at most 16,384"),
        ("clip.model.dim_text=1000000", "Training clip takes at least"),
        ("prior.model.net.dim=1000000", "Training prior takes at least"),
        ("decoder.model.unets.0={dim: 1000000, dim_mults: [1000000]}", "too large"),
        ("decoder={model: {image_sizes: [4096]}, train: {batch_size: 100000}}", "decoder.train.0.batch_size"),
    ],
)
def test_an_absurd_size_is_refused_before_a_folder_is_made(pictures, tmp_path, option, message):
    error = refuse("run", pictures, "--out", tmp_path / "run", "--preset", "debug", "--set", option)
    assert any(each in error for each in message.split("|")), error
    assert not (tmp_path / "run").exists()


def test_digits_in_a_name_are_no_size():
    check_limits({"tracker": {"wandb": {"id": "20240101120000123"}}, "seed": 2**64 - 1})


def test_a_list_of_prompts_may_be_long():
    check_limits({"tuning": {"prompts": ["a dog"] * 1000}})


def test_memory_counts_the_optimizer_unless_lora_trains():
    footprint, training = Footprint(nn.Linear(1000, 1000, bias=False)), Training(batch_size=1)
    check_memory("prior", "prior.train", footprint, training, lora=False, memory=20.1e6)
    check_memory("prior", "prior.train", footprint, training, lora=True, memory=4.1e6)
    with pytest.raises(ConfigError, match="--lora"):
        check_memory("prior", "prior.train", footprint, training, lora=False, memory=19.9e6)
