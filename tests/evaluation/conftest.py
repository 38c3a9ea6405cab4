import shutil
from urllib.error import URLError

import pytest

from dalle2_train.engine.runtime import make_runtime

from .toy import train_run, write_bars


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """torch's hub cache is empty, and no download leaves the process."""

    def refuse(url, *args, **kwargs):
        raise URLError("no route to the host")

    monkeypatch.setattr("torch.hub.download_url_to_file", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture
def runtime():
    return make_runtime("fp32", "cpu")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("bars") / "data"


@pytest.fixture(scope="session")
def splits(data):
    return write_bars(data, 200).split(41)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, splits):
    folder = tmp_path_factory.mktemp("trained")
    train_run(folder, *splits)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """A trained run, moved to where a test may change it."""
    return shutil.copytree(trained, tmp_path / "run")
