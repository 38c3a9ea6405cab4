import json
import subprocess
import sys
from pathlib import Path

import pytest

from . import job


def test_two_processes_score_all_samples_as_one_does(run, data, monkeypatch):
    launch = ["torch.distributed.run", "--nproc_per_node", "2", "--rdzv_backend", "c10d"]
    loopback = ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    command = [sys.executable, "-m", *launch, *loopback, "-m", job.__name__, run, data]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    alone, _ = job.measure(run, data, monkeypatch.setattr)
    assert alone["41/pipeline/colour distance"] > 0
    assert alone["41/upsampler/colour distance"] > 0
    assert alone["41/upsampler/CLIP score (this run's CLIP)"] > 0
    assert alone["41/collection/novelty"] > 0
    for rank in range(2):
        assert json.loads((run / f"rank{rank}.json").read_text()) == pytest.approx(alone, rel=1e-3, abs=1e-5)
