import shutil

import pytest

from .commands import clip_folder, command, offline, pictures  # noqa: F401 (fixtures)
from .samples import write_pictures


@pytest.fixture(scope="session")
def finished(tmp_path_factory, pictures):  # noqa: F811
    """A run that no test may change."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert command("run", pictures, "--out", folder, "--preset", "debug", "--steps", 4).status == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.fixture(scope="session")
def uncaptioned(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("uncaptioned"), 12, captions=False)
