"""A pretrained pixel Unet beside diffusers: the same DDIM steps from the same noise, in turn, in fp32.

python -m benchmarks.pixel_unet
"""

import argparse
import time
from statistics import median

import torch
from diffusers import DDIMPipeline
from torch import Tensor

from dalle2_train import DALLE2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="google/ddpm-cifar10-32")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    pipeline = DDIMPipeline.from_pretrained(options.model)
    pipeline.set_progress_bar_config(disable=True)
    decoder = DALLE2.from_pretrained(options.model).decoder.cpu()
    stage = decoder.stages[0]
    scheduler = stage.diffusion.scheduler
    scheduler.config = scheduler.config.replace(timestep_spacing=pipeline.scheduler.config.timestep_spacing)

    def theirs(steps: int) -> Tensor:
        # Like ours, it then derives the noise from the clamped estimate.
        keywords = {"num_inference_steps": steps, "use_clipped_model_output": True, "output_type": "np"}
        images = pipeline(options.batch, torch.Generator().manual_seed(0), **keywords).images
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def ours(steps: int) -> Tensor:
        noise = torch.randn(options.batch, *stage.sample_shape, generator=torch.Generator().manual_seed(0))
        return decoder.sample(noise=noise, sampler="ddim", timesteps=steps)

    seconds, images = {theirs: [], ours: []}, {}
    for steps in [1, *[options.steps] * options.rounds]:  # The first round warms the caches up.
        for work, times in seconds.items():
            started = time.perf_counter()
            images[work] = work(steps)
            times.append(time.perf_counter() - started)
    slow, fast = (median(times[1:]) for times in seconds.values())
    print(f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}.")
    print(f"diffusers: {slow:.1f} s. Ours: {fast:.1f} s, {slow / fast:.2f}x as fast.")
    print(f"The largest difference in a pixel, of 1: {(images[ours] - images[theirs]).abs().max():.1e}")


if __name__ == "__main__":
    main()
