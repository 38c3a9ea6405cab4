"""One loaded model, and the commands that take turns on it."""

import secrets
import shlex
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from diffusion_core.errors import InputError
from diffusion_core.sampling import Callback

from ..layout import CHECKPOINTS, DECODER, holds, is_run
from ..pipeline.config import PIPELINE_FILE
from ..pipeline.dalle2 import DALLE2
from ..pipeline.export import export
from ..pipeline.writer import Loaded
from ..workflow.old_prompts import old_prompts
from .history import Entry, History

MOST_IMAGES, LONGEST_TEXT, EXAMPLES = 16, 2000, 6


def flag_words(flags: Mapping[str, object]) -> list[str]:
    """A flag that is `None` or blank is left out."""
    words = []
    for name, value in flags.items():
        if value is not None and str(value).strip():
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


class Command(NamedTuple):
    """A generating command without its model and its folder."""

    name: str
    arguments: Sequence[object]
    flags: Mapping[str, object]

    def words(self, model: str, *more_flags: object) -> list[str]:
        arguments = [model, *map(str, self.arguments)]
        rest = [*flag_words(self.flags), *map(str, more_flags)]
        if any(word.startswith("-") for word in arguments):
            return [self.name, *rest, "--", *arguments]
        return [self.name, *arguments, *rest]


class Outcome(NamedTuple):
    images: list[Path]
    notices: list[str]


@dataclass
class Studio:
    """`load` makes a model of a name, and `execute` runs a command line on a model that is loaded.

    Once the page is up, `generate` and `load_newest` run only on `job.WORKER`, and so take turns.
    """

    name: str
    flags: Sequence[str]  # Those that `load` obeys.
    load: Callable[[str], DALLE2]
    execute: Callable[[list[str], Loaded], None]
    history: History
    model: DALLE2 | None = None
    examples: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)
    closed: bool = False  # A job then ends at its next step.

    @property
    def run(self) -> Path | None:
        return Path(self.name) if is_run(Path(self.name)) else None

    @property
    def takes_text(self) -> bool:
        return self.model is None or not self.model.decoder.config.unconditional

    def open(self) -> None:
        """An unfinished run's saved decoder may be only its base. If it has none at all, the page says so."""
        if not self.run or (self.run / PIPELINE_FILE).exists():
            self._use(self.load(self.name), [])
        elif _has_unet(self.run):
            self.load_newest()

    def load_newest(self) -> None:
        assert self.run
        if not _has_unet(self.run):
            raise InputError("This run has not saved a Unet yet. Try again when it has.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            sources = export(self.run, folder := Path(scratch, "model"))
            files = [path.relative_to(self.run).as_posix() for path in sources.values() if path.is_file()]
            self._use(self.load(str(folder)), files)

    def generate(self, command: Command, callback: Callback = lambda _: True) -> Outcome:
        command, images = _checked(command), list[Path]()
        shown = shlex.join(["dalle2-train", *command.words(self.name, *self.flags, "--out", "pictures")])

        def note(image: Path) -> None:
            images.append(image)
            self.history.record(image, Entry(command=shown, place=len(images), checkpoints=self.checkpoints))

        with warnings.catch_warnings(record=True) as caught:
            if self.model is None:
                raise InputError("No model is loaded yet. Load the newest checkpoint, under The run.")
            warnings.simplefilter("always", UserWarning)
            self.model._named_words.clear()  # Each visitor is told of the unknown words.
            words = command.words(self.name, "--out", self.history.folder)
            self.execute(words, Loaded(self.model, note, lambda now: not self.closed and callback(now)))
        notices = (str(each.message) for each in caught if each.category is UserWarning)
        return Outcome(images, list(dict.fromkeys(notices)))

    def _use(self, model: DALLE2, checkpoints: list[str]) -> None:
        if model.clip and model.prior and not self.examples:
            prompts, _ = old_prompts(self.name, model.clip, [], 10 * EXAMPLES)
            self.examples = [prompt for prompt in prompts if len(prompt) <= LONGEST_TEXT][:EXAMPLES]
        self.model, self.checkpoints = model, checkpoints


def _has_unet(run: Path) -> bool:
    return holds(run, DECODER) or any(run.glob(f"{CHECKPOINTS}/unet*/step-*.safetensors"))


def _checked(command: Command) -> Command:
    """Within the studio's limits, and with a seed, so that it can be repeated."""
    if any(len(str(word)) > LONGEST_TEXT for word in (*command.arguments, *command.flags.values())):
        raise InputError(f"A text has more than {LONGEST_TEXT:,} characters. Shorten it.")
    if any(command.flags.get(name, 1) not in range(1, MOST_IMAGES + 1) for name in ("num", "frames")):
        raise InputError(
            f"The studio generates 1 to {MOST_IMAGES} images at a time. For more, use the command."
        )
    seed = command.flags.get("seed")
    seed = secrets.randbelow(10**6) if seed is None or not str(seed).strip() else seed
    return command._replace(flags={**command.flags, "seed": seed})
