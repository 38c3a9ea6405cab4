"""What one command will train. Every mistake that can be found before training is refused here."""

import shlex
from typing import NamedTuple

from dalle2_data import Source
from diffusion_core.errors import InputError

from ...layout import CLIP, EMBEDDINGS, unet_number
from ...stages import SPECS
from ..config import RunConfig
from ..data import check_same_data
from ..folder import Progress, RunFolder
from .checks import check_run
from .hardware import Hardware
from .new_run import new_config
from .request import Models, Request
from .resumed_run import resumed_config


class Plan(NamedTuple):
    """The main process plans for all, because another machine may see a stale folder and then disagree."""

    config: RunConfig
    stages: list[str]  # Those of the config's stages that the command covers.
    frozen: set[str]  # Sections that must not train on, because something has been built on them.
    finished: dict[str, Progress]
    data_fingerprint: str


def make_plan(request: Request, source: Source, folder: RunFolder, hardware: Hardware) -> tuple[Plan, Models]:
    """The plan, and the models from elsewhere that a new run must copy into its folder."""
    inherited: Models = {}
    if begun := folder.begun:
        check_same_data(folder, source, request.place)
        config = resumed_config(folder, request, source, hardware)
    else:
        config, inherited = new_config(request, source, hardware)
    check_run(config, source, inherited, request.classes)
    stages = _stages(request, config, source)
    _check_order(request, config, folder)
    frozen = {name for spec in config.specs.values() if begun & spec.stages.keys() for name in spec.built_on}
    frozen |= {CLIP} if EMBEDDINGS in begun else set()
    return Plan(config, stages, frozen, folder.finished, source.fingerprint), inherited


def _stages(request: Request, config: RunConfig, source: Source) -> list[str]:
    numbers = [number for number in map(unet_number, config.stages) if number]
    if unknown := [number for number in request.unets if number not in numbers]:
        remedy = "Give --unet one of those." if numbers else "Leave out --unet."
        raise InputError(f"There is no Unet {unknown[-1]!r}: the cascade has {len(numbers)}. {remedy}")
    stages = [stage for stage in config.stages if request.covers(config.spec_of(stage).name, stage)]
    if not stages:
        remedy = "Give pictures; or embeddings with text embeddings, or with captions and --clip."
        needs = SPECS[request.command].needs if request.command in SPECS else remedy
        raise InputError(f"Nothing to train on {source}. {needs}")
    return stages


def _check_order(request: Request, config: RunConfig, folder: RunFolder) -> None:
    """A command for one stage needs the stages that it is built on to be finished."""
    for name in SPECS[request.command].built_on if request.command in SPECS else ():
        if (needed := config.specs.get(name)) and needed.stages.keys() - folder.finished.keys():
            command = shlex.join(["dalle2-train", name, request.data, "--out", str(folder.path)])
            choice = f"Give {needed.replaced_by}, or first train" if needed.replaced_by else "First train"
            raise InputError(f"The {request.command} needs a {name.upper()}. {choice} one with: {command}")
