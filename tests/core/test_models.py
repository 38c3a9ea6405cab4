"""Configs, model files and the frozen CLIP."""

import copy
import json

import pytest
import torch
from torch import nn

from diffusion_core import CheckpointError, ConfigError, InputError
from diffusion_core.checks import check_tensor
from diffusion_core.clip import ClipConditioned, fingerprint
from diffusion_core.config import Config
from diffusion_core.files import atomic_path, read_json
from diffusion_core.layers import Standardizer, sinusoidal_features
from diffusion_core.options import ClipConditionedConfig
from diffusion_core.pretrained import write_tensors


class ToyConfig(ClipConditionedConfig):
    width: int = 2


class Outer(Config):
    toys: tuple[ToyConfig, ...]


class Toy(ClipConditioned):
    config_class = ToyConfig

    def __init__(self, clip=None, **options):
        super().__init__()
        self.config = ToyConfig(**options)
        self.conv = nn.Conv2d(2, self.config.width, 3).to(memory_format=torch.channels_last)
        self.attach_clip(clip)


class ToyClip(nn.Linear):
    embed_text = embed_image = None

    def __init__(self):
        super().__init__(2, 2)
        self.identity = fingerprint(self)


def test_config_errors_give_the_path_and_the_nearest_name():
    with pytest.raises(ConfigError, match=r"toys\.1: unknown option 'widht'\. Did you mean 'width'"):
        Outer(toys=[{}, {"widht": 3}])
    with pytest.raises(ConfigError, match=r"toys\.0\.width is 'wide', but should be a valid integer"):
        Outer.model_validate({"toys": [{"width": "wide"}]})


def test_a_saved_model_comes_back_whole_without_moving_the_random_stream(tmp_path):
    model = Toy(width=5)
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = Toy.from_pretrained(tmp_path)
    assert (loaded.config, fingerprint(loaded)) == (model.config, fingerprint(model))
    assert torch.equal(state, torch.get_rng_state())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"packages": {"dalle2-diffusion-core": "9.0.0"}}, "Upgrade dalle2-diffusion-core to 9.0.0"),
        ({"model": "Decoder"}, "holds a Decoder, not a Toy"),
        ({"config": {"width": 3}}, r"conv.weight is \(2, 2, 3, 3\) in the file and \(3, 2, 3, 3\)"),
    ],
)
def test_files_that_do_not_fit_are_refused(tmp_path, change, message):
    Toy().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change), encoding="utf-8-sig")
    with pytest.raises(CheckpointError, match=message):
        Toy.from_pretrained(tmp_path)


def test_cut_weights_and_a_missing_folder_are_named(tmp_path):
    Toy().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(CheckpointError, match="safetensors is missing or damaged"):
        Toy.from_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="is not a folder"):
        Toy.from_pretrained(tmp_path / "absent")


def test_a_hub_id_is_fetched_without_its_pickles(tmp_path, monkeypatch):
    model, asked = Toy(), []
    model.save_pretrained(tmp_path / "toy")

    def download(repo, allow_patterns, **_):
        asked.append((repo, allow_patterns[:2]))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert fingerprint(Toy.from_pretrained("someone/toys", subfolder="toy")) == fingerprint(model)
    assert asked == [("someone/toys", ["toy/*.json", "toy/*.safetensors"])]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    target = tmp_path / "notes.txt"
    target.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(target) as draft:
        draft.write_text("ne")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_clip_moves_with_its_model_but_is_never_trained_saved_or_copied():
    clip = ToyClip()
    model = Toy(clip).train().double()
    assert (clip.training, clip.weight.requires_grad, clip.weight.dtype) == (False, False, torch.float64)
    assert list(model.state_dict()) == ["conv.weight", "conv.bias"]
    assert copy.deepcopy(model).clip is clip


def test_another_clip_is_refused(tmp_path):
    clip = ToyClip()
    Toy(clip).save_pretrained(tmp_path)
    assert Toy.from_pretrained(tmp_path, clip=clip).clip is clip
    with pytest.raises(InputError, match="different CLIPs"):
        Toy.from_pretrained(tmp_path, clip=ToyClip())


def test_a_wrong_tensor_is_named_with_what_was_expected():
    with pytest.raises(
        InputError, match=r"x is uint8 of shape \(2, 3\), .* float tensor of shape \(batch, 3\)"
    ):
        check_tensor("x", torch.zeros(2, 3, dtype=torch.uint8), ("batch", 3))


def test_time_features_tell_late_timesteps_apart_under_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        features = sinusoidal_features(torch.tensor([997, 998, 999]), 8)
    assert torch.allclose(features[:, 0], torch.tensor([997.0, 998, 999]).sin())


def test_the_standardizer_whitens_each_feature_and_spares_constant_ones():
    x = torch.cat((0.5 + 0.1 * torch.randn(500, 3), torch.ones(500, 1)), 1)
    standardizer = Standardizer(4)
    standardizer.fit(x)
    assert standardizer(x).std(0).tolist() == pytest.approx([1, 1, 1, 0], abs=0.01)
    assert torch.allclose(standardizer.undo(standardizer(x)), x, atol=1e-6)
    assert standardizer(x + 0.1).abs().max() < 10


def test_a_write_that_the_system_refuses_raises_its_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        write_tensors(tmp_path / "absent" / "model.safetensors", {"a": torch.zeros(1)})


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"a": {"lr": 1, "wd": 2, "lr": 3}}')
    with pytest.raises(CheckpointError, match="gives 'lr' twice"):
        read_json(tmp_path / "config.json")


def test_true_is_not_read_as_a_number():
    class Options(Config):
        dropout: float | None = None
        either: bool | int = 0

    assert Options(dropout=False, either=True).to_dict() == {"dropout": 0, "either": True}
    with pytest.raises(ConfigError, match="dropout: it is true, but should be a number"):
        Options(dropout=True)
