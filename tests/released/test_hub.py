"""Released models by their Hub ids, from a mock of the Hub."""

import shutil

import pytest
import torch

from dalle2_train import DALLE2

from ..core.hub_server import go_offline, local_hub
from ..pipeline.command import run

KARLO = "kakaobrain/karlo-v1-alpha"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


def test_karlo_fetches_one_set_of_weights_and_its_image_tower_when_needed(
    hub, repositories, tmp_path, monkeypatch
):
    folder = shutil.copytree(repositories.karlo, tmp_path / "karlo")
    for spare in "diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors":
        (folder / "decoder" / spare).write_bytes(b"spare")
    hub.publish(KARLO, folder)
    hub.publish(f"{KARLO}-image-variations", repositories.karlo_variations)

    model = DALLE2.from_pretrained(KARLO)
    weights = [file for file in hub.downloads if file.endswith((".safetensors", ".bin"))]
    parts = ["decoder", "prior", "super_res_first", "super_res_last", "text_encoder", "text_proj"]
    assert sorted(file.partition("/")[0] for file in weights) == parts
    hub.downloads.clear()
    assert model.variations(torch.rand(1, 3, 16, 16), timesteps=(1, 1)).shape == (1, 3, 16, 16)
    assert [file for file in hub.downloads if file.endswith(".safetensors")] == [
        "image_encoder/model.safetensors"
    ]

    go_offline(monkeypatch)
    assert DALLE2.from_pretrained(KARLO).config == model.config


def test_kandinskys_card_names_its_prior(hub, repositories, tmp_path, capsys, caplog):
    folder = shutil.copytree(repositories.kandinsky, tmp_path / "decoder")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nprior:\n- some/prior\n---\n")
    hub.publish("some/decoder", folder)
    hub.publish("some/prior", repositories.kandinsky_prior)
    assert run(capsys, "generate", "some/decoder", "a dog", "--steps", 1, "--out", tmp_path / "out")[0] == 0
    assert "some/decoder is released under the licence 'apache-2.0'" in caplog.text
    assert "some/prior states no licence" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("some/files", (), "no model_index.json"), (KARLO, ("--sampler", "euler"), "unknown sampler")],
)
def test_a_mistake_downloads_no_weights(hub, repositories, tmp_path, capsys, name, options, words):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "model.safetensors").write_bytes(b"large")
    hub.publish("some/files", tmp_path / "files")
    hub.publish(KARLO, repositories.karlo)
    status, _, error = run(capsys, "generate", name, "a dog", *options, "--out", tmp_path / "out")
    assert (status, hub.downloads) == (2, [])
    assert words in error
