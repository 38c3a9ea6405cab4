"""Weights that have diverged are never saved, and noisy losses are not mistaken for them."""

import math
import signal
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import CheckpointConfig, EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.errors import Diverged

from .toy import Stream, assert_same, train


class Scripted(nn.Module):
    """Its loss is `script(step)`, times noise that spans `decades` powers of ten."""

    def __init__(self, script, decades=0):
        super().__init__()
        self.weight, self.script, self.decades = nn.Parameter(torch.zeros(())), script, decades

    def forward(self, images):
        return self.weight * 0 + self.script(self.step()) * 10 ** (-self.decades * torch.rand(()))


def scripted(folder, steps, script, decades=0, **options):
    engine = Engine(Scripted(script, decades), EngineConfig(use_ema=False))
    engine.module.step = lambda: engine.step
    return train(folder, steps, engine=engine, **options)


def saved(folder):
    return [int(path.stem.removeprefix("step-")) for path in CheckpointFolder(folder).paths()]


@pytest.mark.parametrize(("lr", "steps"), [(1e10, 13), (1e10, 40), (30, 13), (30, 150)])
def test_a_lower_rate_goes_on_from_the_last_good_checkpoint(tmp_path, lr, steps):
    for name in "wrecked", "clean":
        train(tmp_path / name, 12)
    with pytest.raises(Diverged, match="lower learning rate"):
        train(tmp_path / "wrecked", steps, config={"lr": lr})
    assert saved(tmp_path / "wrecked") == [12]
    assert_same(*(train(tmp_path / name, 20)[0].state_dict() for name in ("wrecked", "clean")))


def test_ctrl_c_does_not_save_a_wreck(tmp_path):
    train(tmp_path, 12)
    stream = Stream(on_batch=lambda number, _: signal.raise_signal(signal.SIGINT) if number == 15 else None)
    with pytest.raises(Diverged, match="at step 15"):
        train(tmp_path, 1000, stream=stream, config={"lr": 30, "warmup_steps": 0})
    assert saved(tmp_path) == [12]


def test_a_collapse_to_the_untrained_loss_is_divergence(tmp_path):
    """As when CLIP maps everything to one point. No checkpoint saw the good loss in between."""
    with pytest.raises(Diverged, match=r"rose from 2\.5 to 4\.8 at step 60"):
        scripted(tmp_path, 60, lambda step: 2.5 if 10 < step < 50 else 4.8)


@pytest.mark.parametrize(("ends_at", "diverged"), [(1.2, True), (0.4, True), (0.05, False)])
def test_weights_that_explode_must_have_a_loss_to_show_for_it(tmp_path, ends_at, diverged):
    engine = Engine(Scripted(lambda step: ends_at if step else 1.0), EngineConfig(use_ema=False))
    engine.module.step = lambda: engine.step
    stream = Stream(on_batch=lambda number, batch: batch + 0 * engine.module.weight.data.fill_(number**2))
    with pytest.raises(Diverged, match="weights grew") if diverged else nullcontext():
        train(tmp_path, 10, engine=engine, stream=stream)
    assert saved(tmp_path) == ([] if diverged else [10])


def test_one_small_batch_that_gets_worse_is_no_divergence(tmp_path):
    class Unlucky(nn.Linear):
        def forward(self, images):
            is_first = torch.equal(images, next(iter(Stream())))
            return self.weight.sum() * 0 + (3.0 if is_first and engine.step > 20 else 1.0)

    engine = Engine(Unlucky(1, 1), EngineConfig(use_ema=False))
    assert train(tmp_path, 40, engine=engine)[1].steps == 40


def test_a_spike_that_passes_is_not_saved_and_stops_nothing(tmp_path):
    config = CheckpointConfig(every_steps=5, keep_last=None)
    scripted(tmp_path, 15, lambda step: 9.0 if 9 <= step <= 11 else 1.0, checkpoints=config)
    assert saved(tmp_path) == [5, 15]


def test_a_long_run_does_not_go_on_with_a_wreck(tmp_path):
    config = CheckpointConfig(every_steps=100)
    with pytest.raises(Diverged, match="at step 256"):
        scripted(tmp_path, 10**6, lambda step: 9.0 if step > 110 else 1.0, checkpoints=config)
    assert saved(tmp_path) == [100]


@pytest.mark.parametrize(
    ("script", "decades"),
    [
        (lambda step: 100.0, 3),  # One sample a step.
        (
            lambda step: 5.0 if step < 10 else 1e-4 if step < 50 else 0.5,
            0,
        ),  # Memorized, then shaken a little.
        (lambda step: math.cos(min(step, 30) / 10) + step / 1000, 0),  # Through zero and below.
    ],
)
def test_ordinary_losses_pass(tmp_path, script, decades):
    for steps in 40, 80:
        assert scripted(tmp_path, steps, script, decades)[1].steps == steps
