"""The whole path, and the ways of going on with it."""

import json
import math
import shlex
import shutil
import sys

import pytest
from PIL import Image

from dalle2_train.cli import training
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.workflow.folder import RunFolder

from .commands import CLIP_WIDTH, command, contents, refuse, same, succeed, train, weights
from .samples import write_pictures


def steps_of(run):
    return {stage: done["steps"] for stage, done in RunFolder(run).finished.items()}


def unet(run, index):
    return {name: x for name, x in weights(run, "decoder").items() if name.startswith(f"stages.{index}.")}


def next_command(printed):
    return shlex.split(printed.rpartition("Next, type:")[2])[1:]


def test_a_moved_run_resumes_and_the_command_that_it_prints_generates(run, finished, pictures, monkeypatch):
    monkeypatch.chdir(run.parent)
    printed = succeed("run", pictures, "--out", run)
    assert "unet1: finished earlier, at step 4" in printed
    assert all(same(weights(run, part), weights(finished, part)) for part in ("clip", "prior", "decoder"))
    assert not any(str(finished).encode() in content for content in contents(run).values())
    assert all(math.isfinite(row["loss"]) for row in read_metrics(run))
    assert "<html" in (run / "report.html").read_text()
    succeed(*next_command(printed))
    assert [Image.open(path).size for path in run.parent.glob("pictures/*.png")] == [(16, 16)] * 4


def test_stage_commands_one_after_another_equal_run(finished, pictures, tmp_path):
    out = tmp_path / "run"
    printed = train("clip", pictures, out, steps=4)
    succeed("embed", pictures, "--out", out)
    for name in "prior", "decoder":
        assert next_command(printed)[0] == name
        printed = succeed(*next_command(printed))
    assert all(same(weights(out, part), weights(finished, part)) for part in ("clip", "prior", "decoder"))


def test_a_width_that_the_record_leaves_unstated_does_not_stop_a_resume(run, pictures):
    record = json.loads((run / "run.json").read_text())
    record["config"]["prior"]["model"]["net"]["image_embed_dim"] = None
    (run / "run.json").write_text(json.dumps(record))
    assert "prior: finished earlier" in succeed("prior", pictures, "--out", run)


def test_more_steps_extend_all_but_the_clip(run, finished, pictures):
    assert "clip: stays as it is" in succeed(
        "run", pictures, "--out", run, "--steps", 6, "--set", "prior.train.steps=5"
    )
    assert steps_of(run) == {"clip": 4, "prior": 5, "unet1": 6}
    assert same(weights(run, "clip"), weights(finished, "clip"))
    assert not same(weights(run, "decoder"), weights(finished, "decoder"))


def test_minutes_count_the_time_already_spent(run, pictures):
    spent = sum(done["seconds"] for done in RunFolder(run).finished.values())
    succeed("run", pictures, "--out", run, "--minutes", (spent + 1) / 60)
    steps = steps_of(run)
    assert sum(done["seconds"] for done in RunFolder(run).finished.values()) >= spent + 1
    assert sum(steps.values()) > 12
    succeed("run", pictures, "--out", run)
    assert steps_of(run) == steps


def test_unets_trained_in_separate_jobs_assemble_into_the_same_cascade(pictures, tmp_path):
    together, first, second = (tmp_path / name for name in ("together", "first", "second"))
    train("run", pictures, together, "--image-size", 32)
    train("clip", pictures, first)
    train("prior", pictures, first)
    shutil.copytree(first, second)
    for number, folder in (1, first), (2, second):
        succeed("decoder", pictures, "--out", folder, "--unet", number, "--image-size", 32)
        assert [stage for stage in steps_of(folder) if "unet" in stage] == [f"unet{number}"]
    assert "has not finished its decoder" in refuse("generate", first, "red", "--out", tmp_path / "no")
    succeed("export", first, second, "--out", tmp_path / "joined")
    assert same(weights(tmp_path / "joined", "decoder"), weights(together, "decoder"))
    shutil.copytree(second / "checkpoints" / "unet2", first / "checkpoints" / "unet2")
    succeed("decoder", pictures, "--out", first)
    assert same(weights(first, "decoder"), weights(together, "decoder"))
    assert not (first / "checkpoints" / "decoder").exists()

    tuned = tmp_path / "tuned"
    succeed("decoder", pictures, "--out", tuned, "--from", together, "--unet", 2, "--steps", 1)
    assert same(unet(tuned, 0), unet(together, 0)) and not same(unet(tuned, 1), unet(together, 1))
    succeed("generate", tuned, "red", "--out", tmp_path / "drawn")
    assert [Image.open(path).size for path in (tmp_path / "drawn").iterdir()] == [(32, 32)]


def test_fine_tuning_starts_from_the_weights_and_outlives_its_origin(run, finished, tmp_path):
    data, out = write_pictures(tmp_path / "data", 9), tmp_path / "tuned"
    succeed("run", data, "--out", out, "--from", run, "--steps", 1)
    assert same(weights(out, "clip"), weights(finished, "clip"))
    for part in "prior", "decoder":
        before, after = weights(finished, part), weights(out, part)
        assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 2e-3
    shutil.rmtree(run)
    succeed("run", data, "--out", out, "--from", run, "--steps", 2)
    assert steps_of(out) == {"prior": 2, "unet1": 2}


def test_a_run_that_never_began_starts_anew_with_other_options(
    finished, pictures, uncaptioned, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("dalle2_train.workflow.runner.Runner.train_stages", lambda _: sys.exit(1))
        assert command("run", pictures, "--out", out, "--from", finished).status == 1
    assert (out / "prior").exists()
    train("run", uncaptioned, out)
    assert not (out / "prior").exists() and not (out / "clip").exists()
    assert steps_of(out) == {"unet1": 2}


def test_without_captions_the_decoder_is_unconditional(uncaptioned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = train("run", uncaptioned, "run")
    assert "unconditional" in printed and steps_of(tmp_path / "run") == {"unet1": 2}
    succeed(*next_command(printed))
    assert len(list(tmp_path.glob("pictures/*.png"))) == 4


def test_a_pretrained_clip_is_copied_into_the_run(pictures, clip_folder, tmp_path):
    clip, out = shutil.copytree(clip_folder, tmp_path / "clip"), tmp_path / "run"
    config = tmp_path / "config.yaml"
    config.write_text(
        "prior: {model: {net: {max_text_len: 8}}}\n"
        "decoder: {model: {unets: [{dim: 8, dim_mults: [1], cond_on_text_encodings: true, attn_heads: 1}]}}"
    )
    train("run", pictures, out, "--clip", clip, "--config", config)
    net = RunFolder(out).config.prior.model.net
    assert (net.embed_dim, net.encodings_dim) == (CLIP_WIDTH, 8)
    shutil.rmtree(clip)
    train("run", pictures, out, "--clip", clip, "--config", config, steps=3)
    assert steps_of(out) == {"prior": 3, "unet1": 3}
    succeed("generate", out, "a red field", "--out", tmp_path / "drawn")


def test_a_latent_stage_works_in_the_trained_vqgan(uncaptioned, tmp_path):
    pytest.importorskip("vector_quantize_pytorch")
    out = tmp_path / "run"
    assert "First train one" in refuse(
        "decoder", uncaptioned, "--out", out, "--preset", "debug", "--set", "vqgan.unets=[1]"
    )
    succeed(*next_command(train("vqgan", uncaptioned, out)))
    trained, inside = weights(out, "vqgan"), weights(out, "decoder")
    copied = {name.removeprefix("stages.0.vae."): x for name, x in inside.items() if ".vae." in name}
    assert copied and same(copied, {name: trained[name] for name in copied})
    assert list(json.loads((out / "evaluation.json").read_text())["scores"]["ema"])[:2] == ["vqgan", "unet1"]
    assert any("validation/loss" in row for row in read_metrics(out) if row["stage"] == "vqgan")
    assert "vqgan: stays as it is" in succeed("run", uncaptioned, "--out", out, "--steps", 3)
    succeed("generate", out, "--out", tmp_path / "drawn")


def test_the_demo_leaves_scores_and_a_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "DEMO_IMAGES", 40)
    out = tmp_path / "demo"
    printed = succeed(
        "demo", "--out", out, "--preset", "debug", "--steps", 2, "--set", "decoder.model.image_sizes=[32]"
    )
    scores = json.loads((out / "scores.json").read_text())
    assert scores["training"] == 1 and max(scores["seen"], scores["unseen"], scores["shuffled"]) < 0.1
    assert "never trained on" in printed and min(Image.open(out / "grid.png").size) > 100
    moved = out.rename(tmp_path / "moved")
    assert RunFolder(moved).data == str(moved / "shapes")
    assert "finished earlier, at step 2" in succeed("demo", "--out", moved)


def test_drafts_of_a_killed_process_are_cleared(run, pictures):
    drafts = [run / ".partial-1234.json", run / "embeddings" / "img_emb" / ".partial-1234.npy"]
    for draft in drafts:
        draft.touch()
    succeed("clip", pictures, "--out", run)
    assert not any(draft.exists() for draft in drafts)
