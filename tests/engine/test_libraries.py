"""Accelerate's settings are followed, and each piece of our own has a shortfall of a library behind it."""

import copy
import gc
import json
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import ema_pytorch
import pytest
import torch
from accelerate import Accelerator, AutocastKwargs, GradScalerKwargs
from torch import nn

from dalle2_train.engine.engine import Engine
from dalle2_train.engine.runtime import Runtime, make_runtime
from dalle2_train.trainers import DiffusionPriorTrainer
from tests.trainers.models import prior

from .toy import toy

IMAGES = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def compiled(monkeypatch):
    """The keywords of each call of the compiler, which then does nothing."""
    calls = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: calls.append(options) or function)
    return calls


@pytest.mark.parametrize(
    ("launcher", "own", "expected"),
    [(None, "auto", "bf16"), ("no", "auto", "fp32"), ("fp16", "auto", "fp16"), ("no", "bf16", "bf16")],
)
def test_precision_follows_the_launcher_unless_it_is_stated(monkeypatch, launcher, own, expected):
    make_runtime()
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    if launcher:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    assert make_runtime(own, "cpu").precision == expected


@pytest.mark.parametrize(
    ("launcher", "own", "backend"),
    [
        ("NO", None, None),
        ("EAGER", None, "eager"),
        ("EAGER", True, "eager"),
        ("EAGER", False, None),
        ("NO", True, "inductor"),
    ],
)
def test_so_does_the_compiler(monkeypatch, compiled, launcher, own, backend):
    make_runtime()
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", launcher)
    monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "max-autotune")
    Engine(toy(), runtime=make_runtime("fp32", compile=own)).backward(IMAGES)
    assert compiled == ([{"backend": backend, "mode": "max-autotune"}] if backend else [])
    assert not Runtime.of(Accelerator()).compiles


def test_a_trainer_takes_a_compiler_of_its_own(compiled):
    make_runtime()
    for options in {"accelerator_dynamo_backend": "aot_eager"}, {}:
        DiffusionPriorTrainer(prior(), **options)(text_embed=torch.eye(8), image_embed=torch.eye(8))
    assert compiled == [{"backend": "aot_eager"}]


def test_regional_compilation_is_not_dropped_in_silence(monkeypatch, compiled):
    make_runtime()
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "true")
    with pytest.warns(UserWarning, match="whole loss"):
        Engine(toy(), runtime=make_runtime("fp32", compile=True)).backward(IMAGES)
    assert len(compiled) == 1


def test_models_do_not_share_the_compilers_limit_and_are_freed(monkeypatch):
    graphs, real = [], torch.compile
    backend = lambda graph, _: graphs.append(None) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=backend))
    runtime, layer = make_runtime("fp32", compile=True), nn.Linear(4, 4)
    for loss_fn in (lambda x: layer(x).sum(), lambda x: layer(x).mean()):
        engine = Engine(layer, runtime=runtime, loss_fn=loss_fn)
        with torch._dynamo.config.patch(cache_size_limit=1):
            engine.backward(torch.ones(2, 4))
    assert len(graphs) == 2
    wrapper = weakref.ref(engine._forward)
    del engine
    gc.collect()
    assert wrapper() is None


def test_the_scalers_and_autocasts_handlers_are_followed():
    handlers = [GradScalerKwargs(init_scale=4.0, growth_interval=1), AutocastKwargs(enabled=False)]
    model, seen = toy(), set()
    model.head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    engine = Engine(model, runtime=make_runtime("fp16", kwargs_handlers=handlers))
    engine.backward(IMAGES)
    engine.update()
    assert (engine.state_dict()["counters/loss_scale"], seen) == (8, {torch.float32})


USERS_OWN = """
import json, torch
from accelerate import Accelerator
from dalle2_train import DiffusionPriorTrainer
from tests.trainers.models import prior

backends, real, facts = [], torch.compile, {}
torch.compile = lambda function, backend: backends.append(backend) or function
accelerator = Accelerator(cpu=True, mixed_precision="bf16", dynamo_backend="eager")
cases = {"given": {"accelerator": accelerator}, "own": {"accelerator_dynamo_backend": "aot_eager"}}
for name, options in cases.items():
    model, seen = prior(), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    DiffusionPriorTrainer(model, **options)(text_embed=torch.eye(8), image_embed=torch.eye(8))
    facts[name] = torch.bfloat16 in seen
print(json.dumps([facts, backends]))
"""


def test_a_users_accelerator_is_followed_and_does_not_leak_into_another_trainer():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", USERS_OWN], cwd=root, env=environment)
    assert json.loads(printed) == [{"given": True, "own": False}, ["eager", "aot_eager"]]


OWN_THEN_USERS = """
import json, sys, torch
from accelerate import Accelerator
from dalle2_train import DiffusionPriorTrainer
from tests.trainers.models import prior

trainer = DiffusionPriorTrainer(prior(), accelerator_mixed_precision="bf16")
trainer(text_embed=torch.eye(8), image_embed=torch.eye(8))
trainer.update()
imported = ["torch._dynamo" in sys.modules]
torch.optim.AdamW(trainer.parameters())
imported.append("torch._dynamo" in sys.modules)
print(json.dumps([Accelerator(mixed_precision="no").mixed_precision, imported]))
"""


def test_a_trainer_leaves_the_precision_of_the_process_alone_and_unlike_torchs_adamw_imports_no_compiler():
    printed = subprocess.check_output([sys.executable, "-c", OWN_THEN_USERS], cwd=Path(__file__).parents[2])
    assert json.loads(printed) == ["no", [False, True]]


def test_shortfall_the_first_accelerator_fixes_precision_and_compiler_for_the_process():
    first = Accelerator()
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(mixed_precision="bf16" if first.mixed_precision != "bf16" else "fp16")
    assert Accelerator(dynamo_backend="aot_eager").state.dynamo_plugin.backend.value == "NO"


@pytest.mark.parametrize("enabled", [False, True])
def test_shortfall_a_grad_scaler_skips_only_in_fp16_and_its_scale_has_no_floor(enabled):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.AdamW([weight], fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=enabled)
    scaler.scale(weight.sum() * math.nan).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.isnan().item(), scaler.get_scale()) == ((False, 0.5) if enabled else (True, 1))


def test_shortfall_loading_adamws_state_keeps_the_files_memory_layout():
    weight = nn.Parameter(torch.randn(4, 4, 3, 3).to(memory_format=torch.channels_last))
    weight.grad, optimizer = torch.randn_like(weight), torch.optim.AdamW([weight], fused=True)
    optimizer.step()
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0] = {kind: tensor.contiguous() for kind, tensor in state["state"][0].items()}
    optimizer.load_state_dict(state)
    assert optimizer.state[weight]["exp_avg"].stride() != weight.stride()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon at all")
def test_shortfall_torchs_muon_refuses_kernels():
    with pytest.raises(ValueError, match="2D"):
        torch.optim.Muon([nn.Conv2d(16, 16, 3).weight])


def test_shortfall_ema_pytorchs_decay_stays_below_its_beta_for_most_runs():
    ema = ema_pytorch.EMA(nn.Linear(1, 1), beta=0.9999)
    ema.step.fill_(200_000)
    assert ema.get_current_decay() < 0.9998
