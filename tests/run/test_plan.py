"""Presets, sizes and the split of the time, without training."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dalle2_clip_adapters import CLIP
from dalle2_data import open_source
from dalle2_prior import DiffusionPrior
from dalle2_train.stages.cascade import cascade_sizes
from dalle2_train.workflow.config import PRESETS, TUNING_PRESETS, load_preset, parse_assignment
from dalle2_train.workflow.origin import Inheritance
from dalle2_train.workflow.request import Request
from dalle2_train.workflow.resolving import Hardware, choose_preset, defaults, fitted
from dalle2_train.workflow.runner import stage_budget
from dalle2_unet import Decoder
from diffusion_core.errors import CheckpointError

from .samples import write_pictures

NAMES = [name for name in PRESETS if name not in TUNING_PRESETS]
LAPTOP = Hardware(processes=1, gpus=0, cores=2)


def planned(data, *options, image_size=None, command="run", hardware=LAPTOP):
    request = Request(command, str(data), tuple(map(parse_assignment, options)), image_size)
    source = open_source(data)
    return fitted(request.laid_on(defaults(request, source, hardware, Inheritance({}))), source, None)


@pytest.mark.parametrize("size", [None, 256])
@pytest.mark.parametrize("preset", NAMES)
def test_every_preset_builds(pictures, uncaptioned, preset, size):
    config = planned(pictures, f"preset={preset}", image_size=size or (1024 if preset == "paper" else 64))
    bare = planned(uncaptioned, f"preset={preset}", image_size=64, command="vqgan")
    with torch.device("meta"):
        decoder = Decoder.from_config(config.decoder.model)
        if size is None:
            clip, prior = CLIP.from_config(config.clip.model), DiffusionPrior.from_config(config.prior.model)
            assert clip.dim_latent == prior.image_embed_dim == decoder.unets[0].config.image_embed_dim
            assert Decoder.from_config(bare.decoder.model).config.unconditional
    assert size is None or decoder.stages[-1].plan.size == (size, size)
    assert bare.vqgan.model.image_size == bare.decoder.model.image_sizes[0]
    assert type(config).model_validate(config.model_dump(mode="json")).model_dump() == config.model_dump()


def test_the_papers_cascade(pictures):
    assert planned(pictures, "preset=paper", image_size=1024).decoder.model.image_sizes == (64, 256, 1024)


@given(st.sampled_from([16, 32, 64]), st.integers(8, 4096))
def test_a_cascade_ends_at_the_size_and_grows_at_most_fourfold(first, size):
    sizes = cascade_sizes(first, size)
    assert sizes[-1] == size and sizes[0] <= 1.5 * first
    assert all(small < large <= 4 * small for small, large in pairwise(sizes))


def test_the_preset_follows_the_device_the_time_and_the_data():
    assert choose_preset(gpus=0, cores=2, minutes=None, samples=10**6) == "tiny"
    assert choose_preset(gpus=1, cores=8, minutes=None, samples=10**6) == "small"
    assert choose_preset(gpus=8, cores=8, minutes=1440, samples=10**6) == "base"
    assert choose_preset(gpus=8, cores=8, minutes=1440, samples=1000) == "small"


def test_sizes_and_batches_do_not_outgrow_the_data(pictures):
    config = planned(pictures, hardware=Hardware(processes=2, gpus=2, cores=8, neighbours=2))
    assert config.decoder.model.image_sizes == (16,) and config.data.workers == 4
    assert {stage.batch_size for stage in config.stages.values()} == {12}


def test_the_defaults_follow_the_samples_that_are_used(tmp_path):
    data = write_pictures(tmp_path, 120)
    assert planned(data).data.held_out == 6
    config = planned(data, "data.max_samples=5")
    assert config.data.held_out == 0 and {stage.batch_size for stage in config.stages.values()} == {5}


def test_a_share_that_rounds_to_no_sample_counts_as_none_held_out(pictures):
    assert planned(pictures, "data.held_out=0.01").data.held_out == 0
    assert planned(pictures, "data.held_out=0.1").data.held_out == 0.1


def test_the_larger_presets_divide_tinys_rate_by_the_root_of_the_width():
    def scaled_rates(name):
        preset = load_preset(name)
        unets = zip(preset["decoder"]["model"]["unets"], preset["decoder"]["train"], strict=True)
        stages = [(unet["dim"], training) for unet, training in unets]
        stages.append((preset["prior"]["model"]["net"]["dim"], preset["prior"]["train"]))
        stages.append((preset["clip"]["model"]["dim_text"], preset["clip"]["train"]))
        assert all(training["optimizer"] == "muon" for _, training in stages)
        return [training["lr"] * width**0.5 for width, training in stages]

    for name in "small", "base":
        assert scaled_rates(name) == pytest.approx(scaled_rates("tiny"), rel=0.05)


@pytest.mark.parametrize("option", ["prior.train", "decoder.train", "decoder.train.0"])
def test_base_has_the_rates_of_adamw_where_an_option_asks_for_it(pictures, option):
    config = planned(pictures, "preset=base", f"{option}.optimizer=adamw")
    assert {(stage.optimizer, stage.lr) for stage in config.stages.values()} == {
        ("adamw", 5e-4),
        ("adamw", 2e-4),
    }


def test_adamw_may_be_asked_for_in_a_list_or_for_a_third_unet(pictures):
    three = "decoder.model.unets.2={dim: 32}", "decoder.model.image_sizes=[8, 16, 32]"
    three += "decoder.model.sample_timesteps=4", "decoder.model.random_crop_sizes=null"
    for options in ["decoder.train=[{optimizer: adamw}]"], [*three, "decoder.train.2.optimizer=adamw"]:
        assert planned(pictures, "preset=base", *options).prior.train.optimizer == "adamw"


def test_copies_are_fetched_for_planning_only_if_they_could_change_the_plan(pictures, tmp_path):
    (damaged := tmp_path / "latest.safetensors").write_text("cut")
    assert planned(pictures, "preset=debug", f"checkpoints.load_from={damaged}").preset == "debug"
    with pytest.raises(CheckpointError, match="damaged"):
        planned(pictures, "preset=tiny", f"checkpoints.load_from={damaged}")


def test_places_are_remembered_by_their_absolute_paths(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = planned(
        pictures, "checkpoints.copy_to=[kept, hf://us/art]", "checkpoints.load_from=old"
    ).checkpoints
    assert saving.copy_to == (f"{tmp_path}/kept", "hf://us/art") and saving.load_from == f"{tmp_path}/old"


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("mps", 0), ("cpu", 0)])
def test_a_laptops_gpu_gets_the_presets_of_a_laptop(device, gpus):
    assert Hardware.of(SimpleNamespace(num_processes=1, device=torch.device(device))).gpus == gpus


def test_each_stage_gets_its_share_of_the_time_that_is_left(pictures):
    shares = "clip.train.share=1", "prior.train.share=1", "decoder.train.share=3"
    config = planned(pictures, "preset=debug", "minutes=10", *shares)

    def seconds(stage, stages=("clip", "prior", "unet1"), **spent):
        return stage_budget(config, stages, stage, spent, samples=25).seconds

    assert seconds("clip") == pytest.approx(120)
    assert seconds("prior", clip=40) == pytest.approx(140)
    assert seconds("unet1", clip=40, prior=160, unet1=7) == pytest.approx(400)
    assert seconds("prior", ["prior"], clip=40) == pytest.approx(600)
    assert 0 < seconds("unet1", clip=900) < 1


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["steps=7"], 7),
        (["steps=7", "prior.train.steps=3"], 3),
        (["prior.train.steps=3", "steps=7"], 7),
        (["prior.train.epochs=2.5"], 2500),
        (["prior.train.epochs=2.5", "prior.train.steps=9"], 9),
        (["minutes=1"], None),
        (["minutes=1", "prior.train.max_epochs=2"], 2000),
        (["minutes=1", "prior.train.max_epochs=0.01"], 300),
    ],
)
def test_the_last_limit_given_holds(pictures, options, steps):
    config = planned(pictures, "preset=debug", *options)
    assert stage_budget(config, ["prior"], "prior", {}, samples=8000).steps == steps
