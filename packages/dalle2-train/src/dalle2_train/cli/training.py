"""The commands that train: `run`, and one stage at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

from .allocator import keep_freed_memory
from .flags import Captions, Device, set_flag, with_flags

if TYPE_CHECKING:
    from dalle2_data import Source

    from ..workflow.folder import RunFolder
    from ..workflow.request import Request

_DATA = Argument(help="A folder of pictures with captions, a table, shards or embeddings.")
_OUT = Option(help="The run's folder. The same command again resumes it.")

Data = Annotated[str, _DATA]
Out = Annotated[Path, _OUT]
OptionalData = Annotated[str | None, _DATA]
OptionalOut = Annotated[Path | None, _OUT]
PredecessorConfig = Annotated[
    Path | None,
    Option(
        "--config_file", "--config_path", help="A JSON config of dalle2-pytorch; it gives DATA and --out."
    ),
]
ImageSize = Annotated[
    int | None, Option(min=8, max=4096, help="The images' side in pixels; a large one makes a cascade.")
]
Clip = Annotated[
    str | None, Option(help="A pretrained CLIP (open_clip name, Hub id or folder) in place of our own.")
]
Origin = Annotated[Path | None, Option("--from", help="A finished run or imported folder to fine-tune.")]
Unets = Annotated[list[int] | None, Option("--unet", min=1, help="Of the cascade, train only this Unet.")]
Minutes = Annotated[float | None, Option(help="Total training time, including the time already spent.")]
Steps = Annotated[
    int | None, Option(min=1, help="Steps per stage instead, which makes the run reproducible.")
]
Preset = Annotated[
    str | None, Option(help="debug, tiny, small, base or paper; by default the one that fits.")
]
Sets = Annotated[list[str] | None, set_flag("prior.train.lr=1e-3")]
Seed = Annotated[int | None, Option(min=0, help="Seeds weights, data order and noise.")]
Precision = Annotated[str | None, Option(help="auto, fp32, bf16 or fp16.")]


@dataclass(kw_only=True)
class TrainingFlags:
    minutes: Minutes = None
    steps: Steps = None
    preset: Preset = None
    config: Annotated[Path | None, Option(help="A YAML or JSON file of options.")] = None
    set: Sets = None
    seed: Seed = None
    captions: Captions = None
    precision: Precision = None
    compile: Annotated[bool | None, Option(help="Put each loss through torch.compile.")] = None
    device: Device = None

    def request(self, command: str, data: str | None, **own_flags: Any) -> "Request":
        from ..workflow.request import make_request

        return make_request(command, data or "", **vars(self), **own_flags)


@with_flags
def run(
    data: Data,
    out: Out,
    flags: TrainingFlags,
    image_size: ImageSize = None,
    clip: Clip = None,
    origin: Origin = None,
    unets: Unets = None,
) -> None:
    """Train everything, from captioned pictures to a text-to-image model and a report."""
    _train(flags.request("run", data, image_size=image_size, clip=clip, from_=origin, unet=unets), out)


@with_flags
def clip(data: Data, out: Out, flags: TrainingFlags) -> None:
    """Train only the CLIP."""
    _train(flags.request("clip", data), out)


@with_flags
def prior(
    flags: TrainingFlags,
    data: OptionalData = None,
    out: OptionalOut = None,
    config_file: PredecessorConfig = None,
    clip: Clip = None,
    origin: Origin = None,
) -> None:
    """Train only the prior."""
    _train(flags.request("prior", data, clip=clip, from_=origin), out, config_file)


@with_flags
def vqgan(
    data: Data, out: Out, flags: TrainingFlags, image_size: ImageSize = None, clip: Clip = None
) -> None:
    """Train only the autoencoder, in whose latents the decoder then works."""
    _train(flags.request("vqgan", data, image_size=image_size, clip=clip), out)


@with_flags
def decoder(
    flags: TrainingFlags,
    data: OptionalData = None,
    out: OptionalOut = None,
    config_file: PredecessorConfig = None,
    image_size: ImageSize = None,
    clip: Clip = None,
    origin: Origin = None,
    unets: Unets = None,
) -> None:
    """Train only the decoder's Unets."""
    request = flags.request("decoder", data, image_size=image_size, clip=clip, from_=origin, unet=unets)
    _train(request, out, config_file)


def embed(
    data: Data,
    out: Annotated[Path, Option(help="A run's folder, or with --clip a new folder for the embeddings.")],
    clip: Clip = None,
    captions: Captions = None,
    workers: Annotated[int | None, Option(min=0, help="Readers per process. Else as for `run`.")] = None,
    precision: Precision = None,
    device: Device = None,
) -> None:
    """Embed pictures and captions once, in clip-retrieval's layout."""
    from ..workflow.folder import RunFolder

    folder = RunFolder(out)
    if folder.exists == bool(clip):
        raise InputError(
            "Give either a run's folder as --out, to embed with its CLIP, or --clip and a new folder."
        )
    request = TrainingFlags(captions=captions, precision=precision, device=device).request(
        "embed", data, clip=clip
    )
    source = request.open_data(folder)

    from ..workflow import run as workflow

    if place := workflow.embed(request, source, folder, workers):
        echo(f"The embeddings are in {place}.")


def _train(request: "Request", out: Path | None, config_file: Path | None = None) -> None:
    from ..workflow.folder import RunFolder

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

    from .next_step import after_training

    if execute(request, source, folder, notices):
        echo(after_training(folder, source, request.data))


def execute(request: "Request", source: "Source", folder: "RunFolder", notices: list[str]) -> bool:
    """What `train` does too, but with the allocator setting that only a command may make."""
    from ..engine.runtime import make_runtime
    from ..workflow import run as workflow

    if make_runtime(device=request.device).device.type == "cpu":
        keep_freed_memory()
    return workflow.execute(request, source, folder, notices)
