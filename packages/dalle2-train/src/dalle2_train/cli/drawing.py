"""The commands that draw and change pictures. Each prints the files that it writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

from ..drawing.config import EDIT_STRENGTH, VARIATION_ETA

if TYPE_CHECKING:
    from torch import Tensor

    from ..drawing.job import Item

MOST_PICTURES = 99_999
RUN_HELP = "A run, an exported or imported folder, or a Hub id."

Run = Annotated[str, Argument(help=RUN_HELP)]
Picture = Annotated[Path, Argument(help="A picture file.")]
Pictures = Annotated[list[Path], Argument(help="Picture files.")]
Out = Annotated[Path, Option(help="The folder for the PNG files. What it holds already is kept.")]
Num = Annotated[int, Option(min=1, max=MOST_PICTURES, help="Pictures for each prompt or file.")]
Seed = Annotated[
    int | None, Option(min=0, max=2**63, help="The first picture's seed; the next count up. Else random.")
]
Steps = Annotated[int | None, Option(min=1, help="The decoder's sampling steps. Else the model's own.")]
Guidance = Annotated[float | None, Option(help="The decoder's guidance; 1 is none. Else the model's own.")]
PriorGuidance = Annotated[float | None, Option(help="The prior's guidance; 1 is none. Else the model's own.")]
Rescale = Annotated[float | None, Option(min=0, max=1, help="Restores the contrast under strong guidance.")]
Negative = Annotated[str | None, Option(help="What the pictures should not show.")]
Sampler = Annotated[str | None, Option(help="The decoder's: ddpm, ddim, dpmpp_2m or dpmpp_2m_sde.")]
BatchSize = Annotated[int | None, Option(min=1, help="Pictures drawn at once. Lower it if memory runs out.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Else the fastest there is.")]
ClipName = Annotated[str | None, Option(help="The CLIP's name or folder, for a model that has none with it.")]


def generate(
    run: Run,
    prompts: Annotated[list[str] | None, Argument(help="Each in quotes; none if unconditional.")] = None,
    *,
    out: Out,
    num: Num = 1,
    seed: Seed = None,
    steps: Steps = None,
    guidance: Guidance = None,
    prior_guidance: PriorGuidance = None,
    guidance_rescale: Rescale = None,
    negative: Negative = None,
    sampler: Sampler = None,
    batch_size: BatchSize = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Draw pictures for prompts."""
    if any(not prompt.strip() for prompt in prompts or []):
        raise InputError("A prompt is empty. Say what to draw, in quotes.")
    from ..drawing.job import Item, Job

    job = Job(run, out, seed, batch_size, device, clip)
    options = _given(
        timesteps=steps,
        cond_scale=guidance,
        prior_cond_scale=prior_guidance,
        guidance_rescale=guidance_rescale,
        negative_text=negative,
        sampler=sampler,
    )

    def draw(items: Sequence[Item], **call: Any) -> "Tensor":
        texts = [item.prompt for item in items] if prompts else None
        return job.model(texts, batch_size=len(items), **options, **call)

    _show(job.draw([Item(prompt) for prompt in prompts] if prompts else [Item()], num, draw, **options))


def dream(
    text: Annotated[str, Argument(help="What to draw, in quotes.")],
    model: Annotated[str, Option(help=RUN_HELP)],
    cond_scale: Annotated[
        float | None, Option("--cond_scale", "--cond-scale", help="The guidance. Else the model's own.")
    ] = None,
) -> None:
    """Draw one picture into the current folder."""
    generate(model, [text], out=Path(), guidance=cond_scale)


def variations(
    run: Run,
    pictures: Pictures,
    out: Out,
    num: Num = 4,
    eta: Annotated[float, Option(min=0, max=1, help="How far they stray; 0 is not at all.")] = VARIATION_ETA,
    seed: Seed = None,
    steps: Steps = None,
    guidance: Guidance = None,
    batch_size: BatchSize = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Draw the content of pictures again, in other ways."""
    from ..drawing.job import Job

    job = Job(run, out, seed, batch_size, device, clip)
    options = _given(eta=eta, timesteps=steps, cond_scale=guidance)

    def draw(items: Sequence["Item"], **call: Any) -> "Tensor":
        return job.model.variations(job.stack(items), **options, **call)

    _show(job.draw(job.items(pictures), num, draw, together=True, **options))


def interpolate(
    run: Run,
    start: Picture,
    end: Picture,
    out: Out,
    frames: Annotated[int, Option(min=2, max=MOST_PICTURES, help="Pictures, the two ends included.")] = 8,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="For the upsamplers. Else random.")] = None,
    steps: Steps = None,
    guidance: Guidance = None,
    batch_size: BatchSize = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Blend one picture into another."""
    import torch

    from ..drawing.job import Job
    from ..drawing.picture_files import PictureFolder, to_pil

    job = Job(run, out, seed, batch_size, device, clip)
    folder, options = PictureFolder(out, frames), _given(timesteps=steps, cond_scale=guidance)
    call: dict[str, Any] = {"generator": torch.Generator().manual_seed(job.seed), "progress": job.progress}
    first, last = job.read(start), job.read(end)
    images = job.model.interpolate(first, last, frames, max_batch_size=job.batch_size, **options, **call)
    record = {"start": start.name, "end": end.name, "frames": frames, **options}
    _show(folder.save(picture, f"{start.stem} to {end.stem}", job.seed, record) for picture in to_pil(images))


def edit(
    run: Run,
    picture: Picture,
    source: Annotated[str, Argument(help="What the picture shows.")],
    target: Annotated[str, Argument(help="What it should show.")],
    out: Out,
    strength: Annotated[
        float, Option(min=0, max=1, help="How far to go towards the target.")
    ] = EDIT_STRENGTH,
    eta: Annotated[float, Option(min=0, max=1, help="How freely the details may change.")] = VARIATION_ETA,
    seed: Seed = None,
    steps: Steps = None,
    guidance: Guidance = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Change a picture by the difference between two texts."""
    from ..drawing.job import Job

    job = Job(run, out, seed, 1, device, clip)
    options = _given(source_text=source, strength=strength, eta=eta, timesteps=steps, cond_scale=guidance)

    def draw(items: Sequence["Item"], **call: Any) -> "Tensor":
        return job.model.edit(job.stack(items), target_text=target, **options, **call)

    _show(job.draw(job.items([picture], target), 1, draw, **options))


def inpaint(
    run: Run,
    picture: Picture,
    mask: Annotated[Path, Argument(help="Transparent, or white on black, where to draw anew.")],
    prompt: Annotated[str | None, Argument(help="What the whole result should show.")] = None,
    *,
    out: Out,
    num: Num = 1,
    resample: Annotated[int, Option(min=1, help="Passes per step; more blend the hole in better.")] = 5,
    seed: Seed = None,
    steps: Steps = None,
    guidance: Guidance = None,
    negative: Negative = None,
    sampler: Sampler = None,
    batch_size: BatchSize = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Draw a part of a picture anew."""
    from ..drawing.job import Job
    from ..drawing.picture_files import read_mask

    job = Job(run, out, seed, batch_size, device, clip)
    keep = read_mask(mask, picture, job.size)
    options = _given(
        resample_times=resample, timesteps=steps, cond_scale=guidance, negative_text=negative, sampler=sampler
    )

    def draw(items: Sequence["Item"], **call: Any) -> "Tensor":
        return job.model.inpaint(job.stack(items), keep.expand(len(items), -1, -1), prompt, **options, **call)

    _show(job.draw(job.items([picture], prompt), num, draw, mask=mask.name, **options))


def upscale(
    run: Run,
    pictures: Pictures,
    out: Out,
    num: Num = 1,
    seed: Seed = None,
    steps: Steps = None,
    sampler: Sampler = None,
    device: Device = None,
    clip: ClipName = None,
) -> None:
    """Enlarge pictures with a cascade's upsamplers."""
    from ..drawing.job import Job

    # One at a time, because each picture's own size decides at which stage it enters.
    job = Job(run, out, seed, 1, device, clip)
    options = _given(timesteps=steps, sampler=sampler)

    def draw(items: Sequence["Item"], **call: Any) -> "Tensor":
        return job.model.upscale(job.stack(items, own_size=True), **options, **call)

    _show(job.draw(job.items(pictures), num, draw, **options))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _show(paths: Iterable[Path]) -> None:
    for path in paths:
        echo(path)
