"""Finding the saved models of a run that are lost or damaged, and what brings each of them back."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.pretrained import check_saved

from ..engine.checkpoints.file import DamagedCheckpoint, read_record
from ..engine.checkpoints.folder import CheckpointFolder
from ..layout import DECODER, PRIOR, holds
from .folder import RunFolder
from .origin import inherit
from .request import MODEL_NAMES, Models, Request

_WRECK_FACTOR = 5


class Repair(NamedTuple):
    """How one model comes back."""

    section: str
    stages: list[str]  # The finished stages, whose weights are in their checkpoints.
    from_origin: bool  # Whether it also has weights that only the model of --from holds.
    wrecks: Sequence[Path] = ()  # Checkpoints with diverged weights, which the model may have too.

    def notice(self, run: Path, origin: str | None) -> str:
        sources = ["its checkpoints"] * bool(self.stages) + [str(origin)] * self.from_origin
        if self.wrecks:
            return f"{run / self.section} had diverged, and goes back to its last good checkpoints."
        return f"{run / self.section} is lost or damaged, and is rebuilt from {' and '.join(sources)}."


def find_repairs(folder: RunFolder) -> list[Repair]:
    repairs = []
    for name, spec in folder.config.specs.items():
        finished = [stage for stage in spec.trainings if stage in folder.finished]
        inherited = spec.trainings.keys() & folder.inherited
        from_origin = bool(inherited if folder.config.lora else inherited - {*finished})
        # The held-out loss of a CLIP also rises far when it only overfits.
        watched = spec.trainings if name in (PRIOR, DECODER) else ()
        wrecks = [path for stage in watched for path in _wrecks(folder.checkpoints / stage)]
        if wrecks and all(map(folder.has_checkpoint, finished)):
            repairs.append(Repair(name, finished, from_origin, wrecks))
            continue
        if not (finished or inherited):
            continue
        may_wait = spec.stages.keys() - folder.finished.keys() and not holds(folder.path, name)
        try:
            check_saved((folder.checkpoints if may_wait else folder.path) / name)
        except CheckpointError as error:
            if missing := [stage for stage in finished if not folder.has_checkpoint(stage)]:
                raise CheckpointError(
                    f"{folder.path / name} is lost or damaged, and {missing[0]} has no checkpoint to rebuild "
                    f"it from. Restore either, or give a new --out. ({error})"
                ) from None
            repairs.append(Repair(name, finished, from_origin))
    return repairs


def _wrecks(path: Path) -> list[Path]:
    """Version 0.1 saved diverged weights too. Its checkpoints are those without a `first_loss`."""
    folder, wrecks = CheckpointFolder(path), []
    if (best := folder.best()) is None:
        return []
    bound = _WRECK_FACTOR * read_record(best)["validation"]["loss"] + 1
    with suppress(DamagedCheckpoint):  # Resuming deals with those.
        for checkpoint in reversed(folder.paths()):
            record = read_record(checkpoint)
            loss = record.get("validation", {}).get("loss", -math.inf)
            if checkpoint == best or "first_loss" in record or loss <= bound:
                break
            wrecks.append(checkpoint)
    return wrecks


def origins_again(repairs: list[Repair], folder: RunFolder, request: Request) -> Models:
    """The models of --from that those repairs need."""
    if not (needed := [repair.section for repair in repairs if repair.from_origin]):
        return {}
    names = {path: getattr(folder.config, path) for path in MODEL_NAMES}
    try:
        models = inherit(replace(request, options=(names,))).models
    except InputError as error:
        raise CheckpointError(
            f"{folder.path / needed[0]} is lost or damaged, and the model that it began from does not load. "
            f"Restore either. ({error})"
        ) from None
    return {name: models[name] for name in needed}


def set_aside(folder: RunFolder, repair: Repair) -> None:
    """A damaged model is kept until the next repair, in case its checkpoints turn out to be no better."""
    section = repair.section
    if repair.from_origin:  # Its copy will lie there, and must not pass for the trained model.
        folder.unfinish(repair.stages)
    waiting = [folder.checkpoints / section] * holds(folder.checkpoints, section)
    for model in filter(Path.exists, [folder.path / section, *waiting]):
        shutil.rmtree(aside := model.with_suffix(".damaged"), ignore_errors=True)
        model.rename(aside)
    for wreck in repair.wrecks:
        wreck.replace(f"{wreck}.diverged")
