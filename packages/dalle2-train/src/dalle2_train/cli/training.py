"""The commands that train: `run`, `demo`, and one stage at a time."""

import inspect
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from diffusion_core.errors import InputError

if TYPE_CHECKING:
    from dalle2_data import Source

    from ..run.folder import RunFolder
    from ..run.planning.request import Request

DEMO_PICTURES, DEMO_MINUTES = 12_000, 4.0

_DATA_HELP = "A folder of pictures with captions, a table, shards or embeddings."
_OUT_HELP = "The run's folder. The same command again resumes it."

Data = Annotated[str, Argument(help=_DATA_HELP)]
Out = Annotated[Path, Option(help=_OUT_HELP)]
TrainConfig = Annotated[
    Path | None,
    Option(
        "--config_file", "--config_path", help="A JSON config of dalle2-pytorch; it gives DATA and --out."
    ),
]
Captions = Annotated[str | None, Option(help="auto, folders (their names) or none.")]
Preset = Annotated[
    str | None, Option(help="debug, tiny, small, base or paper; by default the one that fits.")
]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML or JSON file of options.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One option, as prior.train.lr=1e-3.")
]
ImageSize = Annotated[
    int | None, Option(min=8, max=4096, help="The pictures' side; a large one makes a cascade.")
]
Minutes = Annotated[float | None, Option(help="Training time in all, counting what is already spent.")]
Steps = Annotated[
    int | None, Option(min=1, help="Steps per stage instead, which makes the run reproducible.")
]
Clip = Annotated[
    str | None, Option(help="A pretrained CLIP (open_clip name, Hub id or folder) in place of our own.")
]
Seed = Annotated[int | None, Option(min=0, help="Seeds weights, data order and noise.")]
Origin = Annotated[Path | None, Option("--from", help="A finished run or imported folder to fine-tune.")]
Precision = Annotated[str | None, Option(help="auto, fp32, bf16 or fp16.")]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="Put each loss through torch.compile.")
]
Device = Annotated[str | None, Option(help="Such as cpu or cuda; by default the best there is.")]
Unets = Annotated[list[int] | None, Option("--unet", min=1, help="Of the cascade, train only this Unet.")]

_ONLY_FOR = {"unets": ["run", "decoder"], "config_file": ["prior", "decoder"]}


def training_command(command: str, summary: str) -> Callable[..., None]:
    """`run` and the stage commands differ only in which stages they train."""

    def train(
        data: Annotated[str | None, Argument(help=_DATA_HELP)] = None,
        out: Annotated[Path | None, Option(help=_OUT_HELP)] = None,
        preset: Preset = None,
        config: ConfigFile = None,
        sets: Sets = None,
        image_size: ImageSize = None,
        minutes: Minutes = None,
        steps: Steps = None,
        clip: Clip = None,
        seed: Seed = None,
        origin: Origin = None,
        unets: Unets = None,
        captions: Captions = None,
        precision: Precision = None,
        compiled: Compile = None,
        device: Device = None,
        config_file: TrainConfig = None,
    ) -> None:
        from ..run.planning.request import Request

        flags = {"preset": preset, "minutes": minutes, "steps": steps, "seed": seed, "precision": precision}
        flags |= {"compile": compiled, "clip.pretrained": clip, "init_from": str(origin) if origin else None}
        options = _options(config, flags | {"data.captions": captions}, sets)
        request = Request(command, data or "", options, image_size, tuple(unets or ()), device)
        notices: list[str] = []
        if config_file:
            from ..legacy.translation.request import translate_file

            request, own_out, notices = translate_file(config_file, request)
            out = out or own_out
        if not (request.data and out):
            raise InputError(f"Give the data and a folder: dalle2-train {command} DATA --out RUN")
        _train(request, out, notices)

    signature = inspect.signature(train)
    kept = [p for name, p in signature.parameters.items() if command in _ONLY_FOR.get(name, [command])]
    if command not in _ONLY_FOR["config_file"]:
        kept[:2] = [parameter.replace(default=parameter.empty) for parameter in kept[:2]]
    train.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    train.__name__, train.__doc__ = command, summary
    return train


run = training_command(
    "run", "Train everything, from captioned pictures to a model that draws, and a report."
)
clip = training_command("clip", "Train only the CLIP.")
prior = training_command("prior", "Train only the prior.")
vqgan = training_command("vqgan", "Train only the autoencoder, in whose latents the decoder then works.")
decoder = training_command("decoder", "Train only the decoder's Unets.")


def embed(
    data: Data,
    out: Annotated[Path, Option(help="A run's folder, or with --clip a new folder for the embeddings.")],
    clip: Clip = None,
    captions: Captions = None,
    workers: Annotated[int, Option(min=0, help="Readers per process.")] = 0,
    device: Device = None,
) -> None:
    """Embed pictures and captions once, in clip-retrieval's layout."""
    from ..run.data import open_requested
    from ..run.folder import RunFolder
    from ..run.planning.request import Request

    folder = RunFolder(out)
    if folder.exists == bool(clip):
        raise InputError(
            "Give either a run's folder as --out, to embed with its CLIP, or --clip and a new folder."
        )
    source = open_requested(Request("embed", data, _options(None, {"data.captions": captions})), folder)

    from ..run import workflow

    if place := workflow.embed(source, data, folder, clip, workers, device):
        print(f"The embeddings are in {place}.")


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
    """Train on built-in drawn shapes, and score the pictures against their prompts."""
    from ..run.folder import RunFolder
    from ..run.planning.request import Request

    folder, data = RunFolder(out), out / "shapes"
    folder.check_usable(beside=data.name)
    if folder.exists and not data.exists():
        raise InputError(f"{out} holds a run on other data. Give --out a new folder.")
    own = {} if folder.begun else {"preset": "tiny", "minutes": DEMO_MINUTES}
    options = _options(None, {"preset": preset, "seed": seed, "minutes": minutes, "steps": steps}, sets)
    request = Request("run", str(data), (own, *options), image_size, device=device)

    from dalle2_data import write_shapes

    from ..engine import make_accelerator, ranks
    from ..run import workflow
    from ..run.data import open_requested
    from ..run.demo import score_run

    accelerator = make_accelerator(device=device)
    ranks.on_main(lambda: None if data.exists() else write_shapes(data, DEMO_PICTURES, image_size or 32))
    source = open_requested(request, folder)
    if workflow.train(request, source, folder):
        print("Drawing every prompt, and scoring the pixels.", flush=True)
        scores = score_run(out, source, accelerator.device)
        print(
            f"\nPictures with the prompted colour, shape and place: {scores['seen']:.1%}\n"
            f"For combinations never trained on: {scores['unseen']:.1%}\n"
            f"The same rule gives training pictures {scores['training']:.1%}, "
            f"and shuffled prompts {scores['shuffled']:.1%}.\nSee {out / 'grid.png'}."
        )
        _say_what_next(folder, source, str(data))


def _train(request: "Request", out: Path, notices: list[str]) -> None:
    from ..run.data import open_requested
    from ..run.folder import RunFolder

    folder = RunFolder(out)
    folder.check_usable()
    # Before torch is imported, so that a wrong path is named at once.
    source = open_requested(request, folder)

    from ..run import workflow

    if workflow.train(request, source, folder, notices):
        _say_what_next(folder, source, request.data)


def _options(
    file: Path | None, flags: dict[str, Any], sets: list[str] | None = None
) -> tuple[dict[str, Any], ...]:
    """The file, then the flags, then each --set."""
    from ..run.planning.settings import lookup, merged, nested, parse_assignment, read_settings

    written = read_settings(file) if file else {}
    if any(lookup(written, path) for path in ("unets", "decoder.unets", "prior.net")):
        raise InputError(
            f"{file} is laid out as a config of dalle2-pytorch. Give such a file to `decoder` or `prior` as "
            "--config_file; with --config, a model's options go under decoder.model or prior.model."
        )
    given = merged({}, *(nested(path, value) for path, value in flags.items() if value is not None))
    return written, given, *map(parse_assignment, sets or [])


def _say_what_next(folder: "RunFolder", source: "Source", data: str) -> None:
    from ..layout import CLIP, DECODER, PARTS, PRIOR, holds

    config, run = folder.config, str(folder.path)
    parts = {part for part in PARTS if holds(folder.path, part)}
    commands = ["decoder" if s.startswith("unet") else s for s in config.stages if s not in folder.finished]
    print(f"\nThe report is {folder.path / 'report.html'}.")
    if waiting := [command for command in commands if command not in parts]:
        words = [waiting[0], data, "--out", run]
    elif config.decoder and config.decoder.model.unconditional:
        words = ["generate", run, "--num", "4", "--out", "pictures"]
    elif parts == {CLIP, PRIOR, DECODER}:
        shortest = min(source.survey(8).captions, key=len, default="")
        caption = "".join(c if c.isprintable() else " " for c in shortest)
        words = ["generate", run, caption.lstrip("- ") or "a picture", "--num", "4", "--out", "pictures"]
    else:
        words = ["inspect", run]
    print(f"Next, type:\n  {shlex.join([_own_name(), *words])}")


def _own_name() -> str:
    """The command as it can be typed here, also when its environment is not on the PATH."""
    beside = Path(sys.executable).with_name("dalle2-train")
    return "dalle2-train" if shutil.which("dalle2-train") or not beside.exists() else os.path.relpath(beside)
