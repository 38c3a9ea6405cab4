"""The speed of a preset's stages, from JPEG shards through the loader to the optimizer and the EMA."""

import gc
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dalle2_clip_adapters import CLIP
from dalle2_data import open_source
from dalle2_train.cli.training import tune_process
from dalle2_train.engine.batches import chunks, to_device
from dalle2_train.engine.rehearsal import fit_batch
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.stages.session import Session
from dalle2_train.workflow.folder import RunFolder
from dalle2_train.workflow.plan import make_plan
from dalle2_train.workflow.request import make_request
from dalle2_train.workflow.resolving import Hardware

from ..data import write_shards
from .machine import peak_rate, seconds_of, take_peak_gib

WARM_UP_STEPS, COUNTED_SAMPLES = 3, 2
COMPILED_STAGE = "unet1"  # It takes most of a run's time.


def measure(preset: str, compiles: bool, device: torch.device, folder: Path) -> Iterator[str]:
    is_toy = device.type == "cpu"
    if is_toy and compiles:
        os.environ["ACCELERATE_DYNAMO_BACKEND"] = "EAGER"
        yield "On a CPU the step is only traced, because generating its code would take minutes.\n"
    data = write_shards(folder / "shards", 4, *((8, 16) if is_toy else (512, 256)))
    source, runtime = open_source(data), make_runtime(device=device, compile=compiles)
    tune_process(runtime)
    request = make_request("run", data, preset=preset, steps=1, device=device, compile=compiles)
    plan, _ = make_plan(request, source, RunFolder(folder / "run"), Hardware.of(runtime))
    # Untrained weights take as long as trained ones.
    clip = CLIP.from_config(plan.config.clip.model)
    session = Session(plan.config, folder / "run", source, runtime, {}, clip=clip)
    peak, origin = peak_rate(device)
    yield f"In {runtime.precision}, with {plan.config.data.workers} workers."
    yield f"The peak is {peak / 1e12:.3g} TFLOP/s, from {origin}.\n"
    yield (
        "| Stage | Parameters | Batch | Start | Samples/s | Share of the peak | Memory |\n" + "|---" * 7 + "|"
    )
    for stage in [COMPILED_STAGE] if compiles else plan.stages:
        yield _row(stage, session, peak, seconds=0.1 if is_toy else 4)
        gc.collect()


def _row(stage: str, session: Session, peak: float, seconds: float) -> str:
    config, device = session.config, session.runtime.device
    take_peak_gib(device)
    recipe, size = config.spec_of(stage).recipe(stage, session), config.stages[stage].batch_size
    engine, reading = recipe.trainer.engine, {**recipe.reading, **recipe.training_reading}
    batches = iter(
        session.train.stream(size, workers=config.data.workers, processes=True, device=device, **reading)
    )

    first = to_device(dict(recipe.training_inputs(next(batches))), device)
    fit_batch([engine], first, session.memory_to_train_in(), None)
    at_once = engine.config.max_batch_size

    def train(steps: int) -> None:
        for batch in islice(batches, steps):
            engine.backward(**to_device(dict(recipe.training_inputs(batch)), device))
            engine.update()

    start = seconds_of(lambda: train(WARM_UP_STEPS), device)
    # These steps also use up the batches that the workers had ready, which would flatter the loader.
    ready = 2 * config.data.workers + 1
    steps = math.ceil(seconds * ready / seconds_of(lambda: train(ready), device))
    rate = steps * size / seconds_of(lambda: train(steps), device)
    memory = take_peak_gib(device)
    if not math.isfinite(engine.stats()["loss"]):
        raise ArithmeticError(f"No step of {stage} had a finite loss and gradient.")

    # The counter sees only the plain form of attention, which needs far more memory for each sample.
    _, few, *_ = next(chunks((), recipe.inputs_of(next(batches)), COUNTED_SAMPLES, device))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        engine.loss_fn(**few).backward()
    share = rate * counter.get_total_flops() / COUNTED_SAMPLES / peak
    weights = sum(weight.numel() for weight in engine.module.parameters())
    figures = f"{start:.0f} s | {rate:,.0f} | {share:.1%} | {memory:.1f} GiB"
    batch = f"{size}, {at_once} at once" if at_once else size
    return f"| {stage} | {weights / 1e6:.3g} M | {batch} | {figures} |"
