"""Peak memory of loading a large model, as a multiple of its size in fp32. It needs Linux.

Each model is written and then loaded in a fresh process, which has imported its libraries beforehand and
reads every weight afterwards, so that pages mapped from a file count too.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft  # noqa: F401
import torch
from diffusers import PriorTransformer
from torch import nn

from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_unet import Decoder, Unet
from diffusion_core import add_lora
from diffusion_core.hub import Origin
from diffusion_core.weights import load_outside, uninitialized

Write = Callable[[Path], None]
Load = Callable[[Path], nn.Module]


def filled(build: Callable[[], Any]) -> Any:
    with uninitialized():
        model = build()
    for weight in model.parameters():
        weight.data.fill_(0.01)
    return model


def cases(layers: int) -> dict[str, tuple[Write, Load]]:
    def prior(folder: Path) -> None:
        filled(lambda: DiffusionPrior(DiffusionPriorNetwork(2048, layers, heads=32))).save_pretrained(folder)

    def decoder(folder: Path) -> None:
        build = partial(Unet, 32 * layers, dim_mults=(1, 2, 3, 4), image_embed_dim=768)
        filled(lambda: Decoder(build(), image_size=64)).save_pretrained(folder)

    def adapted(folder: Path) -> None:
        prior(folder / "base")
        add_lora(model := DiffusionPrior.from_pretrained(folder / "base"), 8)
        model.save_pretrained(folder, refer="any")

    def outside(folder: Path, dtype: torch.dtype = torch.float32, **options: Any) -> None:
        model = filled(partial(PriorTransformer, num_layers=layers))
        model.type(dtype).save_pretrained(folder, **options)

    def load(folder: Path) -> nn.Module:
        return load_outside(PriorTransformer, Origin.of(folder))

    return {
        "Our prior": (prior, DiffusionPrior.from_pretrained),
        "Our decoder": (decoder, Decoder.from_pretrained),
        "Our prior, as LoRA adapters on a base": (adapted, DiffusionPrior.from_pretrained),
        "A prior of diffusers": (outside, load),
        "The same in shards": (partial(outside, max_shard_size="500MB"), load),
        "The same in fp16": (partial(outside, dtype=torch.float16), load),
        "The same as a .bin file": (partial(outside, safe_serialization=False), load),
    }


def measure(name: str, load: Load, folder: Path) -> None:
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    weights = list(load(folder).parameters())
    for weight in weights:
        weight.data.sum()
    seconds, size = time.perf_counter() - began, sum(weight.nbytes for weight in weights)
    peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    print(f"| {name} | {size / 1e9:.2f} GB | {peak / size:.2f} | {seconds:.1f} s |", flush=True)


def in_a_process(function: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10, help="Ten make about 2 GB.")
    parser.add_argument("--only", default="", help="Words in the names of the cases to run.")
    options = parser.parse_args()
    print("| Model | Size | Peak memory over size | Time |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (write, load) in cases(options.layers).items():
            if options.only in name:
                in_a_process(write, folder := Path(scratch, "model"))
                in_a_process(measure, name, load, folder)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
