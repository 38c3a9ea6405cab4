"""The commands that generate and edit images. Each prints the files that it writes."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Context, Option, echo

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.options import SamplerName

from ..engine.config import Precision
from ..pipeline.config import EDIT_STRENGTH, INTERPOLATION_FRAMES, RESAMPLE_TIMES, VARIATION_ETA
from ..pipeline.prompts import check_prompts, read_prompts
from .flags import Device, with_flags

if TYPE_CHECKING:
    from ..pipeline.dalle2 import DALLE2
    from ..pipeline.writer import ImageWriter

_MOST_IMAGES = 99_999
_RUN_HELP = "A run, an export or a released model: a folder or a Hub id."
_GUIDANCE_HELP = "The decoder's CFG scale; 1 turns guidance off."
_Embeds = Literal["text", "images", "both", "nothing"]

Run = Annotated[str, Argument(help=_RUN_HELP)]
ImageFile = Annotated[Path, Argument(help="An image file.")]
ImageFiles = Annotated[list[Path], Argument(help="Image files.")]
Num = Annotated[int, Option(min=1, max=_MOST_IMAGES, help="Images for each prompt or file.")]
Guidance = Annotated[float | None, Option(help=_GUIDANCE_HELP)]
PriorGuidance = Annotated[float | None, Option(help="The prior's CFG scale; 1 turns guidance off.")]
PriorSteps = Annotated[int | None, Option(min=1, help="The prior's sampling steps.")]
Rescale = Annotated[float | None, Option(min=0, max=1, help="Restores the contrast under strong guidance.")]
Negative = Annotated[str | None, Option(help="What the images should not show.")]
Sampler = Annotated[str | None, Option(help="The decoder's sampler: ddpm, ddim, dpmpp_2m or dpmpp_2m_sde.")]
BatchSize = Annotated[int | None, Option(min=1, help="Images per batch. Lower it if memory runs out.")]
Eta = Annotated[float, Option(min=0, max=1, help="How freely the details may change; 0 is not at all.")]
Frames = Annotated[int, Option(min=2, max=_MOST_IMAGES, help="Images in all, with the two ends.")]
Strength = Annotated[float, Option(min=0, max=1, help="How far to go towards the target.")]
Prior = Annotated[str | None, Option(help="The model that holds the prior and CLIP, if they lie apart.")]
Invert = Annotated[bool | None, Option(help="Start from the image's own noise; off for released models.")]
Resample = Annotated[int, Option(min=1, max=1000, help="Passes per step; more blend the hole in better.")]
PrecisionFlag = Annotated[str | None, Option(help="fp32, bf16 or fp16; auto is half precision on a GPU.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile. It pays off over many images.")]


@dataclass(kw_only=True)
class ModelFlags:
    device: Device = None
    precision: PrecisionFlag = None
    compile: Compile = False
    clip: Annotated[str | None, Option(help="The CLIP's name or folder, for a model without one.")] = None
    prior: Prior = None
    adapter: Annotated[str | None, Option(help="A LoRA to merge into the model: its export or file.")] = None
    size: Annotated[str | None, Option(metavar="N|WxH", help="Another size than the model's own.")] = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise InputError(unknown_name("precision", self.precision, get_args(Precision)))

    def load(self, run: str, embeds: _Embeds = "images") -> "DALLE2":
        """Only a text needs a prior."""
        from ..engine.runtime import make_runtime
        from ..pipeline.dalle2 import DALLE2
        from ..pipeline.loading import load_model
        from ..pipeline.placement import place, set_precision

        device = make_runtime("fp32", self.device).device
        parts, defaults = load_model(
            run,
            prior=self.prior,
            clip=self.clip,
            adapter=self.adapter,
            image_size=self.size,
            needs_decoder=True,
            skip_prior=embeds not in ("text", "both"),
        )
        assert parts.decoder
        model = DALLE2(prior=parts.prior, decoder=parts.decoder, **dict(defaults)).eval()
        set_precision(model, self.precision or "auto", device)
        if self.compile:
            model.compile()
        return place(model, device, embeds in ("images", "both"))


@dataclass(kw_only=True)
class GenerationFlags(ModelFlags):
    out: Annotated[Path, Option(help="The folder for the PNG files. What it holds already is kept.")]
    seed: Annotated[int | None, Option(min=0, max=2**63, help="The first image's; random if unset.")] = None
    steps: Annotated[int | None, Option(min=1, help="The decoder's sampling steps.")] = None
    context: Context = None  # type: ignore[assignment]  # The studio passes its model in `obj`.

    def writer(
        self, run: str, batch_size: int | None = None, embeds: _Embeds = "images", **options: Any
    ) -> "ImageWriter":
        """`options` are keywords of the `DALLE2` method that is called."""
        from ..pipeline.writer import ImageWriter, Loaded, OutputFolder

        # Loading may download gigabytes, so what can be checked without the model comes first.
        OutputFolder(self.out, 1)
        if options.get("sampler") not in (None, *get_args(SamplerName)):
            raise InputError(unknown_name("sampler", options["sampler"], get_args(SamplerName)))
        loaded = (self.context and self.context.obj) or Loaded(self.load(run, embeds))
        return ImageWriter(loaded, self.out, self.seed, batch_size, {"timesteps": self.steps, **options})


@with_flags
def generate(
    flags: GenerationFlags,
    run: Run,
    prompts: Annotated[list[str] | None, Argument(help="Each in quotes; none if unconditional.")] = None,
    prompts_file: Annotated[
        Path | None, Option("--prompts", help="A text file, with a prompt on each line.")
    ] = None,
    num: Num = 1,
    grid: Annotated[Path | None, Option(help="An image file for a labelled sheet of all results.")] = None,
    guidance: Annotated[list[float] | None, Option(help=f"{_GUIDANCE_HELP} Repeat it for a sweep.")] = None,
    prior_guidance: PriorGuidance = None,
    prior_steps: PriorSteps = None,
    guidance_rescale: Rescale = None,
    negative: Negative = None,
    sampler: Sampler = None,
    batch_size: BatchSize = None,
) -> None:
    """Generate images from prompts. Options that you leave out take the model's defaults."""
    prompts, scales = prompts or [], guidance or []
    check_prompts(*prompts)
    if scales and len(prompts) > 1 and any(re.fullmatch(r"[\d.,]+", prompt) for prompt in prompts):
        warnings.warn("A number is taken for a prompt. For a sweep, repeat --guidance.", stacklevel=1)
    prompts += read_prompts(prompts_file) if prompts_file else []
    sweep = scales if len(scales) > 1 else []
    group = num * (len(sweep) or 1)

    from ..pipeline.grid import check_grid, write_grid

    if grid:
        check_grid(grid, (len(prompts) or 1) * group)
    writer = flags.writer(
        run,
        batch_size,
        embeds="text",
        cond_scale=scales[0] if scales else None,
        prior_cond_scale=prior_guidance,
        prior_timesteps=prior_steps,
        guidance_rescale=guidance_rescale,
        negative_text=negative,
        sampler=sampler,
    )
    writer.generate(prompts, num, sweep)
    if grid:
        write_grid(writer.saved, grid, group, bool(sweep))
        echo(grid)


def dream(
    text: Annotated[str, Argument(help="The prompt, in quotes.")],
    model: Annotated[str, Option(help=_RUN_HELP)],
    cond_scale: Annotated[float | None, Option("--cond_scale", help="The decoder's CFG scale.")] = None,
    precision: PrecisionFlag = None,
    compile: Compile = False,
) -> None:
    """Generate one image into the current folder."""
    check_prompts(text)
    flags = GenerationFlags(out=Path(), precision=precision, compile=compile)
    flags.writer(model, embeds="text", cond_scale=cond_scale).generate([text], 1)


@with_flags
def variations(
    flags: GenerationFlags,
    run: Run,
    pictures: ImageFiles,
    num: Num = 4,
    eta: Eta = VARIATION_ETA,
    invert: Invert = None,
    guidance: Guidance = None,
    batch_size: BatchSize = None,
) -> None:
    """Generate other images with the same content as the given ones."""
    flags.writer(run, batch_size, eta=eta, from_inversion=invert, cond_scale=guidance).variations(
        pictures, num
    )


@with_flags
def interpolate(
    flags: GenerationFlags,
    run: Run,
    start: ImageFile,
    end: ImageFile,
    frames: Frames = INTERPOLATION_FRAMES,
    guidance: Guidance = None,
    batch_size: BatchSize = None,
) -> None:
    """Blend one image into another."""
    flags.writer(run, batch_size, cond_scale=guidance).interpolate(start, end, frames)


@with_flags
def edit(
    flags: GenerationFlags,
    run: Run,
    picture: ImageFile,
    source: Annotated[str, Argument(help="What the image shows.")],
    target: Annotated[str, Argument(help="What it should show.")],
    num: Num = 1,
    strength: Strength = EDIT_STRENGTH,
    eta: Eta = VARIATION_ETA,
    guidance: Guidance = None,
) -> None:
    """Edit an image by the difference between two texts."""
    writer = flags.writer(run, source_text=source, strength=strength, eta=eta, cond_scale=guidance)
    writer.edit(picture, target, num)


@with_flags
def inpaint(
    flags: GenerationFlags,
    run: Run,
    picture: ImageFile,
    mask: Annotated[Path, Argument(help="Transparent, or white on black, where to inpaint.")],
    prompt: Annotated[str | None, Argument(help="What the whole result should show.")] = None,
    num: Num = 1,
    keep_size: Annotated[
        bool, Option("--keep-size", help="Return the whole image, at its own size.")
    ] = False,
    resample: Resample = RESAMPLE_TIMES,
    guidance: Guidance = None,
    prior_steps: PriorSteps = None,
    negative: Negative = None,
    sampler: Sampler = None,
    batch_size: BatchSize = None,
) -> None:
    """Replace the masked part of an image."""
    writer = flags.writer(
        run,
        batch_size,
        "images" if prompt is None else "text",
        resample_times=resample,
        prior_timesteps=prior_steps,
        cond_scale=guidance,
        negative_text=negative,
        sampler=sampler,
    )
    writer.inpaint(picture, mask, prompt, num, keep_size)


@with_flags
def upscale(
    flags: GenerationFlags, run: Run, pictures: ImageFiles, num: Num = 1, sampler: Sampler = None
) -> None:
    """Enlarge images with a cascade's upsamplers."""
    flags.writer(run, embeds="nothing", sampler=sampler).upscale(pictures, num)
