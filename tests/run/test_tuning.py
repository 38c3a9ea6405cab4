"""Fine-tuning learns the new subject and its name, keeps the old prompts, and says when it has not."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dalle2_train
from dalle2_clip_adapters import load_clip
from dalle2_train import DALLE2
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.evaluation.base_samples import read_samples
from dalle2_train.evaluation.forgetting import kept_match
from dalle2_train.workflow.folder import RunFolder

from .commands import command, refuse, same, succeed, train, weights
from .samples import COLOURS, write_pictures
from .test_processes import free_port, printed_by, torchrun

YELLOW, NAME = (235, 225, 40), "a zorbly field"
PALETTE = torch.tensor([*COLOURS.values(), YELLOW]) / 255
OLD = [f"a {colour} field" for colour in COLOURS]
SMALL = "--set", "tuning.samples=24", "--set", "evaluation.pictures=6"


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    for number in range(8):
        noise = np.random.default_rng(number).integers(-20, 20, (16, 16, 3))
        Image.fromarray((noise + YELLOW).astype(np.uint8)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(NAME)
    return folder


@pytest.fixture(scope="module")
def base(pictures, tmp_path_factory):
    """It draws each colour."""
    out = tmp_path_factory.mktemp("base") / "run"
    options = "decoder.model.predict_v=false", "decoder.model.predict_x_start=true", "decoder.train.lr=6e-3"
    train("run", pictures, out, *(word for option in options for word in ("--set", option)), steps=100)
    assert shares(out)[:3].min() > 0.8
    return out


def shares(run):
    """For the old prompts and the new one, the share of their images that have their colour."""
    prompts = [prompt for prompt in (*OLD, NAME) for _ in range(16)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # The base does not know the name.
        images = DALLE2.from_pretrained(run)(prompts, generator=torch.Generator().manual_seed(0))
    nearest = torch.cdist(images.mean((2, 3)), PALETTE).argmin(1).view(4, -1)
    return (nearest == torch.arange(4)[:, None]).float().mean(1)


def tune(subject, base, out, *options, steps=2):
    return succeed("run", subject, "--from", base, "--out", out, "--steps", steps, *SMALL, *options)


def forgetting(run):
    return json.loads((run / "evaluation.json").read_text())["scores"]["ema"]["forgetting"]


@pytest.fixture(scope="module")
def tuned(subject, base, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "run"
    return out, tune(subject, base, out, steps=250)


def test_it_learns_the_subject_and_keeps_the_old_prompts(base, tuned):
    run, printed = tuned
    before, after = shares(base), shares(run)
    assert before[3] < 0.2 and after[3] >= 0.75
    assert after[:3].mean() >= 0.9 * before[:3].mean()
    assert forgetting(run)["kept"] >= 0.9
    assert "3 prompts from the base's captions" in printed and "Learning new words: 'zorbly'." in printed
    assert "The base's prompts keep" in printed and "--no-preserve" not in printed


def test_without_preserving_it_forgets_and_says_so(subject, base, tmp_path):
    printed = tune(subject, base, tmp_path, "--no-preserve", steps=100)
    after = shares(tmp_path)
    assert after[3] >= 0.75 and after[:3].mean() < 0.3
    assert forgetting(tmp_path)["kept"] < 0.5
    report = (tmp_path / "report.html").read_text()
    assert "without --no-preserve" in printed and "without --no-preserve" in report
    assert "forget its old prompts" in report and "Before and after fine-tuning" in report


def test_the_new_word_changes_no_other_text_and_is_exported(base, tuned, tmp_path):
    dalle2_train.export(tuned[0], tmp_path / "export")
    old, new = load_clip(base / "clip"), load_clip(tmp_path / "export" / "clip")
    assert new.identity == old.identity
    assert torch.equal(new.embed_text(OLD)[0], old.embed_text(OLD)[0])
    assert torch.allclose(old.embed_text(NAME)[0], old.embed_text("a field")[0], atol=1e-6)
    yellow = new.embed_image(PALETTE[3].view(1, 3, 1, 1))[0]
    for name in NAME, "zorbly", new.tokenize(NAME):
        assert (new.embed_text(name)[0] @ yellow.T).item() > (new.embed_text(OLD)[0] @ yellow.T).max()
    assert torch.equal(shares(tmp_path / "export"), shares(tuned[0]))
    assert not (tmp_path / "export" / "replay").exists()


def test_a_second_subject_keeps_the_first(tuned, tmp_path):
    data = write_pictures(tmp_path / "data", 2)
    for file in data.glob("*.txt"):
        file.write_text("a quuxish field")
    assert "'quuxish'." in tune(data, tuned[0], tmp_path / "run")
    assert set(read_samples(tmp_path / "run", "training").captions) == {*OLD, NAME}
    first, second = (load_clip(run / "clip").embed_text(NAME)[0] for run in (tuned[0], tmp_path / "run"))
    assert torch.equal(first, second)


def test_an_interrupted_run_resumes_exactly_and_extends_against_the_base(
    subject, base, tmp_path, monkeypatch
):
    origin, whole, cut = shutil.copytree(base, tmp_path / "base"), tmp_path / "whole", tmp_path / "cut"
    options, update = ("--set", "checkpoints.every_steps=2"), Engine.update
    tune(subject, origin, whole, *options, steps=4)

    def dying(engine, *arguments):
        if engine.step == 3 and hasattr(engine.module, "unet"):
            raise SystemExit(1)
        update(engine, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "update", dying)
        assert (
            command("run", subject, "--from", origin, "--out", cut, "--steps", 4, *SMALL, *options).status
            == 1
        )
    shutil.rmtree(origin)
    tune(subject, origin, cut, *options, steps=4)
    assert all(same(weights(whole, part), weights(cut, part)) for part in ("prior", "decoder"))

    (cut / "replay" / "prior.safetensors").unlink()
    assert "the base's weights, is missing" in refuse("run", subject, "--out", cut, "--steps", 5)
    assert "tuning.preserve True" in refuse("run", subject, "--out", whole, "--no-preserve")
    succeed("run", subject, "--out", whole, "--steps", 5)


def test_the_ratio_adds_images_and_the_base_prior_has_no_loss_on_its_own(subject, base, tmp_path):
    def last_rows(ratio):
        out = tmp_path / str(ratio)
        tune(subject, base, out, "--set", "prior.train.lr=0", "--set", f"tuning.ratio={ratio}")
        return {row["stage"]: row for row in read_metrics(out)}

    few, many = last_rows(0.5), last_rows(3)
    assert few["prior"]["loss"] == pytest.approx(many["prior"]["loss"], rel=1e-4)
    assert (few["unet1"]["samples"], many["unet1"]["samples"]) == (2 * (8 + 4), 2 * (8 + 24))


def test_under_lora_only_the_adapters_of_the_base_are_kept(subject, base, tmp_path):
    pytest.importorskip("peft")
    tune(subject, base, tmp_path, "--lora", 2)
    assert all(".lora_" in name for name in load_file(tmp_path / "replay" / "prior.safetensors"))
    succeed("run", subject, "--out", tmp_path, "--steps", 3)
    assert forgetting(tmp_path)["similarity_to_base"] > 0.9


def test_an_export_is_replayed_with_the_words_that_it_knows(subject, base, tmp_path):
    dalle2_train.export(base, tmp_path / "export")
    printed = tune(subject, tmp_path / "export", tmp_path / "run", "--set", "tuning.samples=64")
    assert "from the words that the base knows" in printed
    words = {
        word for prompt in read_samples(tmp_path / "run", "training").captions for word in prompt.split()
    }
    assert words >= COLOURS.keys() and "zorbly" not in words


def test_an_export_with_a_pretrained_clip_is_replayed_with_common_subjects(subject, clip_folder, tmp_path):
    train("run", subject, tmp_path / "base", "--clip", clip_folder)
    dalle2_train.export(tmp_path / "base", tmp_path / "export")
    printed = tune(subject, tmp_path / "export", tmp_path / "run")
    assert "from a list of common subjects" in printed and "new words" not in printed
    trained, compared = (
        set(read_samples(tmp_path / "run", use).captions) for use in ("training", "evaluation")
    )
    assert (len(trained), len(compared)) == (24, 12) and not trained & compared


def test_captions_of_the_new_data_are_free_to_change(subject, pictures, base, tmp_path):
    tune(subject, base, tmp_path / "own", "--set", 'tuning.prompts=["a red field", "A Zorbly  field"]')
    assert set(read_samples(tmp_path / "own", "training").captions) == {"a red field"}
    assert "Nothing is preserved" in tune(pictures, base, tmp_path / "same")


def test_a_run_begun_without_the_section_resumes_without_it(subject, base, tmp_path):
    succeed("run", subject, "--from", base, "--out", tmp_path, "--steps", 1, "--set", "tuning=null")
    record = json.loads((tmp_path / "run.json").read_text())
    del record["config"]["tuning"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    succeed("run", subject, "--from", base, "--out", tmp_path, "--steps", 2)
    assert RunFolder(tmp_path).config.tuning is None and not (tmp_path / "replay").exists()


def test_there_must_be_a_base_with_prompts(subject, uncaptioned, tmp_path):
    assert "--from" in refuse("run", subject, "--out", tmp_path / "run", "--preserve")
    train("run", uncaptioned, tmp_path / "base")
    words = "run", uncaptioned, "--from", tmp_path / "base", "--out", tmp_path / "run", "--steps", 1
    assert "a CLIP, a prior and a decoder" in refuse(*words, "--preserve")
    succeed(*words, "--no-preserve")


def test_two_processes_draw_the_same_samples_and_stay_in_step(subject, base, tuned, tmp_path):
    job = "-m", "tests.run.spied", "run", subject, "--from", base, "--out", tmp_path / "run", "--steps", 2
    printed_by(torchrun(free_port(), "--nproc_per_node", 2, *job, *SMALL, "--set", "evaluation.batch_size=4"))
    for stage in "prior", "unet1":
        assert same(*(load_file(tmp_path / f"{stage}-{rank}.safetensors") for rank in range(2)))
    alone, paired = (read_samples(run, "training") for run in (tuned[0], tmp_path / "run"))
    assert alone.captions == paired.captions and torch.allclose(alone.images, paired.images, atol=0.01)


def test_the_share_kept_is_that_of_the_lead_over_chance():
    texts, labels = torch.eye(3)[[0, 1, 0, 1, 2]], torch.tensor([0, 1, 0, 1, 2])
    before, taken_over = texts[:4], texts[[4, 4, 4, 4]]
    assert kept_match(before, before, texts, labels)["kept"] == 1
    # Each ties with the other old prompt, and loses to the new caption.
    assert kept_match(before, taken_over, texts, labels)["match"] == 0.25
    half = kept_match(before, torch.cat([before[:2], taken_over[:2]]), texts, labels)
    assert (half["base_match"], half["match"], half["kept"]) == (1, 0.625, 0.25)
    assert kept_match(before[:1], before[:1], texts[:1], labels[:1]) == {}
