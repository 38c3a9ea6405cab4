import math
import os
import random
import signal
from types import SimpleNamespace

import pytest
import torch

from dalle2_train.engine import meter
from dalle2_train.engine.checkpoints.file import Checkpoint, read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import Budget, CheckpointConfig, EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.errors import Diverged, Interrupted
from dalle2_train.engine.meter import SaveTimer
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.trackers import Tracker
from diffusion_core.errors import CheckpointError

from .toy import Rows, Stream, assert_same, toy, train


def signal_at(step, number=signal.SIGTERM):
    return Stream(on_batch=lambda n, _: os.kill(os.getpid(), number) if n == step else None)


def saved_steps(folder):
    return [read_record(path)["step"] for path in CheckpointFolder(folder).paths()]


@pytest.fixture
def clock(monkeypatch):
    """A stream on whose clock each batch takes one second."""
    now = [0.0]
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def stream(stop_at=None):
        def tick(number, _):
            now[0] += 1
            if number == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        return Stream(on_batch=tick)

    stream.wait = lambda seconds: now.__setitem__(0, now[0] + seconds)
    return stream


@pytest.mark.parametrize(
    ("optimizer", "precision", "number"),
    [("adamw", "fp32", signal.SIGINT), ("muon", "bf16", signal.SIGTERM), ("adamw", "fp16", signal.SIGTERM)],
)
def test_a_run_stopped_by_signals_ends_bit_for_bit_like_an_unbroken_one(
    tmp_path, optimizer, precision, number
):
    def run(folder, **options):
        config = EngineConfig(optimizer=optimizer, lr=1e-2, ema_update_every=3)
        return train(tmp_path / folder, engine=Engine(toy(), config, make_runtime(precision)), **options)

    whole, rows = Rows(), Rows()
    unbroken, _ = run("unbroken", tracker=Tracker([whole], 1))
    handler = signal.getsignal(number)
    for step in (1, 8):
        with pytest.raises(Interrupted, match=f"{number.name}. toy is saved at step {step}") as stop:
            run("broken", stream=signal_at(step, number), tracker=Tracker([rows], 1))
    resumed, result = run("broken", tracker=Tracker([rows], 1))
    assert_same(resumed.state_dict(), unbroken.state_dict())
    for name in ("step", "lr", "loss", "samples"):
        assert [row[name] for row in rows.rows] == [row[name] for row in whole.rows]
    assert (result.steps, result.samples, stop.value.exit_status) == (12, 48, 128 + number)
    assert signal.getsignal(number) is handler


def test_a_signal_during_the_last_save_is_not_lost(tmp_path):
    with pytest.raises(Interrupted):
        train(tmp_path, 2, validate=lambda _: os.kill(os.getpid(), signal.SIGTERM) or {})
    assert saved_steps(tmp_path) == [2]


def test_validating_and_saving_leave_training_and_the_callers_generators_alone(tmp_path):
    plain, _ = train(tmp_path / "plain")
    engine, seen = Engine(toy(), plain.config), []

    def validate(module):
        seen.append((module, module.training, torch.rand(1).item()))
        return {"loss": module(torch.ones(2, 3, 4, 4))}

    states = torch.get_rng_state(), random.getstate()
    _, result = train(
        tmp_path / "busy", engine=engine, validate=validate, checkpoints=CheckpointConfig(every_steps=6)
    )
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert_same(engine.state_dict(), plain.state_dict())
    assert seen == [(module, False, seen[0][2]) for module in (engine.module, engine.ema_module) * 2]
    assert result.validation["loss"] != result.validation["online/loss"]


def test_the_loop_reads_from_the_device_only_for_a_row_or_a_checkpoint(tmp_path, clock):
    engine, read_at = Engine(toy()), set()

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
                read_at.add(engine.step)
            return function(*args, **kwargs or {})

    with Reads():
        train(tmp_path, 9, engine=engine, stream=clock(), tracker=Tracker(every_steps=4))
    assert read_at == {0, 4, 8, 9}  # Before the first step, it reads the loss to compare with.


def test_seed_stage_and_step_each_change_the_noise(tmp_path):
    noise = []
    for number, options in enumerate([{}, {"seed": 1}, {"name": "other"}]):
        model = toy()
        model.register_forward_pre_hook(lambda *_: noise.append(torch.rand(1).item()))
        train(tmp_path / str(number), 3, engine=Engine(model), **options)
    assert len(set(noise)) == 9 + 3  # The watch for divergence has a fixed noise for each batch.


def test_a_finished_run_is_loaded_and_a_larger_budget_extends_it(tmp_path):
    first, _ = train(tmp_path, 6)
    again, result = train(tmp_path, 6)
    assert not result.trained
    assert_same(again.state_dict(), first.state_dict())
    rows = Rows()
    _, result = train(tmp_path, 10, tracker=Tracker([rows], 1))
    assert result.trained
    assert [row["step"] for row in rows.rows] == [7, 8, 9, 10]
    assert [row["lr"] for row in rows.rows] == pytest.approx([0.007, 0.005, 0.003, 0.001])


def test_a_time_budget_counts_what_was_spent_and_drives_the_schedule(tmp_path, clock):
    rows, budget = Rows(), Budget(seconds=20)
    with pytest.raises(Interrupted):
        train(tmp_path, budget=budget, stream=clock(stop_at=8))
    rarely = CheckpointConfig(every_seconds=60)
    _, result = train(tmp_path, budget=budget, stream=clock(), tracker=Tracker([rows], 4), checkpoints=rarely)
    assert (result.steps, result.seconds) == (22, 20)  # Each call's first step is free.
    assert [row["seconds_left"] for row in rows.rows] == [10, 6, 2, 0]
    assert {row["samples_per_second"] for row in rows.rows} == {4}
    assert [row["lr"] for row in rows.rows] == pytest.approx([0.01, 0.007, 0.003, 0.001])


def test_a_slow_first_step_takes_neither_the_budget_nor_the_warm_up(tmp_path, clock, long_warmup):
    rows, model = Rows(), toy()
    compiling = model.register_forward_pre_hook(lambda *_: clock.wait(300) or compiling.remove())
    engine = Engine(model, EngineConfig(lr=0.01))
    train(tmp_path, engine=engine, budget=Budget(seconds=20), stream=clock(), tracker=Tracker([rows], 1))
    assert [row["lr"] * 100 for row in rows.rows[:6]] == pytest.approx([0, 0, 0.25, 0.5, 0.75, 1])


def test_no_validation_comes_just_before_the_last_one(tmp_path, clock):
    options = {"validate": lambda _: clock.wait(1) or {}, "stream": clock()}
    config = CheckpointConfig(every_seconds=10, keep_last=None)
    train(tmp_path, budget=Budget(seconds=23), checkpoints=config, **options)
    assert saved_steps(tmp_path) == [11, 22]


def test_an_extension_warms_up_again_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("dalle2_train.engine.schedule.WARMUP_SHARE", 0.5)
    options = {"extends": (6, 0.0)}
    rows = Rows()
    for name in "unbroken", "broken":
        train(tmp_path / name, 6)
    unbroken, _ = train(tmp_path / "unbroken", 12, tracker=Tracker([rows], 1), **options)
    fall = [(12 - step - 0.5) / 6 for step in range(6, 12)]
    rise = [1 / 6, 3 / 6, 5 / 6, 1, 1, 1]
    assert [row["lr"] for row in rows.rows] == pytest.approx(
        [0.01 * a * b for a, b in zip(fall, rise, strict=True)]
    )
    with pytest.raises(Interrupted):
        train(tmp_path / "broken", 12, stream=signal_at(7), **options)
    assert_same(train(tmp_path / "broken", 12, **options)[0].state_dict(), unbroken.state_dict())


def test_a_closed_terminal_saves_unless_it_is_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(Interrupted, match="SIGHUP"):
            train(tmp_path, stream=signal_at(2, signal.SIGHUP))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert train(tmp_path, 4, stream=signal_at(3, signal.SIGHUP))[1].steps == 4
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("seconds", "steps"), [(None, [61, 70]), (30, [31, 61, 70])])
def test_checkpoints_come_on_a_timer(tmp_path, clock, seconds, steps):
    train(tmp_path, 70, stream=clock(), checkpoints=CheckpointConfig(every_seconds=seconds, keep_last=None))
    assert saved_steps(tmp_path) == steps


def test_short_stages_are_validated_a_few_times_and_the_users_word_holds():
    auto, own = CheckpointConfig(), CheckpointConfig(every_seconds=500)
    assert [SaveTimer(auto, Budget(seconds=s), 0).interval for s in (20, 200, 3600)] == [10, 40, 60]
    assert [SaveTimer(auto, Budget(steps=n), 0).every_steps for n in (10, 2000)] == [100, 400]
    timer = SaveTimer(own, Budget(steps=2000), 0)
    assert (timer.interval, timer.every_steps) == (500, None)


def test_the_best_and_the_last_few_are_kept(tmp_path):
    engine = Engine(toy())
    losses = {2: 5.0, 4: 1.0, 6: math.nan, 8: 3.0, 10: 2.0, 12: 4.0}
    config = CheckpointConfig(every_steps=2, keep_last=2)
    train(tmp_path, engine=engine, validate=lambda _: {"loss": losses[engine.step]}, checkpoints=config)
    folder = CheckpointFolder(tmp_path)
    assert saved_steps(tmp_path) == [4, 10, 12]
    assert (folder.best(), folder.latest()) == (folder.path_of(4), folder.path_of(12))


def test_repeated_non_finite_steps_stop_the_run_and_leave_the_last_good_checkpoint(tmp_path, impatient):
    stream = Stream(on_batch=lambda n, batch: batch * math.nan if n == 2 or n > 4 else None)
    config = CheckpointConfig(every_steps=2, keep_last=1)
    with pytest.raises(Diverged, match="4 steps up to step 8"):
        train(tmp_path, 100, stream=stream, checkpoints=config)
    assert saved_steps(tmp_path) == [4]
    assert all(tensor.isfinite().all() for tensor in Checkpoint(CheckpointFolder(tmp_path).latest()).values())


def test_a_short_run_without_one_finite_step_is_no_success(tmp_path):
    with pytest.raises(Diverged):
        train(tmp_path, 3, stream=Stream(on_batch=lambda _, batch: batch * math.nan))
    assert not saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"must_match": {"data": {"files": "b"}}}, "data.files was 'a' and is now 'b'"),
        ({"clip_identity": "other"}, "clip_identity was 'one' and is now 'other'"),
        ({"seed": 5}, "seed was 0 and is now 5"),
        ({"config": {"optimizer": "muon"}}, "optimizer was 'adamw' and is now 'muon'"),
        ({"engine": Engine(toy(width=8))}, r"model/stem.weight is \(16, 3, 3, 3\) in the file and \(8"),
    ],
)
def test_an_incompatible_change_is_named(tmp_path, change, message):
    options = {"must_match": {"data": {"files": "a"}}, "clip_identity": "one"}
    train(tmp_path, 1, **options)
    with pytest.raises(CheckpointError, match=message):
        train(tmp_path, 2, **{**options, **change})
    assert saved_steps(tmp_path) == [1]


def test_a_compatible_change_is_announced_and_takes_effect(tmp_path, caplog):
    train(tmp_path, 1)
    engine, _ = train(tmp_path, 2, config={"lr": 0.005, "decay_share": 0})
    assert "lr was 0.01 and is now 0.005" in caplog.text
    assert engine.lr == 0.005


def test_partners_train_on_the_same_batches_and_resume_with_the_stage(tmp_path):
    def run(folder, **options):
        main, critic, rows = toy(), toy(seed=1), Rows()
        engine = Engine(main, loss_fn=lambda images: main(images) - critic(images))
        partner = Engine(critic, EngineConfig(use_ema=False))
        train(
            tmp_path / folder,
            6,
            engine=engine,
            partners={"critic": partner},
            tracker=Tracker([rows]),
            **options,
        )
        assert rows.rows[-1]["critic/loss"] > 0
        return partner

    unbroken = run("unbroken")
    with pytest.raises(Interrupted):
        run("broken", stream=signal_at(3))
    assert_same(run("broken").state_dict(), unbroken.state_dict())
    assert not torch.equal(unbroken.module.head.weight, toy(seed=1).head.weight)
