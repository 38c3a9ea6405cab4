"""Each kind of data, through the commands."""

import numpy as np
import pytest
import torch

from dalle2_clip_adapters import load_clip
from dalle2_clip_adapters.base import ClipModel
from dalle2_data.stats import collect_stats
from dalle2_prior import DiffusionPrior
from dalle2_train.engine.loop import Loop
from dalle2_train.workflow.folder import RunFolder, reopen
from dalle2_unet.stage import DecoderStage

from .commands import refuse, succeed, train, write_open_clip
from .samples import vectors, write_pictures, write_shards


@pytest.fixture
def fed(monkeypatch):
    """The keywords of each training step of the prior and of the Unets."""
    calls = []

    def spy(forward):
        def spied(self, *args, **inputs):
            calls.extend([inputs] * (self.training and torch.is_grad_enabled()))
            return forward(self, *args, **inputs)

        return spied

    monkeypatch.setattr(Loop, "_rehearse", lambda *_: None)  # Its trial passes are no steps.
    for model in DiffusionPrior, DecoderStage:
        monkeypatch.setattr(model, "forward", spy(model.forward))
    return calls


def stages(run):
    return list(RunFolder(run).finished)


def rows_in(table, found):
    distances = torch.cdist(found.double(), torch.from_numpy(table).double())
    assert distances.min(1).values.max() < 1e-4
    return distances.argmin(1)


def stored(seed):
    return np.concatenate([vectors(6, 12, seed + shard) for shard in range(2)])


def test_folder_names_as_captions_are_remembered(tmp_path):
    data, out = write_pictures(tmp_path / "data", 12, captions="folders"), tmp_path / "run"
    (data / "red" / "0.txt").write_text("a note")
    train("clip", data, out, "--captions", "folders", "--set", "data.held_out=0.25")
    succeed("run", data, "--out", out)
    assert stages(out) == ["clip", "prior", "unet1"]
    training, held_out = reopen(RunFolder(out))
    assert (training.count, held_out.count) == (9, 3)
    assert set(collect_stats(training).captions) == {"red", "green", "blue"}
    assert "counts as held out" not in succeed("evaluate", out, "--data", data, "--no-online")


def test_run_trains_its_own_clip_on_shards_and_says_that_their_embeddings_are_unused(tmp_path):
    data, out = write_shards(tmp_path / "shards", inside=True), tmp_path / "run"
    assert "own embeddings are not used" in train("run", data / "{0..1}.tar", out)
    assert stages(out) == ["clip", "prior", "unet1"]
    assert reopen(RunFolder(out))[0].count == 12


def test_embeddings_inside_shards_reach_the_decoder_with_their_pictures(tmp_path, fed):
    data = write_shards(tmp_path / "shards", inside=True)
    assert "not from prompts" in train("decoder", data, tmp_path / "run")
    assert len(fed) == 2 and stages(tmp_path / "run") == ["unet1"]
    for inputs in fed:
        assert torch.equal(
            rows_in(stored(0), inputs["image_embed"]) % 3, inputs["images"].mean((2, 3)).argmax(1)
        )
    assert "captions and a CLIP" in refuse("prior", data, "--out", tmp_path / "prior", "--preset", "debug")


def test_embeddings_beside_shards_train_both_models_without_a_clip(tmp_path, fed, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_shards(tmp_path / "shards", captions=False, beside=tmp_path / "arrays")
    options = (
        "data.image_embeddings=arrays/img_emb",
        "data.text_embeddings=arrays/text_emb",
        "data.index_width=2",
    )
    options += "decoder.model.unets.cond_on_text_encodings=true", "decoder.model.unets.cross_attn=true"
    train("run", data, "run", *(f"--set={option}" for option in options))
    assert stages(tmp_path / "run") == ["prior", "unet1"] and len(fed) == 4
    for inputs in fed:
        text = inputs["text_embed"] if "text_embed" in inputs else inputs["text_encodings"][:, 0]
        assert torch.equal(rows_in(stored(0), inputs["image_embed"]), rows_in(stored(100), text))
    monkeypatch.chdir(data)
    assert reopen(RunFolder(tmp_path / "run"))[0].has_text_embed


def test_on_the_fly_embeds_each_batch_and_stores_nothing(tmp_path, finished, fed):
    data, out = write_shards(tmp_path / "shards"), tmp_path / "run"
    train(
        "run",
        data,
        out,
        "--clip",
        finished / "clip",
        "--set",
        "data.embeddings=on_the_fly",
        "--precision",
        "fp32",
    )
    assert stages(out) == ["prior", "unet1"] and not (out / "embeddings").exists()
    expected = load_clip(finished / "clip").embed_image(fed[-1]["images"]).image_embed
    torch.testing.assert_close(fed[-1]["image_embed"], expected)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("mode", ["once", "on_the_fly"])
def test_embedding_follows_the_runs_precision(
    pictures, finished, tmp_path, fed, monkeypatch, mode, precision, dtype
):
    dtypes, embed_image = [], ClipModel.embed_image

    def spied(clip, images):
        embedded = embed_image(clip, images)
        dtypes.extend([] if fed else [embedded.image_embed.dtype])
        return embedded

    monkeypatch.setattr(ClipModel, "embed_image", spied)
    options = "--clip", finished / "clip", "--precision", precision, "--set", f"data.embeddings={mode}"
    train("prior", pictures, tmp_path / "run", *options, steps=1)
    assert set(dtypes) == {dtype}
    torch.testing.assert_close(fed[0]["image_embed"].norm(dim=1), torch.ones(8), atol=1e-3, rtol=0)


def test_check_looks_at_embeddings_beside_the_data(tmp_path):
    data = write_shards(tmp_path / "shards", captions=False, beside=tmp_path / "arrays")
    start = "check", data, "--out", tmp_path / "sheet.png", "--set", "data.index_width=2"
    options = "--set", f"data.image_embeddings={tmp_path / 'arrays' / 'img_emb'}"
    printed = succeed(*start, *options)
    assert "embeddings" in printed and "Problems: none" in printed and "unconditional" not in printed
    for file in (tmp_path / "arrays" / "img_emb").iterdir():
        np.save(file, np.zeros_like(np.load(file)))
    assert "unusable" in refuse(*start, *options)


def test_embed_then_prior_and_decoder_apart_join_into_one_model(pictures, finished, tmp_path):
    embeddings, clip = tmp_path / "embeddings", finished / "clip"
    succeed("embed", pictures, "--out", embeddings, "--clip", clip)
    assert "only the prior" in train("run", embeddings, tmp_path / "prior")
    assert "needs images" in refuse("decoder", embeddings, "--out", tmp_path / "no", "--preset", "debug")
    train(
        "decoder",
        pictures,
        tmp_path / "decoder",
        "--clip",
        clip,
        "--set",
        f"data.image_embeddings={embeddings}",
    )
    assert not (tmp_path / "decoder" / "embeddings").exists()
    succeed("export", tmp_path / "prior", tmp_path / "decoder", "--out", tmp_path / "model")
    succeed("generate", tmp_path / "model", "a red field", "--out", tmp_path / "drawn")


def test_embeddings_of_another_clip_are_refused(tmp_path, clip_folder):
    data = write_shards(tmp_path / "shards", inside=True)
    start = "decoder", data, "--out", tmp_path / "run", "--preset", "debug", "--clip"
    assert "another width" in refuse(*start, clip_folder)
    assert "differ from" in refuse(*start, write_open_clip(tmp_path / "clip", width=12))
