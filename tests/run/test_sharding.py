"""The command with --shard, for every kind of stage."""

import shutil

import pytest
import torch

from dalle2_train.engine import optimizers
from dalle2_train.engine.checkpoints.file import Checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.workflow.folder import RunFolder
from tests.engine.forked import launch

from .commands import refuse, succeed, weights

STAGES = "clip", "prior", "vqgan", "unet1"
# With a large epsilon, AdamW does not blow the rounding of a gradient near zero up to a whole step.
SMOOTH = [f"--set={section}.train.eps=1e-3" for section in ("prior", "decoder")]
SMOOTH += ["--precision=fp32"]
NEW = [*SMOOTH, "--preset=debug", "--set=data.held_out=3", "--set=clip.train.eps=1e-3"]
NEW += ["--set=vqgan.train.eps=1e-3", "--set=decoder.train={optimizer: muon, max_batch_size: 5}"]
NEW += ["--set=decoder.model.unets.0={dim: 16, self_cond: true, checkpoint_during_training: true}"]
TUNED = [*SMOOTH, "--lora=2", "--set=tuning={samples: 4, sample_timesteps: 2, learn_words: false}"]
TUNED += ["--set=evaluation.pictures=2"]


def runs(folder, pictures):
    optimizers.has_fast_bf16 = lambda _: False  # In bf16, Muon magnifies rounding.
    for name, flags in ("replicas", ["--no-shard"]), ("shards", []):
        common = "run", pictures, "--steps=2", *flags
        printed = succeed(*common, "--out", folder / name, *NEW)
        assert not printed or ("sharded over 2 processes" in printed) == (name == "shards")
        succeed(*common, "--out", folder / f"tuned-{name}", "--from", folder / "replicas", *TUNED)


@pytest.fixture(scope="module")
def folder(pictures, tmp_path_factory):
    """Accelerate's config asks for FSDP, and --no-shard overrules it."""
    folder = tmp_path_factory.mktemp("sharding")
    assert launch(2, runs, folder, pictures, ACCELERATE_USE_FSDP="true")
    return folder


def state(run, stage):
    return dict(Checkpoint(CheckpointFolder(run / "checkpoints" / stage).latest()))


@pytest.mark.parametrize(
    ("kind", "stage"), [*(("", s) for s in STAGES), ("tuned-", "prior"), ("tuned-", "unet1")]
)
def test_each_stage_ends_as_it_does_unsharded(folder, kind, stage):
    sharded, whole = folder / f"{kind}shards", folder / f"{kind}replicas"
    torch.testing.assert_close(state(sharded, stage), state(whole, stage), rtol=1e-3, atol=1e-5)
    model = "decoder" if stage == "unet1" else stage
    torch.testing.assert_close(weights(sharded, model), weights(whole, model), rtol=1e-3, atol=1e-5)
    assert any("lora" in name for name in state(sharded, stage)) == bool(kind)


def test_one_process_goes_on_with_a_sharded_run(folder, pictures, tmp_path):
    run = shutil.copytree(folder / "shards", tmp_path / "run")
    assert "Nothing is sharded" in succeed("prior", pictures, "--out", run, "--steps=3", "--shard")
    assert RunFolder(run).finished["prior"]["steps"] == 3


def test_groups_without_sharding_are_refused(pictures, tmp_path):
    assert "--shard" in refuse("run", pictures, "--out", tmp_path, "--preset=debug", "--set=shard_over=node")
