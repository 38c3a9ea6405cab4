"""The commands that train: `demo`, `run`, `distill`, and one stage at a time."""

import ctypes
import os
import platform
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

from .flags import DataFlags, Device, ImageSize, set_flag, with_flags

if TYPE_CHECKING:
    from dalle2_data import Source

    from ..engine.runtime import Runtime
    from ..workflow.folder import RunFolder
    from ..workflow.request import Request

DEMO_IMAGES, DEMO_SIDE = 12_000, 32
DEMO_DEFAULTS = {"preset": "tiny", "minutes": 5.5}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # Options of glibc's mallopt.

_DATA = Argument(help="A folder of images with captions, a table, shards or embeddings.")
_OUT = Option(help="The run's folder. The same command again resumes it.")

Data = Annotated[str, _DATA]
Out = Annotated[Path, _OUT]
OptionalData = Annotated[str | None, _DATA]
OptionalOut = Annotated[Path | None, _OUT]
OldConfig = Annotated[
    Path | None,
    Option(
        "--config_file", "--config_path", help="A JSON config of dalle2-pytorch; it gives DATA and --out."
    ),
]
Side = Annotated[int | None, Option(help="The images' side in pixels; a large one makes a cascade.")]
Clip = Annotated[
    str | None, Option(help="A pretrained CLIP (open_clip name, Hub id or folder) in place of our own.")
]
Precision = Annotated[str | None, Option(help="auto, fp32, bf16 or fp16.")]
PriorName = Annotated[str | None, Option(help="Its prior, if that lies apart, as Kandinsky's does.")]
Lora = Annotated[int | None, Option(min=1, metavar="RANK", help="Train only LoRA adapters.")]


@dataclass(kw_only=True)
class BasicFlags:
    minutes: Annotated[float | None, Option(help="Total training time, with the time already spent.")] = None
    steps: Annotated[int | None, Option(min=1, help="Steps per stage instead; this is reproducible.")] = None
    preset: Annotated[str | None, Option(help="debug, tiny, small, base or paper; else the best fit.")] = None
    set: Annotated[list[str] | None, set_flag("prior.train.lr=1e-3")] = None
    seed: Annotated[int | None, Option(min=0, help="Seeds weights, data order and noise.")] = None
    device: Device = None

    def request(self, command: str, data: str | None, **own_flags: Any) -> "Request":
        from ..workflow.request import make_request

        return make_request(command, data or "", **vars(self), **own_flags)


@dataclass(kw_only=True)
class TrainingFlags(DataFlags, BasicFlags):
    config: Annotated[Path | None, Option(help="A YAML or JSON file of options.")] = None
    precision: Precision = None
    compile: Annotated[bool | None, Option(help="Put each loss through torch.compile.")] = None
    shard: Annotated[bool | None, Option(help="Split each model among the processes, with FSDP.")] = None


@dataclass(kw_only=True)
class PriorFlags(TrainingFlags):
    clip: Clip = None
    from_: Annotated[
        str | None, Option("--from", help="The model to start from: a run, a Hub id or a diffusers folder.")
    ] = None
    prior: PriorName = None
    lora: Lora = None
    preserve: Annotated[
        bool | None,
        Option(help="Keep what --from can draw; on by default. Turn it off for a new collection."),
    ] = None


@dataclass(kw_only=True)
class DecoderFlags(PriorFlags):
    image_size: ImageSize = None
    vae: Annotated[str | None, Option(help="A pretrained autoencoder, whose latents are diffused.")] = None
    unet: Annotated[list[int] | None, Option(min=1, help="Of the cascade, train only this Unet.")] = None


@dataclass(kw_only=True)
class DistillFlags(TrainingFlags):
    preset: Annotated[str | None, Option(help="distill or distill-large; else by the model's size.")] = None
    sample_steps: Annotated[
        int | None, Option(min=1, help="The steps that each Unet is to take; 4 by default.")
    ] = None
    guidance: Annotated[float | None, Option(help="The CFG scale to fold in; else the model's own.")] = None
    clip: Annotated[str | None, Option(help="The model's CLIP, if it lacks that or a tower of it.")] = None
    prior: PriorName = None
    lora: Lora = None


@with_flags
def demo(flags: BasicFlags, out: Out = Path("runs/demo"), image_size: Side = None) -> None:
    """Train on built-in shapes, and score the generated images against their prompts."""
    from ..workflow.folder import RunFolder

    folder, data = RunFolder(out), out / "shapes"
    folder.check_usable(beside=data.name)
    if folder.exists and not data.exists():
        raise InputError(f"{out} holds a run on other data. Give --out a new folder.")
    request = flags.request("run", str(data), image_size=image_size)
    if not folder.begun:
        request = request.over(DEMO_DEFAULTS)

    from dalle2_data import write_shapes

    from ..engine import ranks
    from ..engine.runtime import make_runtime
    from ..pipeline.dalle2 import DALLE2
    from ..workflow.demo import score_run
    from .next_step import after_training

    runtime = make_runtime(device=flags.device)
    ranks.on_main(lambda: None if data.exists() else write_shapes(data, DEMO_IMAGES, image_size or DEMO_SIDE))
    source = request.open_data(folder)
    if _execute(request, source, folder):
        echo("Generating an image for every prompt, and scoring the pixels.")
        scores = score_run(out, source, DALLE2.from_pretrained(out).to(runtime.device))
        echo(
            f"\nImages with the prompted colour, shape and place: {scores['seen']:.1%}\n"
            f"For combinations never trained on: {scores['unseen']:.1%}\n"
            f"The same rule gives training images {scores['training']:.1%}, "
            f"and shuffled prompts {scores['shuffled']:.1%}.\nSee {out / 'grid.png'}."
        )
        echo(after_training(folder, source, str(data)))


@with_flags
def run(data: Data, out: Out, flags: DecoderFlags) -> None:
    """Train everything, from captioned images to a text-to-image model and a report."""
    _train(flags.request("run", data), out)


@with_flags
def distill(
    run: Annotated[str, Argument(help="A run, an export or a released model: a folder or a Hub id.")],
    out: Out,
    flags: DistillFlags,
    data: Annotated[str | None, Option(help="Images like those to be generated; else the run's own.")] = None,
) -> None:
    """Make a copy of a model that generates in a few steps, with its guidance folded in."""
    from ..workflow.folder import RunFolder, data_to_distill

    place, reading = data_to_distill(RunFolder(run), RunFolder(out), data)
    request = flags.request("decoder", place, from_=run)
    _train(request.over({"distill": {}, "data": reading}), out)


@with_flags
def clip(data: Data, out: Out, flags: TrainingFlags) -> None:
    """Train only the CLIP."""
    _train(flags.request("clip", data), out)


@with_flags
def prior(
    flags: PriorFlags, data: OptionalData = None, out: OptionalOut = None, config_file: OldConfig = None
) -> None:
    """Train only the prior."""
    _train(flags.request("prior", data), out, config_file)


@with_flags
def vqgan(
    data: Data, out: Out, flags: TrainingFlags, image_size: ImageSize = None, clip: Clip = None
) -> None:
    """Train only the autoencoder, in whose latents the decoder then works."""
    _train(flags.request("vqgan", data, image_size=image_size, clip=clip), out)


@with_flags
def decoder(
    flags: DecoderFlags, data: OptionalData = None, out: OptionalOut = None, config_file: OldConfig = None
) -> None:
    """Train only the decoder's Unets."""
    _train(flags.request("decoder", data), out, config_file)


@with_flags
def embed(
    data: Data,
    out: Annotated[Path, Option(help="A run's folder, or with --clip a new folder for the embeddings.")],
    flags: DataFlags,
    clip: Clip = None,
    workers: Annotated[int | None, Option(min=0, help="Readers per process. Else as for `run`.")] = None,
    precision: Precision = None,
    device: Device = None,
) -> None:
    """Embed images and captions once, in clip-retrieval's layout."""
    from ..workflow.folder import RunFolder

    folder = RunFolder(out)
    if folder.exists == bool(clip):
        raise InputError(
            "Give either a run's folder as --out, to embed with its CLIP, or --clip and a new folder."
        )
    request = BasicFlags(device=device).request("embed", data, clip=clip, precision=precision, **vars(flags))
    source = request.open_data(folder)

    from ..workflow import run as workflow

    if place := workflow.embed(request, source, folder, workers):
        echo(f"The embeddings are in {place}.")


def _train(request: "Request", out: Path | None, config_file: Path | None = None) -> None:
    from ..workflow.folder import RunFolder
    from .next_step import after_training

    notices: list[str] = []
    if config_file:
        from ..legacy.translation.request import translate_file

        request, own_out, notices = translate_file(config_file, request)
        out = out or own_out
    if not (request.data and out):
        raise InputError(f"Give the data and a folder: dalle2-train {request.command} DATA --out RUN")
    folder = RunFolder(out)
    folder.check_usable()
    # Before torch is imported, so that a wrong path is named at once.
    source = request.open_data(folder)
    if _execute(request, source, folder, notices):
        echo(after_training(folder, source, request.data))


def _execute(request: "Request", source: "Source", folder: "RunFolder", notices: Sequence[str] = ()) -> bool:
    """What `train` does too, but with the settings of the process that only a command may make."""
    from ..workflow import run as workflow

    return workflow.execute(request, source, folder, notices, tune_process)


def tune_process(runtime: "Runtime") -> None:
    """Sets what holds for the whole process: TF32 and cuDNN's tuning on a GPU, or else the allocator."""
    import torch

    # DDP says this of 1x1 kernels, although their two layouts are the same bytes.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, \d+, 1, 1\]")
    if runtime.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
    elif runtime.device.type == "cpu" and runtime.shards > 1:
        # FSDP frees and allocates the weights at every block, and the gaps would triple glibc's heap.
        _set_allocator({_M_MMAP_THRESHOLD: 2**20})
    elif runtime.device.type == "cpu":
        keep_freed_memory()


def keep_freed_memory() -> None:
    """Make glibc keep the memory that a CPU step frees, or the next step pays a fault for every page."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def _set_allocator(options: dict[int, int]) -> None:
    """This does nothing if the user has set one of glibc's `MALLOC_` variables."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
