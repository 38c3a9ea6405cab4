"""`--precision` and `--compile`, and noise that is the same on every device."""

import json

import pytest
import torch

from dalle2_train import cli
from dalle2_train.cli.generating import ModelFlags
from dalle2_train.pipeline.placement import set_precision
from diffusion_core.seeds import item_generators, randn

from .command import run
from .models import seeds, tiny_dalle2
from .test_commands import fields, generate, saved  # noqa: F401 (fixtures)

COMMANDS = [
    ("generate", "run", "a cat", "--guidance", 2),
    ("variations", "run", "a.png", "--num", 2),
    ("interpolate", "run", "a.png", "b.png", "--frames", 3),
    ("edit", "run", "a.png", "a cat", "a dog"),
    ("inpaint", "run", "a.png", "mask.png", "a cat"),
    ("upscale", "cascade", "a.png"),
]


@pytest.fixture
def compiled(monkeypatch):
    """The networks whose compiled form has run. The graphs themselves are tested with the models."""
    ran = set()

    def spy(function, **_):
        return lambda *args, **kwargs: ran.add(type(function.__self__).__name__) or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", spy)
    return ran


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_every_command_takes_both_flags(generate, tmp_path, compiled, words):  # noqa: F811
    exact = generate(*words, "--seed", 1)
    assert not compiled
    assert (generate(*words, "--seed", 1, "--compile") == exact).all() and "Unet" in compiled
    for precision, most in ("bf16", 8), ("fp16", 1):
        assert abs(generate(*words, "--seed", 1, "--precision", precision) - exact).mean() < most
    recorded = [json.loads(each["dalle2"]).get("precision") for each in fields(tmp_path / "out")]
    assert recorded[:: len(exact)] == [None, None, "bf16", "fp16"]


def test_dream_takes_both_flags(saved, tmp_path, capsys, monkeypatch, compiled):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    run(capsys, "a cat", "--model", saved / "run", "--precision", "bf16", "--compile", entry=cli.dream)
    assert json.loads(fields(tmp_path)[0]["dalle2"])["precision"] == "bf16"
    assert compiled == {"Unet", "DiffusionPriorNetwork"}


def test_only_the_denoising_networks_are_cast(saved):  # noqa: F811
    model = ModelFlags(precision="fp16").load(str(saved / "cascade"), "text")
    assert {net.dtype for net in (model.prior.net, *model.decoder.unets)} == {torch.float16}
    assert model.clip.dtype == model.decoder.stages[0].diffusion.scheduler.betas.dtype == torch.float32


@pytest.mark.parametrize(
    ("device", "has_bf16", "dtype"),
    [("cuda", True, torch.bfloat16), ("cuda", False, torch.float16), ("cpu", True, torch.float32)],
)
def test_the_default_is_half_precision_on_a_gpu_alone(monkeypatch, device, has_bf16, dtype):
    monkeypatch.setattr("dalle2_train.engine.runtime.has_fast_bf16", lambda _: has_bf16)
    model = tiny_dalle2()
    set_precision(model, "auto", torch.device(device))
    assert model.decoder.unets[0].dtype == dtype


def test_a_wrong_precision_and_a_broken_compiler_are_named(saved, tmp_path, capsys, monkeypatch):  # noqa: F811
    def broken(*_):
        raise RuntimeError("no working C++ compiler")

    real, start = torch.compile, ("generate", saved / "run", "a cat", "--out", tmp_path)
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=broken))
    for flags, words in (["--precision", "bfp16"], "Did you mean"), (["--compile"], "Leave out --compile"):
        status, _, error = run(capsys, *start, *flags)
        assert status == 2 and words in error


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 7, 7)])
def test_noise_is_drawn_on_the_host_whatever_the_device(shape):
    with torch.device("meta"):
        generators = item_generators(seeds(1, 2), 2)
        assert randn(shape, generators, torch.device("meta")).is_meta
    twins = item_generators(seeds(1, 2), 2)
    wanted = [torch.randn(shape[1:], generator=twin) for twin in twins]
    assert torch.equal(
        randn(shape, item_generators(seeds(1, 2), 2), torch.device("cpu")), torch.stack(wanted)
    )
    assert all(torch.equal(a.get_state(), b.get_state()) for a, b in zip(generators, twins, strict=True))
