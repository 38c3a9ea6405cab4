"""The commands that train: `run`, `demo`, and one stage at a time."""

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

DEMO_PICTURES, DEMO_MINUTES = 12_000, 4.0

Data = Annotated[str, Argument(help="A folder of pictures with captions, a table, shards or embeddings.")]
Out = Annotated[Path, Option(help="The run's folder. The same command again resumes it.")]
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


def training_command(command: str, summary: str) -> Callable[..., None]:
    """`run` and the stage commands differ only in which stages they train."""

    def train(
        data: Data,
        out: Out,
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
        precision: Precision = None,
        compiled: Compile = None,
        device: Device = None,
    ) -> None:
        from ..run.data import open_data
        from ..run.folder import RunFolder
        from ..run.plan import Request

        if unets and command not in ("run", "decoder"):
            raise InputError(f"--unet is for `run` and `decoder`, not `{command}`. Leave it out.")
        flags = {"preset": preset, "minutes": minutes, "steps": steps, "seed": seed, "precision": precision}
        flags |= {"compile": compiled, "clip.pretrained": clip, "init_from": origin and str(origin.resolve())}
        folder = RunFolder(out)
        folder.check_usable()
        request = Request(command, _options(config, sets, flags), image_size, tuple(unets or ()))
        source = open_data(data)  # Before torch is imported, so that a wrong path is named at once.

        from ..run import workflow

        if workflow.train(request, source, data, folder, device):
            _say_what_next(folder, source, data)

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
    workers: Annotated[int, Option(min=0, help="Readers per process.")] = 0,
    device: Device = None,
) -> None:
    """Embed pictures and captions once, in clip-retrieval's layout."""
    from ..run import workflow

    if place := workflow.embed(data, out, clip, workers, device):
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
    from ..run.plan import Request

    folder = RunFolder(out)
    data = out / "shapes"
    folder.check_usable(beside=data.name)
    limit = {"minutes": minutes, "steps": steps} if minutes or steps else {"minutes": DEMO_MINUTES}
    options = _options(None, sets, {"preset": preset or "tiny", "seed": seed} | limit)

    from dalle2_data.shapes import write_shapes

    from ..engine import make_accelerator, ranks
    from ..run import workflow
    from ..run.data import open_data
    from ..run.demo import score_run

    accelerator = make_accelerator(device=device)
    ranks.on_main(lambda: data.exists() or write_shapes(data, DEMO_PICTURES, image_size or 32))
    source = open_data(str(data))
    if workflow.train(Request("run", options, image_size), source, str(data), folder, device):
        print("Drawing every prompt, and scoring the pixels.", flush=True)
        scores = score_run(out, source, accelerator.device)
        print(
            f"\nPictures with the prompted colour, shape and place: {scores['seen']:.1%}\n"
            f"For combinations never trained on: {scores['unseen']:.1%}\n"
            f"The same rule gives training pictures {scores['training']:.1%}, "
            f"and shuffled prompts {scores['shuffled']:.1%}.\nSee {out / 'grid.png'}."
        )
        _say_what_next(folder, source, str(data))


def _options(file: Path | None, sets: list[str] | None, flags: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """The file, then each --set, then the flags."""
    from ..run.settings import merged, nested, parse_assignment, read_settings

    given = merged({}, *(nested(path, value) for path, value in flags.items() if value is not None))
    return *([read_settings(file)] if file else []), *map(parse_assignment, sets or []), given


def _say_what_next(folder: "RunFolder", source: "Source", data: str) -> None:
    config, run = folder.config, str(folder.path)
    print(f"\nThe report is {folder.path / 'report.html'}.")
    if waiting := [stage for stage in config.stages if stage not in folder.finished]:
        words = ["decoder" if waiting[0].startswith("unet") else waiting[0], data, "--out", run]
    elif config.decoder and config.decoder.model.unconditional:
        words = ["generate", run, "--num", "4", "--out", "pictures"]
    elif config.clip and config.prior and config.decoder:
        caption = "".join(c if c.isprintable() else " " for c in source.survey(8).captions[0]).lstrip("- ")
        words = ["generate", run, caption, "--num", "4", "--out", "pictures"]
    else:
        words = ["inspect", run]
    print(f"Next, type:\n  {shlex.join([_own_name(), *words])}")


def _own_name() -> str:
    """The command as it can be typed here, also when its environment is not on the PATH."""
    beside = Path(sys.executable).with_name("dalle2-train")
    return "dalle2-train" if shutil.which("dalle2-train") or not beside.exists() else os.path.relpath(beside)
