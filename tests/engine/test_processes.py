"""Real processes: two under torchrun, and one that is killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dalle2_train.engine.config import TrackerConfig
from dalle2_train.engine.errors import Interrupted
from dalle2_train.engine.trackers import open_tracker, read_metrics

from .toy import Stream, assert_same, toy, train


def start(launcher, folder, *scenes):
    command = [sys.executable, *launcher, "-m", "tests.engine.job", str(folder), *scenes]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Starting processes is slow, so one job plays every scene, and a rank dies in the last."""
    folder = tmp_path_factory.mktemp("job")
    stop = Stream(on_batch=lambda n, _: os.kill(os.getpid(), signal.SIGTERM) if n == 5 else None)
    with pytest.raises(Interrupted):
        train(folder / "grown", stream=stop)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    scenes = ("gradient", "waiting", "seeds", "unbroken", "stopped", "timed", "poisoned", "grown", "trainer")
    ended = start(torchrun.split(), folder, *scenes, "handlers", "dying")
    assert (folder / "dying").exists(), ended.stderr

    def outcome(name, rank=0):
        path = folder / f"{name}-{rank}"
        return load_file(f"{path}.safetensors"), json.loads(Path(f"{path}.json").read_text())

    outcome.folder, outcome.ended = folder, ended
    return outcome


def test_the_gradient_of_two_processes_is_that_of_one_on_the_joined_batch(job):
    model = toy(norm=False)
    model(*torch.randn(2, 10, 3, 4, 4)).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    for rank in range(2):
        gradients, facts = job("gradient", rank)
        torch.testing.assert_close(gradients, expected)
        assert facts == {"device": "cpu", "size": 2, "means": {"x": 2.0}, "lonely": {"x": 2.0}}


@pytest.mark.parametrize("scene", ["unbroken", "stopped", "timed", "poisoned", "grown"])
def test_both_ranks_end_at_the_same_step_with_the_same_state(job, scene):
    (first, facts), (second, other_facts) = job(scene, 0), job(scene, 1)
    assert_same(first, second)
    assert facts == other_facts
    assert first["counters/skipped"] == (scene == "poisoned")


def test_ranks_wait_for_files_and_share_errors_apart_from_the_gradients_group(job):
    errors = ["InputError", "IsADirectoryError"]
    for rank in range(2):
        assert job("waiting", rank)[1] == {
            "seen": True,
            "errors": errors,
            "order": [0, 1, 1],
            "default_calls": 0,
        }


def test_a_users_ddp_settings_are_followed(job):
    gradient = job("handlers")[0]["gradient"]
    assert torch.equal(gradient, job("handlers", 1)[0]["gradient"])
    assert gradient.any() and torch.equal(gradient, gradient.half().float())


def test_each_rank_and_step_has_its_own_noise(job):
    assert len({*job("seeds", 0)[1]["noise"], *job("seeds", 1)[1]["noise"]}) == 6


def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(job):
    assert_same(job("stopped")[0], job("unbroken")[0])
    rows = read_metrics(job.folder / "stopped")
    assert [(row["step"], row["samples"]) for row in rows] == [(step, 8 * step) for step in range(1, 13)]


def test_the_number_of_processes_can_change(job):
    assert job("grown")[1] == {"steps": 12, "position": 5 * 4 + 7 * 8, "samples": 5 * 4 + 7 * 8}
    engine, _ = train(job.folder / "grown", 12)
    assert_same(engine.state_dict(), job("grown")[0])
    _, result = train(job.folder / "grown", 14, stream=(stream := Stream()))
    assert result.samples == stream.position == 76 + 2 * 4


def test_a_trainer_alternates_unets_with_noise_per_rank_one_schedule_and_one_writer(job):
    (first, facts), (second, other_facts) = job("trainer", 0), job("trainer", 1)
    assert_same(first, second)
    assert len({*facts["noise"], *other_facts["noise"]}) == 12
    assert facts["lr"] == pytest.approx(0.003)
    assert [path.name for path in job.folder.glob("saved-by-*")] == ["saved-by-0"]


def test_a_rank_that_dies_ends_the_job_with_an_error(job):
    assert job.ended.returncode != 0
    assert [row["step"] for row in read_metrics(job.folder / "dying")] == [1, 2]


def test_sigkill_in_the_middle_of_a_save_loses_only_the_steps_since_the_last_one(tmp_path):
    assert start([], tmp_path, "killed_while_saving").returncode == -signal.SIGKILL
    folder = tmp_path / "killed"
    assert list(folder.glob(".partial-*")) and read_metrics(folder)[-1]["step"] >= 8
    resumed, _ = train(folder, tracker=open_tracker(TrackerConfig(console=False, every_steps=1), folder))
    assert_same(resumed.state_dict(), train(tmp_path / "unbroken")[0].state_dict())
    assert [row["step"] for row in read_metrics(folder)] == list(range(1, 13))
    assert not list(folder.glob(".*"))
