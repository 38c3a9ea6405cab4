import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dalle2_train
from dalle2_train import compatibility
from dalle2_train.engine.checkpoints.file import Checkpoint, read_record, write_checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import CheckpointConfig, EngineConfig
from dalle2_train.engine.engine import Engine
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.versions import DISTRIBUTIONS

from .toy import assert_same, toy, train

OFTEN = CheckpointConfig(every_steps=4)


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


DAMAGE = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[:-100],
    "weight altered": lambda content: flip(content, len(content) - 1000),
    "record altered": lambda content: content.replace(b'position\\": 48', b'position\\": 49'),
}


def test_awkward_tensors_come_back_as_they_were(tmp_path):
    tied = torch.randn(3, 2)
    tensors = {
        "tied": tied,
        "again": tied,
        "row": tied[1],
        "kernel": torch.randn(2, 3, 2, 2).bfloat16().to(memory_format=torch.channels_last),
        "one by one": torch.randn(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "flag": torch.tensor(True),
        "empty": torch.ones(0, 2),
    }
    write_checkpoint(tmp_path / "a", tensors, {})
    assert_same(Checkpoint(tmp_path / "a"), tensors)


@given(st.data())
def test_no_flipped_bit_gives_other_values(tmp_path_factory, data):
    path, tensors = tmp_path_factory.mktemp("flip") / "a", {"w": torch.arange(40.0), "n": torch.tensor([3])}
    write_checkpoint(path, tensors, {"step": 7})
    content = path.read_bytes()
    path.write_bytes(flip(content, data.draw(st.integers(0, len(content) - 1))))
    with pytest.raises(CheckpointError):
        Checkpoint(path)


def test_a_checkpoint_holds_each_weight_once_and_says_who_wrote_it(tmp_path, long_ema):
    engine, _ = train(tmp_path, 3, clip_identity="abc")
    path = CheckpointFolder(tmp_path).latest()
    assert sorted(name for name in Checkpoint(path) if "head.weight" in name) == [
        "toy/ema/head.weight",
        "toy/model/head.weight",
        *(f"toy/optimizer/head.weight.{kind}" for kind in ("exp_avg", "exp_avg_sq", "step")),
    ]
    record = read_record(path)
    assert set(record["packages"]) == set(DISTRIBUTIONS.values())
    assert (record["format_version"], record["clip_identity"]) == (2, "abc")
    assert record["metadata"]["config"] == {"clip_identity": "abc"}
    for ema, source in ((True, engine.ema_module), (False, engine.module)):
        assert_same(Checkpoint(path).weights(ema=ema), source.state_dict())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, caplog, damage):
    unbroken, _ = train(tmp_path, checkpoints=OFTEN)
    path = CheckpointFolder(tmp_path).latest()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    resumed, result = train(tmp_path, checkpoints=OFTEN)
    assert f"{path} is damaged" in caplog.text
    assert result.trained and Path(f"{path}.damaged").exists()
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_with_every_checkpoint_damaged_training_does_not_start_over(tmp_path):
    train(tmp_path, 1)
    CheckpointFolder(tmp_path).latest().write_bytes(b"junk")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"Every checkpoint .* is damaged"):
            train(tmp_path, 2)


def test_a_full_disk_loses_nothing_saved(tmp_path):
    train(tmp_path, 4)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .*step-000000008.* intact. Free some space"):
            train(tmp_path, 8, checkpoints=CheckpointConfig(keep_last=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("stamp", "message"),
    [
        ({"format_version": 3}, "format version 3, but this release reads up to 2. Upgrade"),
        ({"packages": {"dalle2-unet": "99.0.0"}}, r"dalle2-unet 99.0.0, but \S+ is installed. Upgrade"),
        ({"packages": {"dalle2-unet": "0.0.1"}}, None),
    ],
)
def test_older_writers_are_accepted_and_newer_ones_refused_not_passed_over(tmp_path, stamp, message):
    train(tmp_path, 8, checkpoints=OFTEN)
    latest = Checkpoint(CheckpointFolder(tmp_path).latest())
    write_checkpoint(latest.path, dict(latest), {**latest.record, **stamp})
    if message is None:
        assert not train(tmp_path, 8)[1].trained
    else:
        with pytest.raises(CheckpointError, match=message):
            train(tmp_path, 8)


def test_a_runs_checkpoint_of_version_1_is_converted_as_it_is_read_and_resumes_exactly(tmp_path):
    def run(folder, **options):
        partner = Engine(toy(seed=1), EngineConfig(use_ema=False))
        engine, _ = train(tmp_path / folder, 8, partners={"discriminator": partner}, **options)
        return engine, partner

    unbroken = run("new", checkpoints=OFTEN)
    new = Checkpoint(CheckpointFolder(tmp_path / "new").path_of(4))
    record = {**new.record, "format_version": 1}
    record["engine"] = record.pop("engines")["toy"]
    path = CheckpointFolder(tmp_path / "old").path_of(4)
    write_checkpoint(path, {name.removeprefix("toy/"): tensor for name, tensor in new.items()}, record)
    assert_same(Checkpoint(path), new)
    for options in (
        {"folder": "moved", "checkpoints": CheckpointConfig(load_from=str(path))},
        {"folder": "old"},
    ):
        for resumed, expected in zip(run(**options), unbroken, strict=True):
            assert_same(resumed.state_dict(), expected.state_dict())


def test_other_files_are_named_for_what_they_are(tmp_path):
    torch.save({}, tmp_path / "old.pth")
    with pytest.raises(CheckpointError, match="dalle2-train import"):
        Checkpoint(tmp_path / "old.pth")
    with pytest.raises(CheckpointError, match="no checkpoint file"):
        Checkpoint(tmp_path)


def test_configs_records_and_the_start_up_check_need_no_torch(tmp_path):
    train(tmp_path, 1)
    program = (
        "import sys, dalle2_train.engine.config, dalle2_train.engine.errors;"
        "import dalle2_train.engine.trackers;"
        "from dalle2_train.engine.checkpoints import file, folder, remote;"
        "from dalle2_train.compatibility import check_siblings; check_siblings();"
        "record = file.read_record(folder.CheckpointFolder(sys.argv[1]).latest());"
        "print([record['step'], int('torch' in sys.modules)])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, os.fspath(tmp_path)])) == [1, 0]


def test_the_start_up_check_has_the_declared_ranges_and_names_a_stray_sibling(monkeypatch):
    project = (Path(__file__).parents[2] / "packages/dalle2-train/pyproject.toml").read_text()
    declared = dict(re.findall(r'"(dalle2-[a-z-]+)(?:\[\w+\])?([<>=][^"]+)"', project))
    assert declared == {DISTRIBUTIONS[name]: allowed for name, allowed in compatibility.RANGES.items()}
    monkeypatch.setitem(compatibility.RANGES, "dalle2_prior", ">=99")
    message = rf"dalle2-train {dalle2_train.__version__} needs dalle2-prior>=99, but [\d.]+ is installed"
    with pytest.raises(InputError, match=message):
        compatibility.check_siblings()
