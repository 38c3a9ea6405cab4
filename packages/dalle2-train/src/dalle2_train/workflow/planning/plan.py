"""What one command will train, once all that can be refused has been."""

import shlex
from typing import NamedTuple

from dalle2_data import Source
from diffusion_core.errors import InputError

from ...layout import CLIP, DECODER, PRIOR, VQGAN
from ..config import RunConfig
from ..data import check_same_data
from ..folder import Progress, RunFolder
from .checks import LACKS, check_run
from .hardware import Hardware
from .new_run import new_config
from .request import Models, Request
from .resumed_run import resumed_config


class Plan(NamedTuple):
    """The main process makes it for all: another machine's view may lag, and ranks that disagree hang."""

    config: RunConfig
    stages: list[str]  # Of the config's, those that the command covers.
    begun: set[str]
    finished: dict[str, Progress]
    data_fingerprint: str


def make_plan(request: Request, source: Source, folder: RunFolder, hardware: Hardware) -> tuple[Plan, Models]:
    """The plan, and the models from elsewhere that a new run must copy into its folder."""
    inherited: Models = {}
    if folder.begun:
        check_same_data(folder, source, request.data)
        config = resumed_config(folder, request, source, hardware)
    else:
        config, inherited = new_config(request, source, hardware)
    check_run(config, source, inherited)
    stages = _stages(request, config, source)
    _check_order(request, config, folder)
    return Plan(config, stages, folder.begun, folder.finished, source.fingerprint), inherited


def _stages(request: Request, config: RunConfig, source: Source) -> list[str]:
    count = len(config.decoder.train) if config.decoder else 0
    if (last := max(request.unets, default=0)) > count:
        remedy = "Give --unet one of those." if count else LACKS[DECODER]
        raise InputError(f"There is no Unet {last}: the cascade has {count}. {remedy}")
    stages = [stage for stage in config.stages if request.covers(stage)]
    if not stages:
        raise InputError(f"Nothing to train on {source}. {LACKS[request.command]}")
    return stages


def _check_order(request: Request, config: RunConfig, folder: RunFolder) -> None:
    """A command for one stage needs those that it is built on."""
    for needed in {PRIOR: [CLIP], DECODER: [CLIP, VQGAN]}.get(request.command, []):
        if needed in config.stages and needed not in folder.finished:
            command = shlex.join(["dalle2-train", needed, request.data, "--out", str(folder.path)])
            choice = "Give --clip NAME, or first train" if needed == CLIP else "First train"
            raise InputError(f"The {request.command} needs a {needed.upper()}. {choice} one with: {command}")
