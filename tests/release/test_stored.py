"""What earlier releases stored still opens, computes the same, resumes and draws."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from dalle2_clip_adapters import load_clip
from dalle2_data import open_source
from dalle2_train import DALLE2
from dalle2_train.engine.checkpoints.file import read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder

from ..run.commands import command, succeed, weights
from ..run.test_plan import planned
from .store import (
    STEPS,
    STORED,
    TEXTS,
    new_trainer,
    outputs,
    samples,
    samples_file,
    train_step,
    tuned_outputs,
    wave,
)

RELEASES = [path.name for path in sorted(STORED.iterdir()) if path.is_dir()]


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def test_the_first_release_is_among_them():
    assert (STORED / "0.1" / "run" / "run.json").is_file()


@pytest.mark.parametrize("name", ["run", "models"])
def test_the_models_compute_the_same(stored, name):
    found, expected = outputs(stored / name), load_file(stored / f"{name}-outputs.safetensors")
    assert found.keys() == expected.keys()
    for part, tensor in expected.items():
        assert (found[part] - tensor).abs().max() < 1e-3 * tensor.abs().max(), part


@pytest.mark.parametrize("release", RELEASES)
def test_a_seed_gives_the_images_that_it_gave(release):
    found, expected = samples(STORED / release / "run"), load_file(samples_file(release))
    assert_close(found, expected, atol=2e-3, rtol=0)


def test_the_run_draws_and_so_does_its_export(stored):
    succeed("export", stored / "run", "--out", stored / "export")
    drawn, exported = (
        DALLE2.from_pretrained(stored / name)(TEXTS, generator=torch.Generator().manual_seed(0))
        for name in ("run", "export")
    )
    assert drawn.shape == (2, 3, 16, 16) and drawn.std() > 0
    assert_close(drawn, exported)
    succeed("generate", stored / "run", *TEXTS, "--out", stored / "pictures")
    assert len(list(stored.glob("pictures/*.png"))) == 2


def test_the_run_resumes_where_it_stopped(stored):
    run = stored / "run"
    before, metrics = weights(run, "decoder"), (run / "metrics.jsonl").read_text()
    outcome = command("run", run / "data", "--out", run, "--steps", STEPS + 1)
    assert outcome.status == 0, outcome.error
    for stage in "prior", "unet1", "unet2":
        assert f"{stage}: resuming from step {STEPS}" in outcome.out + outcome.error
        assert (run / "checkpoints" / stage / f"step-{STEPS + 1:09}.safetensors").is_file()
    assert (run / "metrics.jsonl").read_text().startswith(metrics)
    moved = max((tensor - before[name]).abs().max() for name, tensor in weights(run, "decoder").items())
    assert 0 < moved < 0.05


def test_a_new_folder_plans_as_the_first_release_did_while_it_goes_on_from_its_copies(tmp_path):
    run, place = shutil.copytree(STORED / "0.1" / "run", tmp_path / "run"), tmp_path / "copies"

    def choices():
        tiny, base = (
            planned(run / "data", f"preset={name}", f"checkpoints.load_from={place}")
            for name in ("tiny", "base")
        )
        return tiny.prior.model.net.kind, base.prior.train.optimizer, base.decoder.train[0].max_batch_size

    assert choices() == ("residual-mlp", "muon", None)
    (place / "prior").mkdir(parents=True)
    shutil.copy(CheckpointFolder(run / "checkpoints/prior").latest(), place / "prior/latest.safetensors")
    assert choices() == ("transformer", "adamw", 32)
    succeed("run", run / "data", "--out", run, "--steps", STEPS + 1, f"--set=checkpoints.copy_to=[{place}]")
    assert read_record(place / "prior/latest.safetensors")["format_version"] > 1
    assert choices() == ("transformer", "adamw", 32)


@pytest.mark.parametrize("release", RELEASES[1:])  # The first had neither adapters nor learned words.
def test_a_tuned_run_computes_the_same_merges_and_resumes(release, tmp_path):
    run = shutil.copytree(STORED / release / "tuned", tmp_path / "run")
    succeed("export", run, "--merge", "--out", tmp_path / "merged")
    expected = load_file(STORED / release / "tuned-outputs.safetensors")
    for folder in run, tmp_path / "merged":
        assert_close(tuned_outputs(folder), expected, atol=1e-4, rtol=1e-3)
    succeed("run", run / "data", "--out", run, "--steps", STEPS + 1)
    for stage in "prior", "unet1", "unet2":
        assert (run / "checkpoints" / stage / f"step-{STEPS + 1:09}.safetensors").is_file()


def test_the_run_is_reported_and_its_checkpoints_inspected(stored):
    succeed("report", stored / "run")
    assert "data:image/" in (stored / "run" / "report.html").read_text(encoding="utf-8")
    for path in stored / "run", stored / "trainer.safetensors", *stored.glob("run/checkpoints/*/step-*"):
        assert "dalle2-train" in succeed("inspect", path)


def test_inspect_names_the_stages_that_are_under_way(stored):
    run = stored / "run"
    assert "unfinished" not in succeed("inspect", run)
    folder = CheckpointFolder(run / "checkpoints" / "unet1")
    shutil.copy(folder.latest(), folder.path_of(STEPS + 1))
    record = json.loads((run / "run.json").read_text())
    del record["finished"]["unet2"]
    (run / "run.json").write_text(json.dumps(record))
    told = f"unet1, whose model stays that of step {STEPS} until its training ends; unet2\n"
    assert told in succeed("inspect", run)


def test_the_embeddings_still_belong_to_their_pictures(stored):
    clip, source = load_clip(stored / "run" / "clip"), open_source(stored / "run" / "data")
    (batch,) = source.scan(source.count, image_size=16, embeddings=stored / "run" / "embeddings")
    assert open_source(stored / "run" / "embeddings").clip_identity == clip.identity
    assert_close(batch.image_embed, clip.embed_image(batch.images).image_embed, atol=2e-3, rtol=0)
    assert_close(batch.text_embed, clip.embed_text(batch.captions).text_embed, atol=2e-3, rtol=0)


def test_a_trainer_loads_its_checkpoint_whole_and_goes_on(stored):
    trainer, file = new_trainer(stored / "run"), stored / "trainer.safetensors"
    assert_close(trainer.load(file), {"epoch": 3, "last": {"embed": wave(2, 8)}})

    def values(path):
        """Whatever a later release calls the tensors."""
        return torch.cat([tensor.flatten().double() for tensor in load_file(path).values()])

    trainer.save(stored / "again.safetensors", epoch=3, last={"embed": wave(2, 8)})
    assert torch.isin(values(file), values(stored / "again.safetensors")).all()
    train_step(trainer)
    assert trainer.num_steps_taken(1) == STEPS + 1
