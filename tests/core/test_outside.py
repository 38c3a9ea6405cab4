"""Fetching and loading outside parts, and saved models that refer to them."""

import json
import shutil

import pytest
import torch
from diffusers import UNet2DModel
from safetensors.torch import load_file, save_file
from torch import nn

from diffusion_core import CheckpointError, weights
from diffusion_core.config import Config
from diffusion_core.hub import Origin
from diffusion_core.model_folder import locate
from diffusion_core.pretrained import Pretrained, check_saved, load_saved
from diffusion_core.weights import load_into, load_outside, origins_of, uninitialized

from .hub_server import go_offline, local_hub

WEIGHTS = "diffusion_pytorch_model.safetensors"
assert_equal = lambda a, b: torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)  # noqa: E731


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)


class Wrapper(Pretrained):
    config_class = Config

    def __init__(self):
        super().__init__()
        self.config, self.module, self.added = Config(), unet(), nn.Linear(2, 2)

    @classmethod
    def around(cls, origin):
        model = cls()
        model.module = load_outside(UNet2DModel, origin)
        return model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture
def base(tmp_path):
    model = unet()
    model.save_pretrained(tmp_path / "base" / "unet")
    (tmp_path / "base" / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return model


def test_only_the_best_weights_of_one_part_are_fetched_and_then_load_offline(
    hub, base, tmp_path, monkeypatch
):
    for decoy in "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.fp16.safetensors", WEIGHTS:
        (tmp_path / "base" / decoy).write_text(decoy)
    commit = hub.publish("someone/base", tmp_path / "base")
    origin = Origin.of("someone/base") / "unet"
    assert (origin.revision, origin.licence(), origin.has("config.json")) == (commit, "apache-2.0", True)
    assert_equal(load_outside(UNet2DModel, origin), base)
    assert sorted(hub.downloads) == ["README.md", "unet/config.json", f"unet/{WEIGHTS}"]
    assert Origin.of(origin.fetch()) == origin

    go_offline(monkeypatch)
    assert_equal(load_outside(UNet2DModel, Origin.of("someone/base", "unet")), base)
    with pytest.raises(CheckpointError, match=r"cached copy .* has no weights .* HF_HUB_OFFLINE"):
        Origin.of("someone/base").weights_files()


@pytest.mark.parametrize("form", ["shards", "bin", "half", "half variant", "old names"])
def test_every_form_of_weights_loads(form, tmp_path):
    base = unet().half() if "half" in form else unet()
    options = {"shards": {"max_shard_size": "9KB"}, "bin": {"safe_serialization": False}}.get(form, {})
    base.save_pretrained(tmp_path, variant="fp16" if form == "half variant" else None, **options)
    if form == "old names":
        renamed = {
            k.replace("to_q", "query").replace("to_out.0", "proj_attn"): v
            for k, v in base.state_dict().items()
        }
        assert renamed.keys() != base.state_dict().keys()
        save_file(renamed, tmp_path / WEIGHTS)
    assert_equal(load_outside(UNet2DModel, Origin.of(tmp_path)), base.float())
    load_into(filled := unet(), Origin.of(tmp_path))
    assert_equal(filled, base)


@pytest.mark.parametrize(
    "change", [{"conv_in.bias": None}, {"conv_in.bias": torch.ones(3)}, {"odd": torch.ones(3)}]
)
def test_weights_that_do_not_fit_are_refused(change, base, tmp_path):
    tensors = {name: tensor for name, tensor in (base.state_dict() | change).items() if tensor is not None}
    save_file(tensors, tmp_path / "base" / "unet" / WEIGHTS)
    for load in lambda origin: load_outside(UNet2DModel, origin), lambda origin: load_into(unet(), origin):
        with pytest.raises(CheckpointError, match=next(iter(change))):
            load(Origin.of(tmp_path / "base", "unet"))


def test_a_bin_file_with_more_than_tensors_is_refused(tmp_path):
    torch.save({"weight": nn.Linear(1, 1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="more than tensors"):
        load_into(nn.Linear(1, 1), Origin.of(tmp_path))


@pytest.mark.parametrize("find", [Origin.of, locate])
@pytest.mark.parametrize(
    ("source", "refusal", "message"),
    [
        ("someone/typo", None, "does not exist, or it is private"),
        ("someone/base@v9", None, "no such revision"),
        ("someone/base", (403, "GatedRepo"), "gated: accept its terms"),
        ("someone/base", (401, "Invalid credentials in Authorization header"), "refused .* Check your token"),
    ],
)
def test_each_refusal_has_its_own_message(find, source, refusal, message, hub, tmp_path):
    hub.publish("someone/base", tmp_path)
    hub.refusal = refusal
    with pytest.raises(CheckpointError, match=message):
        find(source)


@pytest.mark.parametrize("find", [Origin.of, locate])
def test_a_hub_out_of_reach_is_named(find, hub):
    hub.shutdown()
    hub.socket.shutdown(2)  # The port stays ours, and refuses connections.
    with pytest.raises(CheckpointError, match="cannot be reached"):
        find("someone/base")


def test_a_run_on_the_hub_is_fetched_without_what_only_training_needs(hub, tmp_path):
    for file in (
        "decoder/model.safetensors",
        "checkpoints/decoder/model.safetensors",
        "prior/step-000000004.safetensors",
        *("prior/latest.safetensors", "replay/samples.safetensors", "prior.damaged/model.safetensors"),
    ):
        (tmp_path / "run" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / file).write_text(file)
    hub.publish("someone/run", tmp_path / "run")
    locate("someone/run")
    assert hub.downloads == ["decoder/model.safetensors"]


def test_a_model_stores_what_differs_from_the_commit_that_it_began_as(hub, base, tmp_path):
    hub.publish("someone/base", tmp_path / "base")
    model = Wrapper.around(Origin.of("someone/base", "unet"))
    model.module.conv_in.bias.data += 1
    model.save_pretrained(tmp_path / "first", refer="hub")
    Wrapper.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second", refer="hub")
    stored = load_file(tmp_path / "second" / "model.safetensors")
    assert stored.keys() == {"module.conv_in.bias", "added.weight", "added.bias"}

    unet().save_pretrained(tmp_path / "base" / "unet")
    hub.publish("someone/base", tmp_path / "base")
    shutil.rmtree(tmp_path / "cache")
    assert_equal(Wrapper.from_pretrained(tmp_path / "second"), model)

    model.save_pretrained(tmp_path / "whole")
    assert load_file(tmp_path / "whole" / "model.safetensors").keys() == model.state_dict().keys()
    assert "bases" not in json.loads((tmp_path / "whole" / "config.json").read_text())


def test_our_own_model_on_the_hub_is_a_base_too(hub, tmp_path):
    (model := Wrapper()).save_pretrained(tmp_path / "ours")
    hub.publish("someone/ours", tmp_path / "ours")
    Wrapper.from_pretrained("someone/ours").save_pretrained(tmp_path / "run", refer="hub")
    assert load_file(tmp_path / "run" / "model.safetensors") == {}
    assert_equal(Wrapper.from_pretrained(tmp_path / "run"), model)


def test_a_base_in_a_folder_is_copied_unless_asked_and_is_then_watched(base, tmp_path):
    model = Wrapper.around(Origin.of(tmp_path / "base", "unet"))
    model.save_pretrained(tmp_path / "copy", refer="hub")
    model.save_pretrained(tmp_path / "slim", refer="any")
    assert len(load_file(tmp_path / "slim" / "model.safetensors")) == 2
    assert_equal(Wrapper.from_pretrained(tmp_path / "slim"), model)

    unet().save_pretrained(tmp_path / "other" / "unet")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match=r"which is not there. Put the base back"):
        Wrapper.from_pretrained(tmp_path / "slim")
    (tmp_path / "other").rename(tmp_path / "base")
    with pytest.raises(CheckpointError, match="have changed since"):
        Wrapper.from_pretrained(tmp_path / "slim")
    assert_equal(Wrapper.from_pretrained(tmp_path / "copy"), model)


def test_a_model_never_refers_to_the_file_that_it_replaces(tmp_path):
    (model := Wrapper()).save_pretrained(tmp_path)
    Wrapper.from_pretrained(tmp_path).save_pretrained(tmp_path, refer="any")
    assert_equal(Wrapper.from_pretrained(tmp_path), model)


def test_loading_in_batches_or_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BATCH_BYTES", 1)
    (model := Wrapper()).save_pretrained(tmp_path)
    assert_equal(Wrapper.from_pretrained(tmp_path), model)
    grown = Wrapper()
    grown.new = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=r"new\.weight is absent"):
        load_saved(grown, tmp_path)
    load_saved(grown, tmp_path, partial=True)
    assert_equal(grown.module, model.module)
    assert origins_of(grown) == []


def test_altered_weights_are_named_and_files_without_checksums_load(tmp_path):
    (model := Wrapper()).save_pretrained(tmp_path)
    check_saved(tmp_path)
    file = tmp_path / "model.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    for read in Wrapper.from_pretrained, check_saved:
        with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged.* fails its checksum"):
            read(tmp_path)
    save_file(model.state_dict(), file)
    assert_equal(Wrapper.from_pretrained(tmp_path), model)


def test_uninitialized_modules_draw_no_random_numbers():
    state = torch.get_rng_state()
    with uninitialized():
        nn.Sequential(unet(), nn.Embedding(3, 3), nn.MultiheadAttention(4, 2))
    assert torch.equal(torch.get_rng_state(), state)
