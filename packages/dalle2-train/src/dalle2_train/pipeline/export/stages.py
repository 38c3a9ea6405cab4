"""The newest weights of each stage that a run has trained."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.model_folder import WEIGHTS_FILE
from diffusion_core.weights import read_tensors

from ... import layout
from ...engine.checkpoints.folder import CheckpointFolder


class TrainedStage(NamedTuple):
    source: Path
    config: dict[str, Any]  # Of the whole model, also for one Unet.
    weights: Callable[[], dict[str, Tensor]]
    step: int | None = None


def trained_stages(run: Path) -> dict[str, TrainedStage]:
    """A checkpoint is never older than the finished model, so it wins."""
    stages = _from_finished_models(run) | _from_checkpoints(run)
    if not stages and not layout.holds(run, layout.CLIP):
        raise CheckpointError(f"{run} holds no trained model and no checkpoint. Give the folder of a run.")
    return stages


def _from_finished_models(run: Path) -> dict[str, TrainedStage]:
    stages = {}
    if layout.holds(run, layout.PRIOR):
        folder, config = run / layout.PRIOR, layout.model_options(run, layout.PRIOR)
        stages[layout.PRIOR] = TrainedStage(folder, config, partial(_tensors_under, "", folder))
    if layout.holds(run, layout.DECODER):
        folder, config = run / layout.DECODER, layout.model_options(run, layout.DECODER)
        for index in range(len(config.get("unets", ()))):
            weights = partial(_tensors_under, f"stages.{index}.", folder)
            stages[layout.unet_stage(index + 1)] = TrainedStage(folder, config, weights)
    return stages


def _from_checkpoints(run: Path) -> dict[str, TrainedStage]:
    stages = {}
    for folder in sorted((run / layout.CHECKPOINTS).glob("*")):
        if folder.name not in (layout.CLIP, layout.PRIOR) and not layout.unet_number(folder.name):
            continue
        checkpoint = CheckpointFolder(folder).newest_whole()
        if checkpoint and (config := checkpoint.record.get("metadata", {}).get("config")):
            step = checkpoint.record["step"]
            stages[folder.name] = TrainedStage(Path(checkpoint.path), config, checkpoint.weights, step)
    return stages


def _tensors_under(prefix: str, folder: Path) -> dict[str, Tensor]:
    tensors = read_tensors(folder / WEIGHTS_FILE)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
