"""LoRA on released models, by the command, and its exports in peft and diffusers."""

import shutil

import diffusers
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close

from dalle2_data import write_shapes
from dalle2_train import DALLE2

from ..core.hub_server import go_offline, local_hub
from ..released.repositories import TINY, tiny_repositories
from ..run.commands import succeed
from .models import differ, seeds

SETTINGS = ["decoder.train.lr=0.03", "prior.train.lr=0.03", "decoder.train.batch_size=2"]
SETTINGS += ["decoder.model.sample_timesteps=2", "prior.model.sample_timesteps=2"]
SETTINGS += ["evaluation={validation_samples: 2, samples: 2, pictures: 1}"]
FEW_REPLAYED = "--set", "tuning={samples: 2, sample_timesteps: 2}"
FAST = ["--preset", "debug", "--lora", 2, *(word for each in SETTINGS for word in ("--set", each))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_shapes(folder := tmp_path_factory.mktemp("shapes") / "data", 12)
    return folder


def generated(source, **options):
    return DALLE2.from_pretrained(source, **options)("a cat", generator=seeds(0), timesteps=2)


def assert_both_libraries_load(adapter, base, tuned, *inputs, **named):
    """`base` builds diffusers' own network, and `tuned` is ours with the adapter merged."""

    def output(network):
        return network(*inputs, **named)[0]

    expected = output(tuned)
    assert differ(output(base()), expected)
    assert_close(output(PeftModel.from_pretrained(base(), adapter)), expected, atol=1e-4, rtol=1e-4)
    if hasattr(network := base(), "load_lora_adapter"):
        network.load_lora_adapter(str(adapter), weight_name="pytorch_lora_weights.safetensors", prefix=None)
        assert_close(output(network), expected, atol=1e-4, rtol=1e-4)


def test_karlo_from_the_hub(data, tmp_path, monkeypatch):
    karlo, run, slim = tmp_path / "karlo", tmp_path / "run", tmp_path / "slim"
    shutil.copytree(tiny_repositories().karlo, karlo)
    shutil.copytree(
        tiny_repositories().karlo_variations,
        karlo,
        dirs_exist_ok=True,
        ignore=lambda *_: ["model_index.json"],
    )
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        commit = hub.publish("someone/karlo", karlo)
        succeed("run", data, "--out", run, "--from", "someone/karlo", "--steps", 2, *FAST, *FEW_REPLAYED)
        go_offline(monkeypatch)
        assert f"someone/karlo@{commit}" in succeed("inspect", run)
        assert not list((run / "clip").rglob("*.safetensors"))
        for part in "prior", "decoder":
            assert all(
                "lora_" in name for name in load_file(run / part / "model.safetensors") if ".module." in name
            )

        succeed("export", run, "--out", slim)
        succeed("export", run, "--out", tmp_path / "whole", "--merge")
        tuned = DALLE2.from_pretrained(run)
        expected = tuned("a cat", generator=seeds(0), timesteps=2)
        assert_close(generated(slim), expected)
        shutil.rmtree(tmp_path / "cache")
        assert_close(generated(tmp_path / "whole"), expected)

    def loader(cls, part):
        return lambda: cls.from_pretrained(karlo / part)

    base = loader(diffusers.PriorTransformer, "prior")
    text = torch.randn(1, 16), torch.randn(1, TINY.tokens, 16), torch.ones(1, TINY.tokens, dtype=torch.bool)
    assert_both_libraries_load(
        slim / "lora/prior", base, tuned.prior.net.module, torch.randn(1, 16), 5, *text
    )
    base, unet = loader(diffusers.UNet2DConditionModel, "decoder"), tuned.decoder.unets[0].module
    inputs = torch.randn(1, 3, 8, 8), 5, torch.randn(1, 6, 24), torch.randn(1, 32)
    assert_both_libraries_load(slim / "lora/unet1", base, unet, *inputs)
    assert {folder.name for folder in (slim / "lora").iterdir()} == {"prior", "unet1", "unet2"}


def test_a_pixel_unet_in_a_folder_keeps_what_it_gained(data, tmp_path):
    base, run, slim = (
        shutil.copytree(tiny_repositories().ddpm, tmp_path / "base"),
        tmp_path / "run",
        tmp_path / "slim",
    )
    succeed("run", data, "--out", run, "--from", base, "--steps", 8, *FAST)
    succeed("export", run, "--out", slim)
    assert all(
        "lora_" in name for name in load_file(slim / "decoder/model.safetensors") if ".module." in name
    )
    moved = base.rename(tmp_path / "moved")
    assert_close(generated(moved, adapter=slim), generated(run))
