"""`train`, the workflow in Python: on a user's data set, with a user's networks and CLIP."""

import random
import signal

import numpy as np
import pytest
import torch
from torch import nn

from dalle2_train import DALLE2, train
from dalle2_train.engine.engine import Engine
from dalle2_train.workflow.folder import RunFolder
from dalle2_unet import AutoencoderConfig
from diffusion_core import ConfigError, InputError

from ..clip.homemade import HomemadeClip
from ..prior.mlp import MLP
from ..unet.dit import DiT
from .commands import refuse, same, succeed, weights
from .samples import sample

QUICK = {"preset": "debug", "steps": 2}
OWN_NETWORKS = {
    "prior.model.net": {"kind": "mlp", "dim": 8},
    "decoder.model.unets.dim": 16,  # Before the kind, which must not discard it.
    "decoder.model.unets.kind": "dit",
    "decoder.model.unets.depth": 1,
}


class Fields(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, number):
        image, colour = sample(number)
        return image, f"a {colour} field"


def steps_of(run):
    return {stage: done["steps"] for stage, done in RunFolder(run).finished.items()}


def process_state():
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return generators, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


def test_train_is_the_run_command_and_leaves_the_process_as_it_was(
    pictures, finished, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("dalle2_train.cli.training.keep_freed_memory", pytest.fail)
    before = process_state()
    pipeline = train(pictures, out=tmp_path, preset="debug", steps=4)
    assert process_state() == before
    assert RunFolder(tmp_path).config == RunFolder(finished).config
    assert all(
        same(weights(tmp_path, part), weights(finished, part)) for part in ("clip", "prior", "decoder")
    )
    assert isinstance(pipeline, DALLE2) and pipeline(["a red field"]).shape == (1, 3, 16, 16)
    assert "Plan: clip, prior, unet1" in capsys.readouterr().out
    train(pictures, out=tmp_path, preset="debug", steps=4)
    assert "unet1: finished earlier, at step 4" in capsys.readouterr().out


def test_each_keyword_reaches_its_option(pictures, tmp_path):
    flags = {"seed": np.int64(3), "precision": "bf16", "compile": False, "captions": "none", "device": "cpu"}
    config = {"decoder": {"train": {"lr": 0.005, "betas": (0.5, 0.6)}}, "seed": 9}
    options = {"config": config, "set": ["decoder.train.1.lr=0.0025"], "image_size": 32, "unet": 2}
    assert train(str(pictures), out=tmp_path, **QUICK, **flags, **options) is None
    config = RunFolder(tmp_path).config
    assert (config.seed, config.precision, config.data.captions) == (3, "bf16", "none")
    assert [(each.lr, each.betas) for each in config.stages.values()] == [
        (0.005, (0.5, 0.6)),
        (0.0025, (0.5, 0.6)),
    ]
    assert config.decoder.model.image_sizes == (16, 32) and steps_of(tmp_path) == {"unet2": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minuts": 1}, "Did you mean 'minutes'?"),
        ({"set": {"prior.trian.lr": 1}}, "Did you mean 'train'?"),
        ({"batch_size": 4}, "go in set"),
        ({"from_": DiT()}, "from_ by its folder"),
        ({"clip": HomemadeClip}, "Clip protocol"),
        ({"set": "seed"}, "KEY=VALUE"),
        ({"set": {"decoder.model.unets.kind": DiT}}, "Name a network by its kind"),
        ({"set": OWN_NETWORKS}, r"pass classes=\["),
        ({"set": OWN_NETWORKS | {"prior.model.net.dimm": 1}, "classes": [DiT, MLP]}, "Did you mean 'dim'?"),
        ({"set": OWN_NETWORKS | {"prior.model.net.dim": "a"}, "classes": [DiT, MLP]}, "dim is 'a'"),
        ({"classes": [DiT()]}, "the classes themselves"),
        ({"image_size": 2}, "from 8 to 4096"),
        ({"unet": 0}, "no Unet 0"),
        ({"clip": nn.Linear(1, 1)}, "Clip protocol"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(pictures, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(pictures, out=tmp_path / "run", **QUICK, **options)
    assert not (tmp_path / "run").exists()


def test_a_tilde_is_the_home_folder(uncaptioned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("seed: 5")
    train(uncaptioned, out="~/run", config="~/mine.yaml", **QUICK)
    assert RunFolder(tmp_path / "run").config.seed == 5


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_ends_the_callers_program(uncaptioned, tmp_path, monkeypatch, number, ending):
    update, before = Engine.update, process_state()
    with monkeypatch.context() as patch, pytest.raises(ending, match="unet1 is saved at step 1"):
        patch.setattr(Engine, "update", lambda *args: (update(*args), signal.raise_signal(number)))
        train(uncaptioned, out=tmp_path, **QUICK)
    assert process_state() == before
    train(uncaptioned, out=tmp_path)
    assert steps_of(tmp_path) == {"unet1": 2}


def test_a_run_on_a_data_set_resumes_in_python_and_serves_the_commands(pictures, tmp_path):
    out = tmp_path / "run"
    train(Fields(), out=out, **QUICK)
    train(Fields(), out=out, steps=3)
    assert steps_of(out) == {"clip": 2, "prior": 3, "unet1": 3}
    with pytest.raises(InputError, match="not the data"):
        train([Fields()[number] for number in range(9)], out=out)
    assert "dalle2_train.train(" in refuse("run", pictures, "--out", out)
    assert all(words in refuse("evaluate", out) for words in ("came from Python", "--data"))
    succeed("evaluate", out, "--data", pictures, "--no-online")
    succeed("generate", out, "a red field", "--out", tmp_path / "images")
    succeed("export", out, "--out", tmp_path / "export")
    assert "report.html" in succeed("report", out) and "problem" not in succeed("inspect", out)


def test_a_users_backbones_train_resume_and_fine_tune(pictures, tmp_path):
    out, tuned, own = tmp_path / "run", tmp_path / "tuned", {"classes": [DiT, MLP]}
    pipeline = train(pictures, out=out, **QUICK, image_size=32, set=OWN_NETWORKS, **own)
    assert [(type(unet), unet.config.dim) for unet in pipeline.decoder.unets] == [(DiT, 16)] * 2
    assert isinstance(pipeline.prior.net, MLP) and pipeline.prior.net.config.image_embed_dim == 16
    train(pictures, out=out, steps=3, **own)
    assert steps_of(out) == {"clip": 2, "prior": 3, "unet1": 3, "unet2": 3}
    with pytest.raises(ConfigError, match="depth 1, and cannot go on"):
        train(pictures, out=out, set={"decoder.model.unets.depth": 2}, **own)
    assert "classes=[" in refuse("run", pictures, "--out", out)
    assert "report.html" in succeed("report", out) and "problem" not in succeed("inspect", out)

    train(Fields(), out=tuned, from_=out, steps=1, **own)
    before, after = weights(out, "decoder"), weights(tuned, "decoder")
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 2e-3


def test_naming_the_presets_own_kind_keeps_its_options_and_an_unused_class_warns(uncaptioned, tmp_path):
    with pytest.warns(UserWarning, match="does not use DiT"):
        pipeline = train(
            uncaptioned, out=tmp_path, **QUICK, set="decoder.model.unets.kind=unet", classes=[DiT]
        )
    assert pipeline.decoder.unets[0].config.layout == "lean"


class FoldConfig(AutoencoderConfig):
    kind: str = "fold"


class Fold(nn.Module):
    config_class = FoldConfig

    def __init__(self, **options):
        super().__init__()
        self.config = FoldConfig(**options)

    def encode(self, images):
        return nn.functional.pixel_unshuffle(images, 2)

    def decode(self, latents):
        return nn.functional.pixel_shuffle(latents, 2)


def test_a_unet_trains_in_the_latents_of_a_users_autoencoder(uncaptioned, tmp_path):
    vae = {"kind": "fold", "latent_dim": 12, "downscale": 2}
    pipeline = train(uncaptioned, out=tmp_path, **QUICK, set={"decoder.model.vae": vae}, classes=[Fold])
    assert pipeline.decoder.unets[0].config.channels == 12
    assert pipeline.decoder.sample(batch_size=1).shape == (1, 3, 16, 16)


@pytest.mark.parametrize("can_be_rebuilt", [True, False])
@pytest.mark.filterwarnings("ignore:.*clip=")
def test_a_home_made_clip_embeds_and_another_is_refused(pictures, tmp_path, can_be_rebuilt):
    clip = HomemadeClip(12)
    if not can_be_rebuilt:
        del clip.config
    pipeline = train(pictures, out=tmp_path, clip=clip, **QUICK)
    assert pipeline.prior.config.clip_identity == clip.identity and pipeline(["red"]).isfinite().all()
    train(
        pictures, out=tmp_path, steps=3, **({"classes": [HomemadeClip]} if can_be_rebuilt else {"clip": clip})
    )
    assert steps_of(tmp_path) == {"prior": 3, "unet1": 3}
    with pytest.raises(ConfigError, match="begun with clip"):
        train(pictures, out=tmp_path, clip=HomemadeClip(12))
