import json
from urllib.error import URLError

import open_clip
import pytest
import torch
import x_clip

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_data import write_shapes
from dalle2_prior import DiffusionPrior
from dalle2_train import cli, import_checkpoint
from dalle2_unet import Decoder
from diffusion_core import CheckpointError

from .checkpoints import WIDTH, X_CLIP, config, matches, output, save, trainer_save, weights, with_clip

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
X_CLIP_SECTION = {"make": "x-clip", "base_model_kwargs": X_CLIP}


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0, main=cli.main):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        return printed

    return run


@pytest.fixture
def tiny_open_clip(monkeypatch):
    """An architecture "Tiny" that open_clip knows during one test."""
    architecture = {
        "embed_dim": WIDTH,
        "vision_cfg": {"image_size": 8, "layers": 1, "width": 16, "head_width": 8, "patch_size": 4},
        "text_cfg": {"context_length": 6, "vocab_size": 49408, "width": WIDTH, "heads": 2, "layers": 1},
    }
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", architecture)
    monkeypatch.setitem(
        open_clip.factory._MODEL_CONFIGS, "Tiny-quickgelu", architecture | {"quick_gelu": True}
    )


def tracker_save(folder, kind, embedded=None, **changes):
    state = with_clip(weights(kind), embedded) if embedded else weights(kind)
    return save(folder, {"config": config(kind, **changes), "model": state}, f"{kind}.pth")


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_prior_and_a_decoder_join_into_a_folder_to_generate_and_fine_tune(tmp_path, command, monkeypatch):
    out, clip = tmp_path / "model", x_clip.CLIP(**X_CLIP)
    first = command("import", tracker_save(tmp_path, "prior", clip, clip=X_CLIP_SECTION), "--out", out)
    second = command("import", tracker_save(tmp_path, "decoder"), "--out", out)
    assert "net.null_image_embed" in first
    assert "add its decoder" in first
    assert "dalle2-train generate" in second
    assert matches(DiffusionPrior.from_pretrained(out / "prior"), "prior")
    assert matches(Decoder.from_pretrained(out / "decoder"), "decoder")
    torch.testing.assert_close(load_clip(out / "clip").model.state_dict(), clip.state_dict())

    command("generate", out, "a", "--out", tmp_path / "pictures", "--num", 1)
    monkeypatch.chdir(tmp_path)
    command("a", "--model", out, main=cli.dream)
    assert len(list(tmp_path.glob("pictures/*.png"))) == len(list(tmp_path.glob("*.png"))) == 1

    write_shapes(tmp_path / "data", 24)
    command("run", tmp_path / "data", "--from", out, "--out", tmp_path / "tuned", "--steps", 2)
    for kind, model_class in (("prior", DiffusionPrior), ("decoder", Decoder)):
        before, after = (model_class.from_pretrained(tmp_path / run / kind) for run in ("model", "tuned"))
        change = (output(after, kind) - output(before, kind)).norm() / output(before, kind).norm()
        assert 0 < change < 0.2


def test_takes_a_config_the_online_weights_and_a_clip(tmp_path, command):
    CLIP(**X_CLIP).save_pretrained(tmp_path / "clip")
    (tmp_path / "config.json").write_text(json.dumps(config("prior")))
    options = ["--config", tmp_path / "config.json", "--no-ema", "--clip", tmp_path / "clip"]
    command("import", save(tmp_path, trainer_save("prior")), "--out", tmp_path / "out", *options)
    prior = DiffusionPrior.from_pretrained(tmp_path / "out" / "prior")
    assert torch.equal(prior.net.query, weights("prior", "online")["net.learned_query"])
    assert prior.config.clip_identity == load_clip(tmp_path / "out" / "clip").identity


@pytest.mark.parametrize(("make", "architecture"), [("open_clip", "Tiny"), ("openai", "Tiny-quickgelu")])
def test_an_embedded_open_clip_is_carried_over(tmp_path, command, tiny_open_clip, make, architecture):
    theirs = open_clip.create_model(architecture).eval()
    file = tracker_save(tmp_path, "decoder", theirs, clip={"make": make, "model": "Tiny"})
    command("import", file, "--out", tmp_path / "out")
    ours = load_clip(tmp_path / "out" / "clip")
    expected = theirs.encode_text(ours.tokenize("a cat"), normalize=True)
    torch.testing.assert_close(ours.embed_text("a cat").text_embed, expected)


def test_a_clip_that_cannot_be_had_is_named_and_never_random(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise URLError("offline")

    monkeypatch.setattr("open_clip.create_model", offline)
    for clip, section, message in (
        (None, {"make": "openai", "model": "ViT-L/14"}, "without its CLIP.*ViT-L-14"),
        (None, X_CLIP_SECTION, "lacks its weights"),
        (torch.nn.Linear(1, 1), None, "2 tensors.*no clip section"),
        (torch.nn.Linear(1, 1), {"make": "coca"}, "2 tensors.*CoCa"),
    ):
        with pytest.warns(UserWarning, match=message):
            prior = import_checkpoint(tracker_save(tmp_path, "prior", clip, clip=section))
        assert prior.clip is None


def test_a_clip_section_must_fit_the_embedded_tensors(tmp_path):
    other = x_clip.CLIP(**X_CLIP | {"dim_image": 4})
    with pytest.raises(CheckpointError, match="does not fit the file's CLIP: visual_transformer"):
        import_checkpoint(tracker_save(tmp_path, "prior", other, clip=X_CLIP_SECTION))


def test_a_refused_import_changes_nothing(tmp_path, command):
    out = tmp_path / "out"
    prior, decoder = (
        tracker_save(tmp_path, kind, x_clip.CLIP(**X_CLIP), clip=X_CLIP_SECTION)
        for kind in ("prior", "decoder")
    )
    narrow = tmp_path / "narrow"
    Decoder.from_config(
        import_checkpoint(decoder).config.replace(
            unets=[{"dim": 8, "image_embed_dim": 4}], clip_identity=None
        )
    ).save_pretrained(narrow / "decoder")
    (tmp_path / "cut.pth").write_bytes(decoder.read_bytes()[:-100])
    command("import", prior, "--out", out)
    before = files(tmp_path)
    for file, folder, message in (
        (prior, out, "already holds a prior"),
        (decoder, out, "different CLIPs"),
        (decoder, out, f"add --clip {out / 'clip'}"),
        (prior, narrow, "different widths: 16 in the new prior, 4 in"),
        (decoder, tmp_path, "holds something other"),
        (decoder, prior, "is a file"),
        (tmp_path / "cut.pth", tmp_path / "new", "cut short"),
    ):
        assert message in command("import", file, "--out", folder, status=2)
    assert files(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("clip.extra", (2,)), ("clip.clip.positional_embedding", (9, WIDTH)), ("clip.clip.ln_final.bias", (3,))],
)
def test_no_tensor_of_an_open_clip_is_dropped_or_resized(tmp_path, tiny_open_clip, name, shape):
    state = with_clip(weights("prior"), open_clip.create_model("Tiny")) | {name: torch.ones(shape)}
    with pytest.raises(CheckpointError, match=f"does not fit the file's CLIP: .*{name.rpartition('.')[2]}"):
        import_checkpoint(save(tmp_path, state), config("prior", clip={"make": "open_clip", "model": "Tiny"}))


def test_one_clip_at_two_precisions_joins_when_it_is_named(tmp_path, command, tiny_open_clip):
    theirs, section, out = (
        open_clip.create_model("Tiny"),
        {"make": "open_clip", "model": "Tiny"},
        tmp_path / "out",
    )
    command("import", tracker_save(tmp_path, "prior", theirs, clip=section), "--out", out)
    decoder = tracker_save(tmp_path, "decoder", theirs.half(), clip=section)
    assert "two precisions" in command("import", decoder, "--out", out, status=2)
    assert "dalle2-train generate" in command("import", decoder, "--out", out, "--clip", out / "clip")


def test_an_unconditional_decoder_is_not_told_to_add_a_prior(tmp_path, command):
    names = ("image_to_tokens", "to_image_hiddens")
    state = {name: x for name, x in weights("decoder").items() if not any(part in name for part in names)}
    file = save(tmp_path, {"config": config("decoder", unconditional=True), "model": state})
    assert "Next: dalle2-train generate" in command("import", file, "--out", tmp_path / "out")
