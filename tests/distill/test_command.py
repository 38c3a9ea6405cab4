"""`dalle2-train distill`, and what the other commands do with its result."""

import shutil
import signal

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dalle2_train import DALLE2
from dalle2_train.engine.engine import Engine
from dalle2_train.pipeline.config import read_pipeline
from dalle2_train.workflow.folder import RunFolder
from tests.run.commands import command, contents, refuse, same, succeed, train, weights
from tests.run.test_processes import free_port, printed_by, torchrun

QUICK = "--set", "evaluation={validation_samples: 2, samples: 4, pictures: 1}"
QUICK += "--set", "decoder.train.batch_size=2", "--set", "distill.teacher_steps=4"
TWO_STEPS = "--steps", 3, "--sample-steps", 2, *QUICK


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, pictures):
    """A guided cascade."""
    folder = tmp_path_factory.mktemp("teacher") / "run"
    options = "decoder.model.image_sizes=[8, 16]", "drawing.cond_scale=2", "drawing.prior_cond_scale=1.5"
    options += "data.held_out=4", "decoder.model.use_noise_for_lowres_cond=true"
    train("run", pictures, folder, *QUICK[:2], *(word for each in options for word in ("--set", each)))
    return folder


@pytest.fixture(scope="module")
def fast(tmp_path_factory, teacher):
    folder, before = tmp_path_factory.mktemp("fast") / "run", contents(teacher)
    assert "Plan: unet1, unet2; preset distill;" in succeed("distill", teacher, "--out", folder, *TWO_STEPS)
    assert contents(teacher) == before
    return folder


def passes(model, *prompt):
    """The rows that each call of each Unet takes for one image."""
    calls = []
    for unet in model.decoder.unets:
        unet.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    assert model(*prompt).isfinite().all()
    return calls


def test_each_unet_learns_to_take_its_steps_unguided_and_the_rest_is_kept(teacher, fast):
    slow, quick = DALLE2.from_pretrained(teacher), DALLE2.from_pretrained(fast)
    assert passes(slow, "a red field") == [2] * 4 + [1] * 4 and passes(quick, "a red field") == [1] * 4
    assert [each.cond_scale for each in quick.decoder.config.distilled] == [2, 1]
    for old, new in zip(slow.decoder.stages, quick.decoder.stages, strict=True):
        assert not same(old.state_dict(), new.state_dict())
    assert same(weights(teacher, "prior"), weights(fast, "prior"))
    assert RunFolder(fast).config.data.held_out == 4 and (fast / "report.html").exists()


def test_the_prior_takes_the_steps_that_were_measured(teacher, tmp_path):
    options = "--set", "distill.prior_tolerance=100", "--set", "decoder.train.1.frozen=true", "--guidance", 3
    assert "prior: 2 steps do the work of its 4." in succeed(
        "distill", teacher, "--out", tmp_path, *TWO_STEPS, *options
    )
    model, seen = DALLE2.from_pretrained(tmp_path), {}
    model("a red field", callback=lambda now: seen.update({now.stage: now.steps}))
    assert seen == {"prior": 2, "unet1": 2, "unet2": 4} and model.decoder.config.distilled[0].cond_scale == 3


@pytest.mark.parametrize("stop_after", [2, 4])
def test_it_resumes_exactly_without_its_teacher_and_exports_meanwhile(
    teacher, fast, tmp_path, monkeypatch, stop_after
):
    moved, out, update, updates = (
        shutil.copytree(teacher, tmp_path / "teacher"),
        tmp_path / "out",
        Engine.update,
        [],
    )

    def stopping(engine, *args):
        updates.append(update(engine, *args))
        if len(updates) == stop_after:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Engine, "update", stopping)
    assert command("distill", moved, "--out", out, *TWO_STEPS).status == 128 + signal.SIGTERM
    shutil.rmtree(moved)
    succeed("export", out, "--out", tmp_path / "early")
    early = DALLE2.from_pretrained(tmp_path / "early")
    assert passes(early, "a red field") == [1] * (2 + (4 if stop_after == 2 else 2))
    succeed("distill", moved, "--out", out, *TWO_STEPS)
    assert same(weights(out, "decoder"), weights(fast, "decoder")) and read_pipeline(out) == read_pipeline(
        fast
    )


def test_a_finished_run_goes_on_with_the_same_teacher_but_not_with_other_steps(teacher, fast, tmp_path):
    out = shutil.copytree(fast, tmp_path / "out")
    assert "begun with distill.sample_steps 2" in refuse(
        "distill", teacher, "--out", out, "--sample-steps", 1
    )
    assert "Leave out frozen" in refuse("distill", teacher, "--out", out, "--set", "drawing.cond_scale=2")
    succeed("distill", teacher, "--out", out, "--steps", 4)
    assert not same(weights(out, "decoder"), weights(fast, "decoder"))
    original = weights(teacher, "decoder")
    for name, tensor in load_file(out / "replay" / "unet1.safetensors").items():
        assert torch.equal(tensor, original[f"stages.0.unet.{name}"])


def test_two_processes_end_with_equal_students(teacher, tmp_path):
    job = "-m", "tests.run.spied", "distill", teacher, "--out", tmp_path / "out", *TWO_STEPS
    assert "2 x cpu" in printed_by(torchrun(free_port(), "--nproc_per_node", 2, *job))
    for stage in "unet1", "unet2":
        assert same(*(load_file(tmp_path / f"{stage}-{rank}.safetensors") for rank in range(2)))
    assert read_pipeline(tmp_path / "out").prior_timesteps


def test_every_drawing_command_works_with_an_export(fast, pictures, tmp_path):
    model, one, two = tmp_path / "model", pictures / "0.png", pictures / "1.png"
    succeed("export", fast, "--out", model)
    mask = Image.new("L", (16, 16))
    mask.paste(255, (0, 0, 8, 8))
    mask.save(tmp_path / "mask.png")
    Image.open(one).resize((8, 8)).save(tmp_path / "small.png")
    commands = [
        ("generate", "a red field", "--negative", "a blue field", "--steps", 2, "--guidance", 1),
        ("generate", "a red field", "--size", 32),
        ("variations", one, "--num", 1),
        ("interpolate", one, two, "--frames", 2),
        ("edit", one, "a red field", "a blue field"),
        ("inpaint", one, tmp_path / "mask.png", "a red field"),
        ("upscale", tmp_path / "small.png"),
    ]
    for name, *words in commands:
        succeed(name, model, *words, "--out", tmp_path / "images")
    assert len(list(tmp_path.glob("images/*.png"))) == len(commands) + 1


def test_what_a_student_cannot_do_is_refused_with_a_remedy(teacher, fast, pictures, tmp_path):
    out, data = ("--out", tmp_path / "out"), ("--data", pictures)
    refusals = {
        ("generate", fast, "a", "--guidance", 3): "CFG scale of 2 folded in",
        ("generate", fast, "a", "--steps", 8): "another --sample-steps",
        ("generate", fast, "a", "--sampler", "dpmpp_2m"): "Leave out the sampler",
        ("generate", fast, "a", "--negative", "b", "--prior-guidance", 1): "acts through guidance",
        ("interpolate", fast, pictures / "0.png", pictures / "1.png", "--guidance", 2): "folded in",
        ("run", pictures, "--from", fast): "is distilled, and cannot train on",
        ("distill", fast): "is distilled, and cannot train on",
        ("distill", teacher / "decoder"): "Add --data DATA",
        ("distill", teacher, *data, "--set", "drawing.cond_scale=3"): "as --guidance",
        ("distill", teacher, "--sample-steps", 33): "distill.sample_steps",
        ("run", pictures, "--set", "distill.sample_steps=2"): "no decoder to distil",
    }
    for words, message in refusals.items():
        assert message in refuse(*words, *out), words
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def released():
    pytest.importorskip("diffusers")
    from tests.released.repositories import tiny_repositories

    return tiny_repositories()


def test_karlo_is_distilled_into_adapters_that_bring_their_steps_to_the_base(released, pictures, tmp_path):
    out, options = tmp_path / "out", ("--data", pictures, "--lora", 2, *TWO_STEPS)
    succeed("distill", released.karlo_variations, "--prior", released.karlo, "--out", out, *options)
    assert all("lora_" in name for name in load_file(out / "replay" / "unet1.safetensors"))
    succeed("export", out, "--out", tmp_path / "adapter")
    model = DALLE2.from_pretrained(released.karlo, adapter=tmp_path / "adapter")
    first, second = model.decoder.config.distilled
    assert first.cond_scale == 8 and second.times[-1] == 0
    assert passes(model, "a") == [1] * 3  # The upsampler's own last network takes the fourth.
    base = DALLE2.from_pretrained(released.karlo).decoder.stages
    assert same(base[1].unet.last_step.state_dict(), model.decoder.stages[1].unet.last_step.state_dict())
    assert not any(
        same(a.state_dict(), b.state_dict()) for a, b in zip(base, model.decoder.stages, strict=True)
    )


def test_kandinsky_and_a_bare_unet_are_distilled_but_not_a_unet_for_inpainting(released, pictures, tmp_path):
    options = "--data", pictures, *TWO_STEPS
    for base, prompt in (released.kandinsky, ["a"]), (released.ddpm, []):
        succeed("distill", base, "--out", tmp_path / base.name, *options)
        assert passes(DALLE2.from_pretrained(tmp_path / base.name), *prompt) == [1, 1]
    out = "--out", tmp_path / "out"
    assert "Leave out --guidance" in refuse("distill", released.ddpm, *out, *options, "--guidance", 2)
    prior = "--prior", released.kandinsky_prior
    assert "made for inpainting" in refuse("distill", released.kandinsky_inpaint, *prior, *out, *options)
    assert "no decoder to distil" in refuse("distill", released.kandinsky_prior, *out, *options)
