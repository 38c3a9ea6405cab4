import pickle
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.version import Version

from dalle2_train.legacy.importing.checkpoint import Contents
from dalle2_train.legacy.importing.pickles import Inert, open_pickle
from diffusion_core import CheckpointError

from .checkpoints import save


class TouchesWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool])
def test_reads_views_parameters_and_scalars(tmp_path, dtype):
    whole = (10 * torch.randn(4, 6)).to(dtype)
    tensors = [whole, whole.T, whole[1:3, ::2], whole[2, 3], whole[:0], torch.nn.Parameter(whole, False)]
    with open_pickle(save(tmp_path, tensors)) as stored:
        for ours, theirs in zip(stored, tensors, strict=True):
            torch.testing.assert_close(ours.read(), theirs.data, atol=0, rtol=0)


def test_objects_are_left_inert_and_nothing_is_called(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    objects = [
        TouchesWhenLoaded(tmp_path / "touched"),
        torch.optim.AdamW([weight]),
        defaultdict(dict, a={}),
        Version("1.1.0"),
    ]
    with open_pickle(save(tmp_path, {"objects": objects, "weight": weight})) as stored:
        assert all(isinstance(item, Inert) for item in stored["objects"])
        assert stored["weight"].read().tolist() == [1, 1]
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("version", ["1.1.0", Version("1.1.0")])
def test_reads_the_stated_version(tmp_path, version):
    file = save(tmp_path, {"version": version, "model": {"net.query": torch.ones(1)}})
    with open_pickle(file) as stored:
        assert Contents(stored, file).stated_version == "1.1.0"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_damaged_file_is_refused_or_read_right(tmp_path, place, cut):
    tensor = torch.arange(300.0)
    file = save(tmp_path, {"x": tensor})
    data = bytearray(file.read_bytes())
    index = int(place * len(data))
    data[index] ^= 0xFF
    file.write_bytes(data[:index] if cut else data)
    try:
        with open_pickle(file) as stored:
            assert torch.equal(stored["x"].read(), tensor)
    except CheckpointError as error:
        assert str(file) in str(error)
    else:
        assert not cut


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not in the zip format"),
        (pickle.dumps({}), "not in the zip format"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "cut short"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(CheckpointError, match=message), open_pickle(tmp_path / "model.pth"):
        pass


def test_a_missing_file_a_folder_and_a_zipped_checkpoint_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        archive.write(save(tmp_path, {}), "model.pth")
    for name, message in (("absent", "does not exist"), ("", "is a folder"), ("packed.zip", "Unpack it")):
        with pytest.raises(CheckpointError, match=message), open_pickle(tmp_path / name):
            pass
