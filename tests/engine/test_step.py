import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dalle2_train.engine.config import EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.errors import Diverged
from dalle2_train.engine.optimizers import Optimizer, orthogonalise
from dalle2_train.engine.runtime import Runtime, make_runtime
from diffusion_core.errors import InputError
from diffusion_core.lora import add_lora
from tests.trainers.models import cascade, clip, prior

from .toy import assert_same, snapshot, toy

OPTIMIZERS = pytest.mark.parametrize("optimizer", ["adamw", "muon"])


def batch(size=7):
    return {"images": torch.randn(size, 3, 4, 4), "noise": torch.randn(size, 3, 4, 4)}


def step(engine, **inputs):
    loss = engine.backward(**(inputs or batch()))
    engine.update()
    return loss


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


def test_steps_equal_plain_adamw_with_clipping_and_no_decay_on_gains_and_biases():
    model = toy(norm=False)
    plain = copy.deepcopy(model)
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1]},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    reference = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.3)
    engine = Engine(model, EngineConfig(lr=1e-2, wd=0.3, eps=1e-6, max_grad_norm=0.5))
    for _ in range(5):
        inputs = batch()
        step(engine, **inputs)
        reference.zero_grad()
        plain(**inputs).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        reference.step()
        assert engine.stats()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.5
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("limit", [1, 3, 7, 100])
def test_chunks_give_the_loss_and_gradient_of_the_whole_batch(limit):
    inputs, whole, chunked = batch(), toy(norm=False), toy(norm=False)
    expected = whole(**inputs)
    expected.backward()
    torch.testing.assert_close(
        Engine(chunked, EngineConfig(max_batch_size=limit)).backward(**inputs), expected
    )
    torch.testing.assert_close(gradients(chunked), gradients(whole))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"images": torch.ones(2, 1), "noise": torch.ones(3, 1)}, r"batches of \[2, 3\]"),
        ({"images": torch.ones(0, 1)}, "empty"),
        ({"images": torch.ones(2, 1), "max_batch_size": 0}, "max_batch_size is 0"),
    ],
)
def test_unusable_batches_are_named(inputs, message):
    with pytest.raises(InputError, match=message):
        Engine(toy()).backward(**inputs)


@OPTIMIZERS
@pytest.mark.parametrize("fault", ["input", "loss only", "gradient only"])
def test_a_non_finite_step_changes_nothing(optimizer, fault, impatient):
    model, broken = toy(), []

    def loss(images):
        if broken and fault == "gradient only":
            return model(images) + (model.head.bias * 0).sqrt().sum()
        if broken and fault == "loss only":
            return model(images) + math.inf
        return model(images * math.nan if broken else images)

    engine = Engine(model, EngineConfig(optimizer=optimizer, use_ema=False), loss_fn=loss)
    learned = lambda: {k: v for k, v in snapshot(engine).items() if "counters/" not in k}  # noqa: E731
    good = step(engine, images=torch.randn(4, 3, 4, 4))
    before = learned()
    broken.append(True)
    step(engine, images=torch.randn(4, 3, 4, 4))
    assert_same(learned(), before)
    statistics = engine.stats()
    assert (statistics["skipped_steps"], statistics["loss"]) == (1, good.item())
    assert not engine.check_health()
    for _ in range(2):
        step(engine, images=torch.randn(4, 3, 4, 4))
    with pytest.raises(Diverged, match="3 steps"):
        engine.check_health()


@OPTIMIZERS
def test_a_step_never_reads_from_the_device(optimizer):
    """Meta tensors have no values to read, and refuse to mix with a stray tensor on the CPU."""
    engine = Engine(toy(), EngineConfig(optimizer=optimizer, max_batch_size=4), make_runtime("fp32", "meta"))
    for _ in range(3):
        assert step(engine).is_meta
    on_host = {name for name, tensor in engine.state_dict().items() if not tensor.is_meta}
    assert on_host == {f"counters/{name}" for name in ("step", "ema_step", "loss_scale", "taken_in_a_row")}


REAL_MODELS = {
    "clip": (clip, {"text": ["a", "b"], "images": torch.rand(2, 3, 16, 16), "return_loss": True}),
    "prior": (prior, {"text_embed": torch.randn(2, 8), "image_embed": torch.randn(2, 8)}),
    "unet1": (
        lambda: cascade().stages[0],
        {"images": torch.rand(2, 3, 8, 8), "image_embed": torch.randn(2, 8)},
    ),
    "unet2": (lambda: cascade().stages[1], {"images": torch.rand(2, 3, 16, 16)}),
}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_nor_does_a_step_of_a_real_model_with_a_scaled_loss(name, monkeypatch):
    monkeypatch.setattr(Engine, "autocast", lambda _: nullcontext())  # The meta device has none.
    build, inputs = REAL_MODELS[name]
    engine = Engine(build(), EngineConfig(optimizer="muon"), make_runtime("fp16", "meta"))
    assert step(engine, **inputs).is_meta


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
@OPTIMIZERS
def test_each_precision_is_really_used_and_learns(precision, dtype, optimizer):
    """All in one process, where Accelerate's own precision is shared and its fp16 on a CPU is fp32."""
    model, seen = toy(), set()
    model.head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    engine = Engine(model, EngineConfig(optimizer=optimizer, lr=1e-2), make_runtime(precision))
    losses = [step(engine).item() for _ in range(60)]
    assert seen == {dtype}
    assert max(losses[-5:]) < losses[0] / 4


def test_fp16_scales_the_loss_down_after_an_overflow_and_reports_the_true_gradient():
    model, inputs = toy(norm=False), batch()
    inputs["images"] *= 30
    model(**inputs).backward()
    norm = nn.utils.get_total_norm(list(gradients(model).values())).item()
    engine = Engine(model, EngineConfig(lr=0, wd=0), make_runtime("fp16"))
    for _ in range(12):
        step(engine, **inputs)
    statistics = engine.stats()
    assert 0 < statistics["skipped_steps"] < 12
    assert engine.state_dict()["counters/loss_scale"] == 2 ** (16 - statistics["skipped_steps"])
    assert statistics["grad_norm"] == pytest.approx(norm, rel=1e-2)


@pytest.mark.parametrize(
    ("scale", "in_a_row", "factor", "expected"),
    [
        (4.0, 1998, 1, 4),
        (4.0, 1999, 1, 8),
        (4.0, 3999, 1, 8),
        (4.0, 1999, math.nan, 2),
        (1.0, 0, math.nan, 1),
    ],
)
def test_the_loss_scale_doubles_after_2000_steps_and_never_falls_below_1(scale, in_a_row, factor, expected):
    engine = Engine(toy(), runtime=make_runtime("fp16"))
    counters = {"counters/loss_scale": torch.tensor(scale), "counters/taken_in_a_row": torch.tensor(in_a_row)}
    engine.load_state_dict(counters)
    step(engine, images=torch.randn(4, 3, 4, 4) * factor)
    assert engine.state_dict()["counters/loss_scale"] == expected


@pytest.mark.parametrize(("fast", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_is_bf16_only_where_the_hardware_has_it(monkeypatch, fast, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert make_runtime("auto", "cpu:0").precision == expected


def test_unusable_hardware_and_deepspeed_are_refused(monkeypatch):
    with pytest.raises(InputError, match="cuda:99"):
        make_runtime(device="cuda:99")
    with pytest.raises(InputError, match="fp8"):
        make_runtime("fp8")
    accelerator = make_runtime().accelerator
    monkeypatch.setenv("ACCELERATE_USE_MEGATRON_LM", "true")
    with pytest.raises(InputError, match="DeepSpeed and Megatron"):
        Runtime.of(accelerator)


def test_compile_takes_the_loss_through_the_compiler(monkeypatch):
    graphs, real = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=backend))
    inputs = batch()
    losses = [
        step(Engine(toy(norm=False), runtime=make_runtime("fp32", compile=flag)), **inputs)
        for flag in (False, True)
    ]
    assert len(graphs) == 1
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(shape, dtype):
    matrices = torch.randn(shape) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(matrices, dtype).float() @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    assert (inner - sizes.diag_embed()).abs().max() < 0.05


def test_muon_takes_hidden_kernels_as_one_batch_and_leaves_the_rest_to_adamw():
    model = toy()
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizer = Optimizer(model, EngineConfig(optimizer="muon"))
    groups = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    hidden = ["hidden.0.weight", "hidden.1.weight"]
    assert hidden in groups
    for parameter, name in names.items():
        assert ("momentum" if name in hidden else "exp_avg") in optimizer.state[parameter]
    assert sorted(name for group in groups for name in group) == sorted(names.values())


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_muon_step_is_the_orthogonalised_gradient_at_adamws_size(layout):
    layer = nn.Conv2d(16, 32, 3, bias=False).to(memory_format=layout)
    before, gradient = layer.weight.detach().clone(), torch.randn(32, 16, 3, 3)
    config = EngineConfig(optimizer="muon", lr=0.1, wd=0.5)
    step(Engine(layer, config, loss_fn=lambda slope: (layer.weight * slope).sum()), slope=gradient)
    update = (before * (1 - 0.1 * 0.5) - layer.weight.detach()) / 0.1
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    assert F.cosine_similarity(update.flatten(), (left @ right).flatten(), dim=0) > 0.97
    assert update.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.2)


def test_a_process_that_should_have_others_does_not_train_alone(monkeypatch):
    make_runtime()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="torchrun"):
        make_runtime()


class Mixed(nn.Module):
    """What users' backbones hold: torch's attention, and frozen, unused and integer parameters."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.frozen, self.unused, self.out = (nn.Linear(16, 16) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.order = nn.Parameter(torch.arange(16), requires_grad=False)

    def forward(self, x):
        hidden = self.frozen(x)[..., self.order]
        return F.mse_loss(self.out(hidden + self.attention(hidden, hidden, hidden)[0]), x)


@OPTIMIZERS
@pytest.mark.parametrize("lora", [False, True])
def test_any_module_learns_and_resumes_and_its_idle_parameters_stay(optimizer, lora):
    def new():
        torch.manual_seed(0)
        model = Mixed()
        if lora:
            peft = pytest.importorskip("peft")
            peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=["out", "unused"]), model)
        return Engine(model, EngineConfig(optimizer=optimizer, lr=3e-2))

    engine, resumed, x = new(), new(), torch.randn(4, 3, 16)
    before = snapshot(engine.module)
    losses = [step(engine, x=x) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
    for name, weight in engine.module.named_parameters():
        assert torch.equal(weight, before[name]) == (not weight.requires_grad or "unused" in name), name
    resumed.load_state_dict(engine.state_dict())
    for each in engine, resumed:
        step(each, x=x)
    assert_same(resumed.state_dict(), engine.state_dict())


@OPTIMIZERS
def test_a_part_with_an_lr_scale_takes_adamw_steps_of_that_share(optimizer):
    model = toy()
    model.hidden[0].lr_scale = 0.02
    before = snapshot(model)
    engine = Engine(model, EngineConfig(optimizer=optimizer, lr=0.1, wd=0))
    engine.backward(**batch())
    engine.update()
    moved = {name: (tensor - before[name]).abs().float().median() for name, tensor in snapshot(model).items()}
    # AdamW's first step moves each weight by the rate itself.
    assert moved["hidden.0.weight"] == pytest.approx(0.002, rel=0.01)
    assert moved["stem.weight"] == pytest.approx(0.1, rel=0.01)


def test_under_lora_the_base_is_held_once_and_never_saved():
    pytest.importorskip("peft")
    model = prior()
    add_lora(model, 2)
    engine = Engine(model, EngineConfig(lr=0.01))
    engine.backward(text_embed=torch.randn(4, 8), image_embed=torch.randn(4, 8))
    engine.update()
    state = engine.state_dict()
    for (name, online), ema in zip(model.named_parameters(), engine.ema_module.parameters(), strict=True):
        assert (
            (online is not ema) == (f"model/{name}" in state) == (f"ema/{name}" in state) == ("lora_" in name)
        )
        assert torch.equal(online, ema)
