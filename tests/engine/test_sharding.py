"""The engine in shards, against the engine as replicas. Each job is a function that every process runs."""

import math
import os
import random
import signal
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from dalle2_train.engine import launcher, optimizers
from dalle2_train.engine.checkpoints.file import Checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.checkpoints.writing import Snapshot
from dalle2_train.engine.config import CheckpointConfig, EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.fsdp import blocks_of
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.shards import local
from dalle2_train.trainers import DiffusionPriorTrainer
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.ranks import coin
from tests.trainers.models import cascade, clip, prior

from .forked import launch
from .toy import Stream, Toy, assert_same, train

CASES = {
    "adamw": {"max_grad_norm": 0.1, "max_batch_size": 3},
    "muon": {"optimizer": "muon", "wd": 0.1},
    "fp16": {"precision": "fp16", "use_ema": False, "poisoned": True},
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.gain = nn.Parameter(torch.tensor([0.5]))  # Most processes hold nothing of it.

    def forward(self, x):
        return self.gain * checkpoint(self.conv, x, use_reentrant=False)


class Awkward(Toy):
    """The toy, with rows that no number of processes divides, a scalar, and a pass that a coin decides."""

    def __init__(self, static=False):
        torch.manual_seed(0)
        super().__init__(width=17)
        self.hidden = nn.ModuleList(Block(17) for _ in range(3))
        self.dropout.p = 0  # Its mask follows the memory layout, which FSDP changes.
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.unused.requires_grad_(not static)

    def forward(self, images):
        if coin(0.5):
            with torch.no_grad():
                images = images + 0.01 * super().forward(images)
        return self.scale.square() * super().forward(images)


def fit(folder, shards, steps=8, precision="fp32", poisoned=False, static=False, on_batch=None, **config):
    runtime = replace(make_runtime(precision), shards=shards)
    rank, size = runtime.process_index, runtime.num_processes
    if poisoned:
        on_batch = lambda n, batch: batch * math.nan if (n, rank) == (7, 1) else None  # noqa: E731

    def validate(module):
        """The processes take unequal numbers of passes."""
        return {"loss": sum(module(torch.ones(2, 3, 4, 4)) for _ in range(rank + 1))}

    engine = Engine(Awkward(static), EngineConfig(lr=1e-2, eps=1e-4, **config), runtime)
    stream, saving = Stream(rank=rank, world_size=size, on_batch=on_batch), CheckpointConfig(every_steps=2)
    with patch.object(optimizers, "has_fast_bf16", return_value=False):  # In bf16, Muon magnifies rounding.
        train(folder, steps, engine=engine, stream=stream, validate=validate, checkpoints=saving, static=True)
    return engine


def latest(folder):
    return Checkpoint(CheckpointFolder(folder).latest())


def assert_close(first, second, rounding=1e-5):
    torch.testing.assert_close(dict(first), dict(second), rtol=10 * rounding, atol=rounding)
    assert first.record["validation"] == pytest.approx(second.record["validation"], rel=10 * rounding)


def two_processes(folder):
    for name, options in CASES.items():
        for shards in 1, 2:
            fit(folder / f"{name}-{shards}", shards, **options)
    fit(folder / "switched", 2, steps=4, decay_share=0, warmup_steps=0)
    fit(folder / "switched", 1, steps=6, decay_share=0, warmup_steps=0)
    fit(folder / "switched", 2, steps=8, decay_share=0, warmup_steps=0)
    engine = fit(folder / "straight", 2, decay_share=0, warmup_steps=0)
    engine.backward(images=torch.ones(2, 3, 4, 4))
    with torch.no_grad():
        state = [*engine.state_dict().values(), *(p.grad for p in engine.module.hidden.parameters())]
        assert sum(local(each).numel() for each in state) < 0.55 * sum(each.numel() for each in state)
    engine.copy_ema_to_model()
    assert type(engine.module.hidden[0]) is Block
    stored = latest(folder / "straight").weights()
    assert_same(engine.module.state_dict(), stored)


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired")
    assert launch(2, two_processes, folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_shards_train_as_replicas_do(paired, case):
    sharded = latest(paired / f"{case}-2")
    assert_close(sharded, latest(paired / f"{case}-1"), 1e-3 if case == "fp16" else 1e-5)
    assert (sharded["toy/counters/skipped"] > 0) == (case == "fp16")
    assert (sharded["toy/model/hidden.0.conv.weight"] - Awkward().hidden[0].conv.weight).abs().max() > 1e-3


def test_a_run_goes_from_shards_to_replicas_and_back(paired):
    assert_close(latest(paired / "switched"), latest(paired / "straight"))


def test_a_checkpoint_of_shards_resumes_on_one_process(paired):
    stored = latest(paired / "muon-2")
    assert_same(fit(paired / "muon-2", 1, **CASES["muon"]).state_dict(), stored.under("toy/"))
    assert fit(paired / "muon-2", 1, steps=9, **CASES["muon"]).step == 9


def killed(folder, seconds):
    """One process dies at a moment of training or of writing, so many seconds after its second batch."""
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))

    def arm(number, _):
        if timer.ident is None and number > 1 and dist.get_rank() == int(seconds * 1000) % 2:
            timer.start()
        time.sleep(0.01)

    sys.stderr = None  # The other one may complain of it.
    fit(folder, 2, on_batch=arm, **CASES["muon"])
    timer.cancel()


def finish(folder):
    fit(folder, 2, **CASES["muon"])


def test_shards_that_are_killed_at_random_moments_resume_bit_for_bit(paired, tmp_path):
    chance = random.Random(0)
    ended = [launch(2, killed, tmp_path, chance.uniform(0, most)) for most in (0.05, 0.3, 0.3)]
    assert not ended[0] and launch(2, finish, tmp_path)
    assert_same(latest(tmp_path), Checkpoint(CheckpointFolder(paired / "muon-2").path_of(8)))
    assert not list(tmp_path.glob(".partial*"))


def two_nodes(folder):
    for shards in 1, 2, 4:
        fit(folder / f"over-{shards}", shards, steps=4, **CASES["muon"])
    assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout == timedelta(minutes=30)

    # From three processes on, the order of a sum shows in its rounding.
    constant = {"static": True, "decay_share": 0, "warmup_steps": 0}
    ddp = fit(folder / "unbroken", 1, steps=4, **constant)._forward
    assert ddp.gradient_as_bucket_view and not ddp.find_unused_parameters
    for steps in 2, 4:
        fit(folder / "resumed", 1, steps=steps, **constant)

    def lose(snapshot, draft, start):
        """The second machine's writes do not arrive."""
        return write(snapshot, draft.with_name(".elsewhere") if dist.get_rank() > 1 else draft, start)

    write, Snapshot._write_pieces = Snapshot._write_pieces, lose
    with pytest.raises(CheckpointError, match="several machines can write to one file"):
        fit(folder / "lossy", 4, steps=4)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    assert launch(4, two_nodes, folder, per_node=2)
    return folder


@pytest.mark.parametrize("shards", [2, 4])
def test_so_do_shards_within_each_node_and_over_both(nodes, shards):
    assert_close(latest(nodes / f"over-{shards}"), latest(nodes / "over-1"))


def test_four_replicas_without_a_search_resume_bit_for_bit(nodes):
    assert_same(latest(nodes / "resumed"), latest(nodes / "unbroken"))


def test_a_file_system_that_loses_a_machines_writes_is_noticed(nodes):
    assert not CheckpointFolder(nodes / "lossy").paths()


def test_the_units_are_the_blocks_of_our_networks_and_never_share_a_weight():
    kinds = [{type(block).__name__ for block in blocks_of(each)} for each in (cascade(), prior(), clip())]
    assert kinds[:2] == [{"ResidualBlock"}, {"Layer"}] and "TransformerLayer" in kinds[2]
    model = Awkward()
    model.absent = nn.ModuleList([None])  # As in diffusers' levels without attention.
    model.hidden[1].gain = model.hidden[0].gain
    assert blocks_of(model) == [model.hidden[2]]
    model.hidden[2].add_k_proj = nn.Linear(1, 1)
    assert not blocks_of(model)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ACCELERATE_USE_FSDP": "false"}, 1),
        ({"FSDP_RESHARD_AFTER_FORWARD": "true"}, 16),
        ({"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}, 8),
        ({"FSDP_RESHARD_AFTER_FORWARD": "no_shard"}, 1),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "4"}, 4),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "3"}, "divides"),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"}, "Tensor"),
        ({"FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
    ],
)
def test_accelerates_config_is_followed_or_refused(monkeypatch, variables, expected):
    for name, value in ({"ACCELERATE_USE_FSDP": "true", "LOCAL_WORLD_SIZE": "8"} | variables).items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, int):
        assert launcher.shard_size(launcher.asked_sharding(), 16) == expected
    else:
        with pytest.raises(InputError, match=expected):
            launcher.shard_size(launcher.asked_sharding(), 16)


def test_a_trainer_does_not_pass_replicas_off_as_shards(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match="shard=True"):
        DiffusionPriorTrainer(prior())
