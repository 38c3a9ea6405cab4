"""`dalle2-train demo`: a run on synthetic shapes, whose images a fixed rule can score."""

from dataclasses import replace
from pathlib import Path

from typer import echo

from diffusion_core.errors import InputError

from .flags import Device
from .training import ImageSize, Minutes, Out, Preset, Seed, Sets, Steps, TrainingFlags, execute

IMAGES, SIDE = 12_000, 32
DEFAULTS = {"preset": "tiny", "minutes": 5.5}


def demo(
    out: Out = Path("runs/demo"),
    minutes: Minutes = None,
    steps: Steps = None,
    preset: Preset = None,
    sets: Sets = None,
    image_size: ImageSize = None,
    seed: Seed = None,
    device: Device = None,
) -> None:
    """Train on built-in shapes, and score the generated images against their prompts."""
    from ..workflow.folder import RunFolder

    folder, data = RunFolder(out), out / "shapes"
    folder.check_usable(beside=data.name)
    if folder.exists and not data.exists():
        raise InputError(f"{out} holds a run on other data. Give --out a new folder.")
    flags = TrainingFlags(minutes=minutes, steps=steps, preset=preset, set=sets, seed=seed, device=device)
    request = flags.request("run", str(data), image_size=image_size)
    if not folder.begun:
        request = replace(request, options=(DEFAULTS, *request.options))

    from dalle2_data import write_shapes

    from ..engine import ranks
    from ..engine.runtime import make_runtime
    from ..pipeline.dalle2 import DALLE2
    from ..workflow.demo import score_run
    from .next_step import after_training

    runtime = make_runtime(device=device)
    ranks.on_main(lambda: None if data.exists() else write_shapes(data, IMAGES, image_size or SIDE))
    source = request.open_data(folder)
    if execute(request, source, folder, []):
        echo("Generating an image for every prompt, and scoring the pixels.")
        scores = score_run(out, source, DALLE2.from_pretrained(out).to(runtime.device))
        echo(
            f"\nPictures with the prompted colour, shape and place: {scores['seen']:.1%}\n"
            f"For combinations never trained on: {scores['unseen']:.1%}\n"
            f"The same rule gives training pictures {scores['training']:.1%}, "
            f"and shuffled prompts {scores['shuffled']:.1%}.\nSee {out / 'grid.png'}."
        )
        echo(after_training(folder, source, str(data)))
