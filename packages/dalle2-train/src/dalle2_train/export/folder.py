"""An inference-only folder from one run or several, finished or not."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import atomic_path, read_json
from diffusion_core.pretrained import FORMAT_VERSION, Pretrained, load_weights, read_tensors
from diffusion_core.versions import check_stamp

from .. import layout
from ..checkpoints import Checkpoint, CheckpointFolder
from ..checkpoints.record import DamagedCheckpoint
from ..drawing.config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from ..run.folder import RunFolder
from .model_card import model_card

log = logging.getLogger(__name__)

# Jobs may differ in these and still have trained Unets of one cascade.
SAMPLING_OPTIONS = {"sampler", "sample_timesteps", "ddim_sampling_eta", "clip_identity"}


class Part(NamedTuple):
    """The weights of one stage, and the config of the model that they belong to."""

    source: Path
    config: dict[str, Any]
    weights: Callable[[], dict[str, Tensor]]
    step: int | None = None


def export_runs(runs: Sequence[Path], out: Path) -> list[str]:
    """Write all of `out` or none of it. Returns lines that say where each part came from."""
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path())):
        raise InputError(f"{out} is in use already, and an export replaces nothing. Name a new folder.")
    parts = {name: part for run in runs for name, part in _parts(run).items()}
    clip_folders = [run / layout.CLIP for run in runs if layout.holds(run, layout.CLIP)]
    models: dict[str, Pretrained] = {}
    if clip_folders:
        parts.pop(layout.CLIP, None)
        models[layout.CLIP] = load_clip(clip_folders[-1])
    kinds: dict[str, type[Pretrained]] = {layout.CLIP: CLIP, layout.PRIOR: DiffusionPrior}
    for name, kind in kinds.items():
        if part := parts.get(name):
            models[name] = kind.from_config(kind.config_class.model_validate(part.config))
            load_weights(models[name], part.weights(), part.source)
    identities = {
        f"{name} from {part.source}": part.config.get("clip_identity") for name, part in parts.items()
    }
    check_same_clip(**identities, clip=getattr(models.get(layout.CLIP), "identity", None))
    notes = [f"clip: {folder}" for folder in clip_folders[-1:]]
    notes += [f"{name}: {part.source}" for name, part in sorted(parts.items())]
    if unets := {int(name[4:]): part for name, part in parts.items() if name.startswith("unet")}:
        models[layout.DECODER] = _assemble(unets)
    defaults = _defaults(runs)
    try:
        with atomic_path(out) as draft:
            for name, model in models.items():
                model.save_pretrained(draft / name)
            if unets:
                write_pipeline(draft, defaults)
            steps = {name: part.step for name, part in sorted(parts.items()) if part.step}
            (draft / "README.md").write_text(model_card(models, steps), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from error
    return [*notes, f"Wrote {', '.join(models)} and a model card to {out}."]


def _parts(run: Path) -> dict[str, Part]:
    """The trained stages of a run. A checkpoint is never older than the finished model, so it wins."""
    parts = {}
    for name in (layout.PRIOR, layout.DECODER):
        if layout.holds(run, name):
            record = read_json(run / name / layout.MODEL_FILE)
            check_stamp(record, FORMAT_VERSION, run / name)
            config = record.get("config", {})
            prefixes = {f"unet{i + 1}": f"stages.{i}." for i in range(len(config.get("unets", ())))}
            for stage, prefix in (prefixes or {name: ""}).items():
                parts[stage] = Part(run / name, config, partial(_stored, run / name, prefix))
    for folder in sorted((run / layout.CHECKPOINTS).glob("*")):
        wanted = re.fullmatch(r"prior|unet\d+", folder.name) or folder.name == layout.CLIP
        if wanted and (checkpoint := _newest_whole(folder)):
            config = checkpoint.record.get("metadata", {}).get("config")
            if config:
                weights = partial(_averaged, checkpoint)
                parts[folder.name] = Part(Path(checkpoint.path), config, weights, checkpoint.record["step"])
    if not parts and not layout.holds(run, layout.CLIP):
        raise CheckpointError(f"{run} holds no trained model and no checkpoint. Give the folder of a run.")
    return parts


def _stored(folder: Path, prefix: str) -> dict[str, Tensor]:
    tensors = read_tensors(folder / layout.WEIGHTS_FILE)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _averaged(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return checkpoint.part("ema/") or checkpoint.part("model/")


def _newest_whole(folder: Path) -> Checkpoint | None:
    """Changes nothing in the folder, since its run may be training."""
    for path in reversed(CheckpointFolder(folder).paths()):
        try:
            return Checkpoint(path)
        except DamagedCheckpoint as error:
            log.warning("%s is damaged (%s), and is passed over.", path, error.cause)
    return None


def _assemble(unets: dict[int, Part]) -> Decoder:
    """The cascade, as far as it is trained."""
    last = max(unets)
    for number in sorted(set(range(1, last)) - set(unets)):
        raise CheckpointError(
            f"Unet {last} is trained, but no given run holds Unet {number}. Name the run that trained it too."
        )
    first = unets[1]
    config = DecoderConfig.model_validate(first.config)
    for number, part in unets.items():
        other = DecoderConfig.model_validate(part.config)
        for name, value in other:
            if name not in SAMPLING_OPTIONS and value != getattr(config, name):
                raise CheckpointError(
                    f"Unet 1 from {first.source} and Unet {number} from {part.source} have decoders that "
                    f"differ in {name}. Train the Unets of one cascade with one config."
                )
    if last < len(config.unets):
        log.warning(
            "Only %d of %d Unets are trained, so the export ends with Unet %d.", last, len(config.unets), last
        )
        config = _shortened(config, last)
    decoder = Decoder.from_config(config)
    for number, part in unets.items():
        load_weights(decoder.stages[number - 1], part.weights(), part.source)
    return decoder


def _shortened(config: DecoderConfig, count: int) -> DecoderConfig:
    """The first `count` stages as they were trained, whatever their place in the cascade implied."""
    plans = config.stages[:count]
    ranges = ("blur_sigma", "image_size")
    cut = {name: value[:count] for name, value in config if isinstance(value, tuple) and name not in ranges}
    return config.replace(
        **cut
        | {
            "image_size": None,
            "condition_on_text_encodings": None,
            "beta_schedule": [plan.beta_schedule for plan in plans],
            "random_crop_sizes": [plan.crop_size for plan in plans],
            "use_blur_for_lowres_cond": [plan.blur_lowres for plan in plans],
            "use_noise_for_lowres_cond": [plan.noise_lowres for plan in plans],
        }
    )


def _defaults(runs: Sequence[Path]) -> DALLE2Config:
    """The last run's way of drawing: as it wrote it at its end, or else as it was planned."""
    for run in reversed(runs):
        if (run / PIPELINE_FILE).is_file():
            return read_pipeline(run)
        if RunFolder(run).exists:
            return RunFolder(run).config.drawing
    return DALLE2Config()
