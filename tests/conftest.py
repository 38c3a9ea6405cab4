import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# The test models are too small to gain from threads, and the tests run in several processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    """Files written by the predecessor and other outside tools. They are no part of this repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference files are absent")
    return folder
