"""Real processes: several at once, and ones that are killed."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from dalle2_train.cli.messages import complain
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.workflow.folder import RunFolder

from ..data.numbered import write_shards
from .commands import command, same, succeed, weights

OPTIONS = "--preset", "debug", "--steps", 4, "--set", "data.held_out=4"  # which leaves 21 pictures


def start(module, *words):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, words)],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def printed_by(*processes):
    try:
        printed = "".join(process.communicate(timeout=900)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), printed
    return printed


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *words):
    return start("torch.distributed.run", "--master_addr", "127.0.0.1", "--master_port", port, *words)


@pytest.fixture(scope="module")
def paired(pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("paired") / "run"
    job = "-m", "tests.run.spied", "run", pictures, "--out", out, *OPTIONS
    printed = printed_by(torchrun(free_port(), "--nproc_per_node", 2, *job))
    assert "2 x cpu" in printed and printed.count("Next, type") == 1
    return out


def test_two_processes_end_each_stage_with_equal_weights(paired):
    for stage in "clip", "prior", "unet1":
        assert same(*(load_file(paired.parent / f"{stage}-{rank}.safetensors") for rank in range(2)))
    assert [row["samples"] for row in read_metrics(paired) if row["step"] == 4] == [4 * 2 * 8] * 3
    assert (paired / "report.html").exists()


def test_replicas_of_the_default_unet_warn_of_nothing(uncaptioned, tmp_path):
    brief = "--steps", 2, "--set=evaluation.samples=2", "--set=evaluation.pictures=1"
    job = "-m", "dalle2_train", "run", uncaptioned, "--out", tmp_path / "run", *brief
    assert "Warning" not in printed_by(torchrun(free_port(), "--nproc_per_node", 2, *job))


def test_two_nodes_give_what_two_processes_on_one_give(paired, pictures, tmp_path):
    port, job = free_port(), ("-m", "dalle2_train", "run", pictures, "--out", tmp_path / "run", *OPTIONS)
    printed_by(*(torchrun(port, "--nnodes", 2, "--node_rank", node, *job) for node in range(2)))
    assert all(
        same(weights(tmp_path / "run", part), weights(paired, part)) for part in ("clip", "prior", "decoder")
    )


def test_a_run_goes_from_one_process_to_two_under_accelerate_and_back(pictures, tmp_path, monkeypatch):
    out, update, updates = tmp_path / "run", Engine.update, []

    def stopping(engine, *args):
        updates.append(update(engine, *args))
        if len(updates) == 6:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Engine, "update", stopping)
    stopped = command("run", pictures, "--out", out, *OPTIONS)
    assert stopped.status == 128 + signal.SIGTERM and "prior is saved at step 2" in stopped.error

    # --multi_gpu is the one mode in which Accelerate starts several processes; it does so on CPUs too.
    launch = "--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port"
    job = "-m", "dalle2_train", "run", pictures, "--out", out
    assert "2 x cpu" in printed_by(start("accelerate.commands.launch", *launch, free_port(), *job))
    succeed("run", pictures, "--out", out, "--steps", 5)
    assert {row["stage"]: row["samples"] for row in read_metrics(out)} == {
        "clip": 4 * 8,
        "prior": 2 * 8 + 2 * 16 + 8,
        "unet1": 4 * 16 + 8,
    }
    assert RunFolder(out).finished["unet1"]["steps"] == 5


def test_train_on_a_data_set_under_torchrun_gives_each_process_the_same_pipeline(tmp_path):
    printed = printed_by(torchrun(free_port(), "--nproc_per_node", 2, "-m", "tests.run.script", tmp_path))
    assert printed.count("2 x cpu") == 2 and printed.count("unet1: finished earlier") == 1
    assert same(*(load_file(tmp_path / f"{rank}.safetensors") for rank in range(2)))


OPENING = """
import sys
from pathlib import Path
from dalle2_data.files import storage
from dalle2_train.workflow.folder import RunFolder
from dalle2_train.workflow.request import make_request
from diffusion_core import InputError

storage.RETRY_WAITS = ()
for last in 3, 5:
    try:
        print(make_request("run", sys.argv[1] % last).open_data(RunFolder(Path("absent"))))
    except InputError as error:
        print(error)
"""


def test_two_processes_divide_the_counting_of_shards_and_share_an_error(tmp_path):
    write_shards(tmp_path, [2] * 5)
    (tmp_path / "opening.py").write_text(OPENING)
    (tmp_path / "fetch").write_text(f'basename "$1" >> {tmp_path}/log; cat "$1"')
    pipe = f"pipe:sh {tmp_path}/fetch {tmp_path}/0000{{0..%d}}.tar"
    printed = printed_by(torchrun(free_port(), "--nproc_per_node", 2, tmp_path / "opening.py", pipe))
    assert printed.count("8 pictures in 4 shards") == printed.count("Cannot read pipe:") == 2
    fetched = (tmp_path / "log").read_text().split()
    # Once in each opening. Besides, every process looks into the first shard.
    assert [fetched.count(f"0000{number}.tar") for number in range(6)] == [3, 2, 2, 2, 1, 1]


@pytest.mark.parametrize(("mistake", "message"), [("--minuts=1", "--minutes"), ("--unet=2", "no Unet 2")])
def test_a_mistake_that_every_process_meets_is_told_once(pictures, tmp_path, mistake, message):
    job = "-m", "dalle2_train", "run", pictures, "--out", tmp_path / "run", *OPTIONS, mistake
    launcher = torchrun(free_port(), "--nproc_per_node", 2, *job)
    printed = launcher.communicate(timeout=900)[0]
    errors = [line for line in printed.splitlines() if line.startswith("Error: ")]
    assert launcher.returncode and len(errors) == 1 and message in errors[0], printed


def test_an_error_of_one_process_is_told_beside_anothers(tmp_path, monkeypatch, capsys):
    for rank, message in enumerate(["shared\nlines", "shared\nlines", "shared"]):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        complain(message)
    assert capsys.readouterr().err == "shared\nlines\nshared\n"


def test_a_run_that_is_killed_and_started_again_generates_the_same_images():
    assert "3 of 3 identical" in printed_by(start("benchmarks.kill_resume", "--moments", 3))
