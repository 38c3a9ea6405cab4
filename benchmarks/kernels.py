"""What each CPU kernel gains: real work is timed with all kernels on, and with one switched off, in turn.

python -m benchmarks.kernels [WORK ...]

A kernel stays in the library only if it gains 5% on some work, with AVX-512 or with AVX2.
"""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import yaml

from dalle2_train import DecoderTrainer
from dalle2_unet import Decoder, Unet

from .speed import work

OFF = {
    "linear": partial(patch, "diffusion_core._kernels._MOST_ROWS", 0),
    "kept_linear": partial(patch, "diffusion_core._kernels._MOST_ROWS_FOR_KEEPING", 0),
    "keeping": partial(patch, "diffusion_core._kernels.kept.KEPT_BYTES", 0),
    "winograd_sampling": partial(patch, "dalle2_unet._kernels.winograd.tile_side", lambda *_, **__: None),
    "winograd_training": partial(patch, "dalle2_unet._kernels.winograd._TRAINING_GAINS", False),
    "norm": partial(patch, "dalle2_unet._kernels.norm.kernels_apply", lambda *_: False),
}


def _step(decoder: Decoder, batch: int, **options: str) -> work.Work:
    trainer = DecoderTrainer(decoder, **options)
    images, embed = torch.rand(batch, 3, 32, 32), torch.randn(batch, 32)
    return lambda: (trainer(images, image_embed=embed), trainer.update())


def tiny_step() -> work.Work:
    preset = yaml.safe_load((files("dalle2_train") / "workflow/presets/tiny.yaml").read_text())["decoder"]
    unet = Unet(**preset["model"]["unets"][0], image_embed_dim=32)
    decoder = Decoder(unet, image_size=32, learned_variance=False, predict_x_start=True)
    return _step(decoder, preset["train"][0]["batch_size"], optimizer="muon")


def wide_step() -> work.Work:
    unet = Unet(dim=128, dim_mults=(1, 2), image_embed_dim=32, cond_dim=64)
    return _step(Decoder(unet, image_size=32), batch=8)


def prior_sampling() -> work.Work:
    prior, text = work.prior_and_text(work.names("ours"), 768, 4, 12, 8, "cpu")
    return lambda: prior.eval().p_sample_loop((8, 768), text_cond=text, timesteps=16)


# Each work, the kernels that it can use, and its timed rounds. Most are shortened from benchmarks.speed.
WORKS = {
    "prior_sampling": (prior_sampling, ["linear", "kept_linear"], 7),
    "prior_step": (partial(work.prior_step, "ours", "cpu", batch=8), ["linear"], 7),
    "decoder_sampling": (
        partial(work.decoder_sampling, "ours", "cpu", steps=4),
        ["keeping", "winograd_sampling"],
        3,
    ),
    "one_image": (partial(work.decoder_sampling, "ours", "cpu", batch=1, side=32, steps=8), ["keeping"], 3),
    "decoder_step": (partial(work.decoder_step, "ours", "cpu"), ["norm", "winograd_training"], 7),
    "wide_step": (wide_step, ["winograd_training"], 5),
    "tiny_step": (tiny_step, ["norm", "winograd_training"], 25),
}


def seconds(run: work.Work, switch: Any = nullcontext) -> float:
    with switch():
        run()  # Warms the caches up, and prepares the kernels that are kept.
        started = time.perf_counter()
        run()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"by default all: {', '.join(WORKS)}")
    names = parser.parse_args().works or list(WORKS)
    if unknown := set(names) - set(WORKS):
        parser.error(f"there is no work {min(unknown)}")
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{torch.get_num_threads()} threads with {vectors}.\n")
    print("| Work | Time | Kernel | Faster by (range) |\n" + "|---" * 4 + "|")
    for name in names:
        make, kernels, rounds = WORKS[name]
        kernels = [kernel for kernel in kernels if kernel != "winograd_training" or vectors == "AVX2"]
        if not kernels:
            continue
        run = make()
        switches = [nullcontext, *(OFF[kernel] for kernel in kernels)]
        on, *offs = zip(*([seconds(run, switch) for switch in switches] for _ in range(rounds)), strict=True)
        for kernel, off in zip(kernels, offs, strict=True):
            gains = [slow / fast for slow, fast in zip(off, on, strict=True)]
            gain = f"{median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})"
            print(f"| {name} | {median(on):.2f} s | {kernel} | {gain} |", flush=True)


if __name__ == "__main__":
    main()
