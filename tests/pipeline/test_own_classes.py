"""A model whose CLIP, backbones and autoencoder are all a user's own."""

import re
import warnings

import pytest
import torch

from dalle2_prior import DiffusionPrior
from dalle2_train import DALLE2, evaluate, export, train
from dalle2_unet import Decoder
from diffusion_core import InputError

from ..clip.homemade import HomemadeClip
from ..evaluation.toy import write_bars
from ..prior.mlp import MLP
from ..unet.dit import DiT
from ..unet.test_backbones import Folding
from .command import run
from .models import seeds, tiny_decoder, tiny_prior
from .test_stored_models import save_checkpoint

CLASSES = [HomemadeClip, MLP, DiT, Folding]
STEPS = {"timesteps": 20, "sample_timesteps": 2}


class Opaque(HomemadeClip):
    """Nothing says which arguments it was built with."""

    def __init__(self, width):
        super().__init__(width)
        del self.config


def own_model(clip):
    shape = {"dim": 16, "depth": 1, "size_multiple": 2, "image_embed_dim": 8}
    unets = DiT(channels=12, **shape), DiT(lowres_cond=True, **shape)
    prior = DiffusionPrior(MLP(dim=16, image_embed_dim=8), clip=clip, **STEPS)
    return DALLE2(
        prior=prior,
        decoder=Decoder(unets, clip=clip, vae=Folding(), image_sizes=(4, 8), predict_v=True, **STEPS),
    )


def same_images(*models):
    return torch.equal(*(model("a cat", cond_scale=2.0, generator=seeds(0)) for model in models))


@pytest.fixture
def own(tmp_path):
    """The model, which is saved as a run with checkpoints."""
    model = own_model(HomemadeClip(8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.save_pretrained(tmp_path / "run")
    for stage in "prior", "unet1", "unet2":
        save_checkpoint(tmp_path / "run", model, stage)
    return model


def test_it_loads_and_exports_from_checkpoints_given_the_classes(own, tmp_path):
    assert same_images(own, DALLE2.from_pretrained(tmp_path / "run", classes=CLASSES))
    sources = export(tmp_path / "run", tmp_path / "out", classes=CLASSES)
    assert [source.suffix for source in sources.values()] == ["", *[".safetensors"] * 3]
    assert same_images(own, DALLE2.from_pretrained(tmp_path / "out", classes=CLASSES))
    code = re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[1]
    names = {each.__name__: each for each in CLASSES}
    exec(code.replace("FOLDER", (tmp_path / "out").as_posix()), names)
    names["prior"].attach_clip(names["clip"])
    assert same_images(own, DALLE2(prior=names["prior"], decoder=names["decoder"]))


def test_it_is_evaluated_given_the_classes_and_inspected_and_reported_without(own, tmp_path, capsys):
    write_bars(tmp_path / "data", 8)
    scores = evaluate(tmp_path / "run", data=tmp_path / "data", classes=CLASSES, pictures=4)
    parts = ["prior", "vqgan", "unet1", "unet2", "decoder", "pipeline"]
    assert (list(scores["ema"]), list(scores["online"])) == (["clip", *parts], parts)
    assert scores["ema"]["vqgan"]["picture_match"] == 1  # This autoencoder is exact.
    (tmp_path / "run/report.html").unlink()
    assert run(capsys, "report", tmp_path / "run")[0] == 0
    assert "Unet 2" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    status, out, _ = run(capsys, "inspect", tmp_path / "run")
    assert (status, "problem" in out, out.count(own.clip.identity)) == (0, False, 6)


def test_export_takes_a_clip_by_its_folder(own, tmp_path):
    clip = (tmp_path / "run/clip").rename(tmp_path / "clip")
    assert export(tmp_path / "run", tmp_path / "out", clip=str(clip), classes=CLASSES)["clip"] == clip
    assert same_images(own, DALLE2.from_pretrained(tmp_path / "out", classes=CLASSES))


def test_a_run_on_python_data_is_evaluated_on_its_held_out_part(tmp_path):
    data = [(torch.full((3, 8, 8), number / 24), ["dark", "light"][number // 12]) for number in range(24)]
    options = {"decoder.model.unets.kind": "dit", "prior.model.net.kind": "mlp", "data.held_out": 6}
    train(data, tmp_path, preset="debug", steps=1, clip=HomemadeClip(), set=options, classes=CLASSES[:3])
    with pytest.raises(InputError, match="came from Python"):
        evaluate(tmp_path, classes=CLASSES)
    for given, count in (data, 6), (iter(data[8:16]), 8):
        scores = evaluate(tmp_path, data=given, online=False, pictures=8, classes=CLASSES)
        assert scores["ema"]["unet1"]["pictures"] == count


@pytest.mark.parametrize("missing", CLASSES)
def test_each_missing_class_is_asked_for(own, tmp_path, missing):
    classes = [each for each in CLASSES if each is not missing]
    for call in DALLE2.from_pretrained, lambda run, **kw: export(run, tmp_path / "out", **kw):
        with pytest.raises(InputError, match=rf"(?i){missing.__name__}.*classes=\["):
            call(tmp_path / "run", classes=classes)


@pytest.mark.parametrize(
    "command", ["generate run cat --out out", "export run --out out", "evaluate run --data data"]
)
def test_a_command_that_builds_the_model_says_what_to_pass(own, tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    write_bars(tmp_path / "data", 8)
    status, _, error = run(capsys, *command.split())
    assert (status, len(error.splitlines()), "classes=[" in error) == (2, 1, True)
    assert not (tmp_path / "out").exists()


def test_a_clip_that_cannot_be_rebuilt_is_asked_for_on_saving_and_on_loading(tmp_path):
    clip = Opaque(8)
    model = DALLE2(prior=tiny_prior(clip), decoder=tiny_decoder(clip))
    with pytest.warns(UserWarning, match="Opaque.*pass it as clip="):
        model.save_pretrained(tmp_path / "run")
    with pytest.raises(InputError, match=r"Opaque.*pass it as clip="):
        DALLE2.from_pretrained(tmp_path / "run", classes=[Opaque])
    with pytest.raises(InputError, match="different CLIPs"):
        DALLE2.from_pretrained(tmp_path / "run", clip=Opaque(8))
    with pytest.warns(UserWarning, match="pass it as clip="):
        export(tmp_path / "run", tmp_path / "out", clip=clip)
    assert same_images(model, DALLE2.from_pretrained(tmp_path / "out", clip=clip))
