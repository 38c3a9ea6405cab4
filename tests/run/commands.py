"""The command, run in this process, and what the tests of configs share."""

import contextlib
import io
import json
from typing import NamedTuple
from urllib.error import URLError

import pytest
import torch
from safetensors.torch import load_file, save_file

from dalle2_train import cli

from .samples import write_pictures

CLIP_WIDTH = 24


class Outcome(NamedTuple):
    status: int
    out: str
    error: str


def command(*words):
    out, error = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error), pytest.raises(SystemExit) as end:
        cli.main([str(word) for word in words])
    return Outcome(end.value.code, out.getvalue(), error.getvalue())


def succeed(*words):
    """What the command printed."""
    outcome = command(*words)
    assert outcome.status == 0, outcome.error
    return outcome.out


def refuse(*words):
    """The command's one message."""
    outcome = command(*words)
    assert outcome.status == 2, outcome
    return outcome.error


def train(name, data, out, *options, steps=2):
    return succeed(name, data, "--out", out, "--preset", "debug", "--steps", steps, *options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights(run, part):
    return load_file(run / part / "model.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def write_open_clip(folder, width=CLIP_WIDTH, text_width=8):
    """A model in open_clip's own layout."""
    import open_clip

    architecture = {
        "embed_dim": width,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 16},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": text_width, "heads": 2, "layers": 1},
    }
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    save_file(open_clip.CLIP(**architecture).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": architecture}))
    return folder


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    return write_open_clip(tmp_path_factory.mktemp("open_clip"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"), 25)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """torch's hub cache is empty, and no download leaves the process."""

    def no_route(url, *args, **kwargs):
        raise URLError("no route to the host")

    monkeypatch.setattr("torch.hub.download_url_to_file", no_route)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("WANDB_MODE", "offline")
