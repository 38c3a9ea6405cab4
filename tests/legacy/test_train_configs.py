"""The predecessor's training configs: read as they are, translated, and trained."""

import json
import shutil

import pytest
import torch
from PIL import Image

from dalle2_train import TrainDecoderConfig, TrainDiffusionPriorConfig, import_checkpoint
from dalle2_train.legacy.translation.request import translate_file
from dalle2_train.workflow.config import merged, nested, sections_in
from dalle2_train.workflow.folder import RunFolder
from dalle2_train.workflow.request import Request
from dalle2_unet import Decoder
from diffusion_core import ConfigError

from ..run.commands import offline, pictures, refuse, same, succeed, weights, write_open_clip  # noqa: F401
from ..run.samples import write_shards
from . import checkpoints

UNET = {"dim": 8, "dim_mults": [1, 2], "attn_heads": 1, "attn_dim_head": 8, "num_resnet_blocks": 1}
DECODER = {
    "decoder": {"unets": [UNET | {"image_embed_dim": 12}, UNET], "image_sizes": [8, 16], "timesteps": 4},
    "data": {
        "webdataset_base_url": "shards/{}.tar",
        "img_embeddings_url": "arrays/img_emb",
        "shard_width": 1,
        "index_width": 2,
        "batch_size": 3,
        "preprocessing": {"RandomResizedCrop": {"size": 16}, "RandomHorizontalFlip": True, "ToTensor": True},
    },
    "train": {"epochs": 2, "lr": [1e-3, 2e-3], "n_sample_images": 2},
    "tracker": {"data_path": "run", "save": {"save_to": "local", "save_latest_to": "kept/latest.pth"}},
}
PRIOR = {
    "prior": {"net": {"dim": 24, "depth": 1, "heads": 1, "dim_head": 8, "max_text_len": 16}, "timesteps": 8},
    "data": {"image_url": "vectors", "meta_url": "words", "batch_size": 4, "num_data_points": 20},
    "train": {"epochs": 2, "eval_timesteps": [2]},
}
OLDER = {
    "unets": DECODER["decoder"]["unets"],
    "decoder": {"image_sizes": [8, 16]},
    "data": {"webdataset_base_url": "shards/{}.tar", "embeddings_url": "arrays/img_emb", "shard_width": 1},
    "train": {"save_all": True, "save_best": False},
    "tracker": {"tracker_type": "wandb", "data_path": "models", "wandb_entity": "us", "wandb_project": "art"},
    "load": {"source": "wandb", "run_path": "us/art/abc", "file_path": "latest.pth", "resume": True},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "shards", beside=tmp_path / "arrays")
    return tmp_path


def written(here, *layers):
    (here / "config.json").write_text(json.dumps(merged(*layers)))
    return here / "config.json"


def translated(here, *layers):
    return translate_file(written(here, *layers), Request("prior" if "prior" in layers[0] else "decoder", ""))


def test_keys_are_attributes_and_sections_build(here):
    config = TrainDecoderConfig.from_json_path(written(here, DECODER))
    assert (config.data.splits.train, config.train.lr, config.tracker.data_path) == (
        0.75,
        [1e-3, 2e-3],
        "run",
    )
    assert config.data.img_preproc(Image.new("RGB", (40, 30))).shape == (3, 16, 16)
    assert len(config.decoder.create().unets) == 2
    assert TrainDiffusionPriorConfig.from_json_path(written(here, PRIOR)).prior.create().image_embed_dim == 24


def test_a_decoder_config_becomes_our_config(here, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    changes = {
        "data": {
            "splits": {"train": 0.7, "val": 0.2, "test": 0.1},
            "preprocessing": {"RandomHorizontalFlip": False},
        },
        "train": {"epoch_samples": 50, "save_every_n_samples": 60, "unet_training_mask": [False, True]},
    }
    request, out, _ = translated(here, DECODER, changes)
    config = request.laid_on({})
    assert (request.data, request.unets, str(out)) == (f"{here}/shards/{{0..1}}.tar", (2,), "run")
    assert [(each.lr, each.steps, each.decay_share, each.warmup_steps) for each in config.decoder.train] == [
        (1e-3, 17, 0, 0),
        (2e-3, 17, 0, 0),
    ]
    assert (config.data.held_out, config.checkpoints.every_steps) == (0.3, 10)
    assert (config.data.augmentation.flip_prob, config.data.augmentation.crop_scale) == (0, (0.08, 1))


def test_the_older_layout(here):
    request, out, notices = translated(here, OLDER)
    assert request.get("init_from") == "wandb://us/art/runs/abc/latest.pth" and str(out) == "models"
    assert request.get("data.image_embeddings") == f"{here}/arrays/img_emb"
    assert (request.get("tracker.wandb.entity"), request.get("tracker.wandb.project")) == ("us", "art")
    assert request.options[0]["checkpoints"]["keep_last"] is None
    assert any("save_best has no effect" in notice for notice in notices)


def keys_of(section, path=""):
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        if path or name not in ("decoder", "prior"):
            yield from keys_of(inner[0], f"{path}{name}.") if inner else [(f"{path}{name}", field)]


# Values of the keys that a number, a flag or a word does not fit.
OTHER_VALUES = {
    "data.webdataset_base_url": "shards/{}.tgz",
    "data.preprocessing": {"RandomResizedCrop": {"scale": [0.5, 1]}},
    "data.start_shard": 1,
    "data.end_shard": 0,
    "data.shard_width": 2,
    "train.device": "cpu",
    "train.ema_beta": 0.5,
    "train.unet_training_mask": [True, False],
    "train.eval_timesteps": [3],
    "tracker.log.log_type": "wandb",
    "tracker.save.save_type": "model",
    "tracker.save.save_latest_to": "other/latest.pth",
    **{f"evaluate.{metric}": {} for metric in ("FID", "IS", "KID", "LPIPS")},
}
CHANGED_TOGETHER = {
    **{
        f"data.splits.{name}": {"data": {"splits": {"train": 0.5, "val": 0.3, "test": 0.2}}}
        for name in ("train", "val", "test")
    },
    "tracker.load.load_from": {"tracker": {"load": {"load_from": "local", "file_path": "old.pth"}}},
    "tracker.save.save_to": {"tracker": {"save": {"save_to": "huggingface", "huggingface_repo": "us/art"}}},
}


@pytest.mark.parametrize(
    ("kind", "file"), [(TrainDecoderConfig, DECODER), (TrainDiffusionPriorConfig, PRIOR)]
)
def test_every_key_takes_effect_or_is_named(here, kind, file):
    for name in "0.tgz", "00.tar":
        (here / "shards" / name).touch()
    plain = translated(here, file)
    for path, field in keys_of(kind):
        value = "word" if "str" in str(field.annotation) else 7
        values = [True, False] if isinstance(field.default, bool) else [OTHER_VALUES.get(path, value)]
        outcomes = [
            translated(here, file, CHANGED_TOGETHER.get(path) or nested(path, each)) for each in values
        ]
        changed = any((request, out) != plain[:2] for request, out, _ in outcomes)
        assert changed or any(path in notice for *_, notices in outcomes for notice in notices), path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"epochs": "many"}}, "train.epochs is 'many'"),
        ({"data": {"preprocessing": {"RandomHorizontalFlipp": True}}}, "Did you mean 'RandomHorizontalFlip'"),
        ({"data": {"splits": {"train": 0.9}}}, "add up to 1.15"),
        ({"data": {"shard_width": 5}}, "no shard from .*00000.tar"),
        ({"data": {"webdataset_base_url": "shards"}}, "one {} for"),
        ({"data": {"webdataset_base_url": "pipe:cat {}.tar"}}, "end_shard"),
        ({"train": {"lr": [1, 2, 3]}}, "train.lr has 3 values"),
        ({"train": {"unet_training_mask": [False, False]}}, "no Unet"),
        ({"tracker": {"load": {"load_from": "url"}}}, "needs url"),
        ({"tracker": {"save": {"save_to": "wandb"}}}, "wandb_run_path"),
    ],
)
def test_a_mistake_is_named(here, change, message):
    with pytest.raises(ConfigError, match=message):
        translated(here, DECODER, change)


@pytest.mark.parametrize(
    ("file", "sections"),
    [
        (DECODER, "decoder data data.splits train evaluate tracker tracker.log tracker.load tracker.save"),
        (PRIOR, "prior prior.net data train"),
    ],
)
def test_a_leftover_key_in_any_section_only_gets_a_notice(here, file, sections):
    plain, *_ = translated(here, file)
    for path in ["leftover", *(f"{section}.leftover" for section in sections.split())]:
        request, _, notices = translated(here, file, nested(path, 1))
        assert request == plain
        assert f"{path} has no effect: there is no such key." in notices


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("train.save_all", True),
        ("tracker.tracker_type", "wandb"),
        ("load", {"source": "local", "file_path": "old.pth"}),
        ("data.embeddings_url", "elsewhere"),
        ("unets", [UNET]),
    ],
)
def test_an_older_key_gives_way_to_the_one_that_replaced_it(here, path, value):
    newer = merged(DECODER, {"tracker": {"log": {"log_type": "console"}, "load": {"load_from": None}}})
    request, _, notices = translated(here, newer, nested(path, value))
    assert request == translated(here, newer)[0]
    assert any(each.startswith(f"{path} has no effect: it is the older form") for each in notices)


def test_shards_with_gaps_and_more_digits_than_their_width(here):
    for number in 3, 9, 10, 11, 12:
        (here / "shards" / f"{number}.tar").touch()
    request, _, notices = translated(here, DECODER, {"data": {"start_shard": 1, "end_shard": 11}})
    assert request.data == f"{here}/shards/{{1,3,9,{{10..11}}}}.tar"
    assert any("11 shards up to data.end_shard, 5 exist" in notice for notice in notices)


def test_the_places_of_saves(here):
    saves = [
        {"save_to": "wandb", "wandb_run_path": "us/art/abc", "save_best_to": "best.pth"},
        {"save_to": "huggingface", "huggingface_repo": "us/art", "save_latest_to": "a/b/step_{step}.pth"},
        {"save_to": "local", "save_latest_to": "latest.pth"},
    ]
    places = translated(here, DECODER, {"tracker": {"save": saves}})[0].get("checkpoints.copy_to")
    assert places == ["wandb://us/art", "hf://us/art/a/b", f"{here}/checkpoints"]


def test_a_decoder_config_trains_resumes_and_goes_on_from_its_copies(here):
    config = written(here, DECODER)
    assert "dalle2-train decoder" in refuse("prior", "--config_file", config)
    printed = succeed("decoder", "--config_file", config)
    assert "RandomResizedCrop.size has no effect" in printed and "3 held out" in printed
    assert [done["steps"] for done in RunFolder(here / "run").finished.values()] == [6, 6]
    assert "unet2: finished earlier" in succeed("decoder", "--config_path", config)

    load = {"load_from": "local", "file_path": "kept/checkpoints/unet1/latest.safetensors"}
    config = written(here, DECODER, {"tracker": {"load": load}, "train": {"lr": 0}})
    succeed("decoder", "--config_file", config, "--out", "elsewhere")
    assert same(weights(here / "elsewhere", "decoder"), weights(here / "run", "decoder"))


def test_a_prior_config_trains_on_embeddings_and_captions_that_lie_apart(here, pictures):  # noqa: F811
    clip = write_open_clip(here / "clip")
    succeed("embed", pictures, "--out", "embedded", "--clip", clip)
    (here / "embedded" / "img_emb").rename("vectors")
    (here / "embedded" / "metadata").rename("words")
    assert "--clip" in refuse("prior", "--config_file", written(here, PRIOR))
    config = written(here, PRIOR, {"prior": {"clip": {"make": "open_clip", "model": str(clip)}}})
    assert "5 held out" in succeed("prior", "--config_file", config)
    assert RunFolder(here / ".tracker_data").finished["prior"]["steps"] == 8


def test_an_x_clip_embeds_on_the_fly(here):
    pytest.importorskip("x_clip")
    sizes = {"dim_text": 8, "dim_image": 8, "dim_latent": 12, "text_enc_depth": 1, "visual_enc_depth": 1}
    clip = {"make": "x-clip", "base_model_kwargs": sizes | {"visual_image_size": 16, "visual_patch_size": 8}}
    config = written(here, DECODER, {"decoder": {"clip": clip}, "data": {"img_embeddings_url": None}})
    assert "random weights" in succeed("decoder", "--config_file", config, "--steps", 1)
    assert RunFolder(here / "run").config.data.embeddings == "on_the_fly"


def test_load_starts_from_the_predecessors_weights(here):
    file = checkpoints.save(here, checkpoints.trainer_save("decoder"))
    write_shards(here / "wider", beside=here / "wider_arrays", width=checkpoints.WIDTH)
    changes = {
        "data": {"webdataset_base_url": "wider/{}.tar", "img_embeddings_url": "wider_arrays/img_emb"},
        "train": {"lr": 0, "epochs": 1},
        "tracker": {"load": {"load_from": "local", "file_path": file.name}},
    }
    config = written(here, DECODER | checkpoints.config("decoder"), changes)
    assert "starts from the weights" in succeed("decoder", "--config_file", config)
    assert checkpoints.matches(Decoder.from_pretrained(here / "run" / "decoder"), "decoder")
    file.unlink()
    assert "finished earlier" in succeed("decoder", "--config_file", config)


def test_the_predecessors_examples_validate_and_translate(here, reference):
    for path in sorted((reference / "configs").glob("*.json")):
        kind = TrainDiffusionPriorConfig if "prior" in path.name else TrainDecoderConfig
        assert kind.from_json_path(path).data.splits.test == 0.1
        request, *_ = translate_file(path, Request("prior" if "prior" in path.name else "decoder", "data"))
        assert list(request.laid_on({}).stages) in (["prior"], ["unet1"])


def test_the_predecessors_test_config_trains(here, reference):
    (here / "test_data").mkdir()
    for number in range(10):
        shutil.copy(reference / "shards" / "0.tar", here / "test_data" / f"{number}.tar")
    file = json.loads((reference / "configs" / "train_decoder_config.test.json").read_text())
    clip = {"make": "open_clip", "model": str(write_open_clip(here / "clip", width=768))}
    printed = succeed("decoder", "--config_file", written(here, file, {"decoder": {"clip": clip}}))
    before_training = printed.partition("Evaluating")[0]
    assert all(
        f"The metric {name} is left out" in before_training
        for name in ("fid", "kid", "inception_score", "lpips")
    )
    assert RunFolder(here / ".tracker_data").finished["unet1"]["steps"] == 13
    assert (here / "checkpoints" / "unet1" / "latest.safetensors").exists()


@pytest.mark.filterwarnings("ignore:A prior of 1.1.0")
def test_load_keeps_the_arithmetic_of_an_older_version(here, reference):
    file = reference / "1.1.0" / "prior.pth"
    section = json.loads(file.with_suffix(".json").read_text())
    old = import_checkpoint(file, section)
    clip = write_open_clip(here / "clip", width=old.image_embed_dim, text_width=old.image_embed_dim)
    succeed("embed", "shards", "--out", "embedded", "--clip", clip)
    changes = {
        "data": {"image_url": "embedded/img_emb", "meta_url": "embedded/metadata"},
        "train": {"lr": 0, "epochs": 1},
        "tracker": {"load": {"load_from": "local", "file_path": str(file)}},
    }
    config = written(here, PRIOR | {"prior": section.get("prior", section)}, changes)
    options = "--clip", clip, "--set", "prior.model.sample_timesteps=2"
    assert "starts from the weights" in succeed("prior", "--config_file", config, *options)
    torch.testing.assert_close(weights(here / ".tracker_data", "prior"), dict(old.state_dict()))
    fitted = old.config.fitted(old.image_embed_dim, old.image_embed_dim)
    assert RunFolder(here / ".tracker_data").config.prior.model.net == fitted.net


def test_a_command_in_a_config_runs_only_when_it_is_typed(here):
    shards = {"webdataset_base_url": "pipe:touch ran; cat shards/{}.tar", "end_shard": 1}
    typed = "pipe:touch ran; cat shards/{0..1}.tar"
    assert f"DATA: '{typed}'" in refuse("decoder", "--config_file", written(here, DECODER, {"data": shards}))
    vectors = {"image_url": "pipe:touch ran", "meta_url": None}
    assert "only when you type it" in refuse(
        "prior", "--config_file", written(here, PRIOR, {"data": vectors})
    )
    assert not (here / "ran").exists()
    assert (
        translate_file(written(here, DECODER, {"data": shards}), Request("decoder", typed))[0].data == typed
    )
