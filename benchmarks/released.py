"""Released models at their true size, on random weights, beside diffusers.

    python -m benchmarks.released karlo FOLDER [--steps 25 25 7]    the whole model, from a prompt to an image
    python -m benchmarks.released kandinsky                         one pass of its Unet

FOLDER gets a repository of 14 GB, which later calls use again. Each library loads it in a process of its
own, which needs as much memory, and generates one image from the same noise.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from diffusion_core.backbone import Condition, drop
from diffusion_core.files import atomic_path
from tests.released import repositories
from tests.released.noise import exact, shared_noise

KARLO = repositories.Sizes(
    embed=768,
    tokens=77,
    clip_layers=12,
    prior_layers=20,
    prior_heads=32,
    head=64,
    widths=(320, 640, 960, 1280),
    blocks=3,
    groups=32,
    context=1536,
    sides=(64, 256),
)
KANDINSKY = KARLO._replace(embed=1280, widths=(384, 768, 1152, 1536), context=768)
PROMPT = "a corgi in a hat"  # The tokenizer spells it out, so it has the tokens of a dozen words.
STAGES = "prior", "unet1", "unet2"
LIBRARIES = "diffusers", "ours"
Generate = Callable[[Callable[[str], None]], Tensor]  # It names the stage whenever it has taken a step.


def load_theirs(folder: Path, steps: list[int]) -> Generate:
    parts = {key: exact(x) if "scheduler" in key else x for key, x in repositories.read_parts(folder).items()}
    pipeline = diffusers.UnCLIPPipeline(**parts)
    names = (f"{stage}_num_inference_steps" for stage in ("prior", "decoder", "super_res"))

    schedulers = pipeline.prior_scheduler, pipeline.decoder_scheduler, pipeline.super_res_scheduler
    for scheduler, count in zip(schedulers, steps, strict=True):
        if count == 1:
            allow_one_step(scheduler)

    def generate(stepped: Callable[[str], None]) -> Tensor:
        stages = iter(STAGES)

        def timed(timesteps: Iterable[Tensor]) -> Iterator[Tensor]:
            stage = next(stages)
            for t in timesteps:
                yield t
                stepped(stage)

        pipeline.progress_bar = timed
        images = pipeline(PROMPT, output_type="np", **dict(zip(names, steps, strict=True))).images
        return torch.from_numpy(images[0]).permute(2, 0, 1)

    return generate


def allow_one_step(scheduler: Any) -> None:
    """diffusers divides by zero. Like ours, its lone step now returns the estimate from pure noise."""
    step = scheduler.step
    scheduler.timesteps, scheduler.set_timesteps = scheduler.timesteps[:1], lambda *_, **__: None
    scheduler.step = lambda *given, **named: SimpleNamespace(
        prev_sample=step(*given, **named).pred_original_sample
    )


def load_ours(folder: Path, steps: list[int]) -> Generate:
    from dalle2_train import DALLE2

    model = DALLE2.from_pretrained(folder)
    assert model.prior
    model.prior.config = model.prior.config.replace(sample_timesteps=steps[0])
    return lambda stepped: model(PROMPT, timesteps=steps[1:], callback=lambda now: stepped(now.stage))


def measure(library: str, folder: Path, steps: list[int]) -> None:
    """In this process. The image and the figures go to a file beside the repository."""
    seconds, clock = dict.fromkeys(("load", *STAGES), 0.0), [time.perf_counter()]

    def stepped(stage: str) -> None:
        clock.append(time.perf_counter())
        seconds[stage] += clock[-1] - clock[-2]

    generate = (load_ours if library == "ours" else load_theirs)(folder / "karlo", steps)
    stepped("load")
    with shared_noise():
        image = generate(stepped)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    figures = seconds | {"image": time.perf_counter() - clock[1], "peak": peak}
    save_file({"image": image.contiguous()}, result_file(library, folder, steps))
    result_file(library, folder, steps).with_suffix(".json").write_text(json.dumps(figures))


def result_file(library: str, folder: Path, steps: list[int]) -> Path:
    return folder / f"{library}-{'-'.join(map(str, steps))}.safetensors"


def karlo(folder: Path, steps: list[int], libraries: list[str]) -> None:
    if not (folder / "karlo").exists():
        with atomic_path(folder / "karlo") as draft:
            repositories.write_karlo(draft, KARLO)
    for library in libraries:
        for file in (folder / "karlo").rglob("*.safetensors"):  # Neither should wait for the disk.
            with file.open("rb") as weights:
                while weights.read(2**24):
                    pass
        arguments = ["karlo", str(folder), "--steps", *map(str, steps), "--in-process", library]
        subprocess.run([sys.executable, "-m", "benchmarks.released", *arguments], check=True)
    files = [result_file(library, folder, steps) for library in LIBRARIES]
    if not all(file.exists() for file in files):
        return
    theirs, ours = (json.loads(file.with_suffix(".json").read_text()) for file in files)
    rows = {"load": "Loading, s", "image": "The image, s", "peak": "Peak memory, GiB"}
    rows |= {stage: f"{stage}, {count} steps, s" for stage, count in zip(STAGES, steps, strict=True)}
    print("| | diffusers | Ours | Ratio |\n|---|---|---|---|")
    for key, title in rows.items():
        print(f"| {title} | {theirs[key]:.2f} | {ours[key]:.2f} | {theirs[key] / ours[key]:.2f} |")
    gap = torch.sub(*(load_file(file)["image"] for file in files)).abs() * 255
    print(f"The images differ by {gap.mean():.4f} of 255 levels on average, and by {gap.max():.4f} at most.")


@torch.no_grad()
def kandinsky() -> None:
    from dalle2_unet.pretrained.kandinsky import KandinskyUnet
    from dalle2_unet.pretrained.unet2d import plain_config

    torch.manual_seed(0)
    module: Any = repositories.randomised(repositories.kandinsky_unet(KANDINSKY))
    x, t, embed = torch.randn(1, 4, 64, 64), torch.tensor([500]), torch.randn(1, KANDINSKY.embed)
    theirs = module(x, t, None, added_cond_kwargs={"image_embeds": embed}).sample
    net = KandinskyUnet(module, network=plain_config(module), channels=4, image_embed_dim=KANDINSKY.embed)
    ours = net(x, t, condition=net.prepare(drop(Condition(1, embed))))
    print(
        f"{module.num_parameters():,} parameters. The outputs, of deviation {theirs.std():.3f}, "
        f"differ by {(ours - theirs).abs().max():.1e} at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="model", required=True)
    commands.add_parser("kandinsky")
    whole = commands.add_parser("karlo")
    whole.add_argument("folder", type=Path)
    whole.add_argument("--steps", type=int, nargs=3, default=[25, 25, 7], help="for each of the stages")
    whole.add_argument("--only", choices=LIBRARIES, nargs="*", default=LIBRARIES, help="keep other results")
    whole.add_argument("--in-process", choices=LIBRARIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model == "kandinsky":
        kandinsky()
    elif options.in_process:
        measure(options.in_process, options.folder, options.steps)
    else:
        karlo(options.folder, options.steps, options.only)


if __name__ == "__main__":
    main()
