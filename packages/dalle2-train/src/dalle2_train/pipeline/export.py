"""An inference-only folder from the newest weights of one run or several, finished or not."""

import logging
import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

import dalle2_clip_adapters
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike, atomic_path, read_json
from diffusion_core.hub import CARD_FILE
from diffusion_core.lora import DOWN, add_lora, merge_lora, plain_name
from diffusion_core.pretrained import inherit_origins, load_saved
from diffusion_core.weights import check_fit, load_weights, uninitialized

from .. import layout
from ..engine.checkpoints.file import Checkpoint
from ..engine.checkpoints.folder import CheckpointFolder
from ..layout import CHECKPOINTS, CLIP, DECODER, PRIOR, RUN_FILE
from .adapters import write_adapters
from .card import model_card, write_samples
from .config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from .parts import Models

log = logging.getLogger(__name__)

# Runs may differ in these and still have trained Unets of one cascade.
_FREE_OPTIONS = {"sampler", "sample_timesteps", "ddim_sampling_eta", "deblock", "clip_identity", "distilled"}


class TrainedStage(NamedTuple):
    config: dict[str, Any]  # Of the whole model, also for one Unet.
    saved: Path | None  # The folder of that model.
    checkpoint: Checkpoint | None = None

    @property
    def source(self) -> Path:
        return Path(self.checkpoint.path if self.checkpoint else str(self.saved))


def export(
    run: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    clip: Clip | PathLike | None = None,
    classes: Sequence[type] = (),
    best: bool = False,
    merge: bool = False,
) -> dict[str, Path]:
    """Write the newest EMA weights of a run, or of a list of runs, and a model card to the new folder `out`.

    `best` takes each stage's checkpoint with the lowest validation loss. Of a LoRA run, the adapters are
    written without their base, unless `merge` adds them to it. `clip` and `classes` are as in
    `DALLE2.from_pretrained`. Returns where each stage came from.
    """
    runs, out = [Path(run)] if isinstance(run, str | os.PathLike) else list(map(Path, run)), Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path())):
        raise InputError(f"{out} is in use already, and an export replaces nothing. Name a new folder.")
    if not runs:
        raise InputError("run is an empty list. Give the folder of a run, or several.")
    stages = dict(sorted(ChainMap(*(_trained_stages(run, best) for run in reversed(runs))).items()))
    # The other stages learned the finished CLIP's embeddings, whatever its checkpoints hold.
    if clip is None and (finished := [run / CLIP for run in runs if layout.holds(run, CLIP)]):
        clip = finished[-1]
    if clip is not None:
        stages.pop(CLIP, None)
    for name, stage in stages.items():
        if best and not (stage.checkpoint and "loss" in stage.checkpoint.record.get("validation", {})):
            log.warning("%s has no validated checkpoint, so its newest weights are taken.", name)
    sources = {name: stage.source for name, stage in stages.items()}
    if isinstance(clip, str | os.PathLike):
        clip, sources = dalle2_clip_adapters.load_clip(clip, classes=classes), {CLIP: Path(clip), **sources}
    models = _build(stages, clip, classes)
    for model in filter(None, (models.prior, models.decoder) if merge else ()):
        merge_lora(model)
    with atomic_path(out) as draft:
        adapted = write_adapters(draft, models)
        _save(draft, models, whole=not adapted)
        if models.decoder:
            write_pipeline(draft, _pipeline_defaults(runs, len(models.decoder.stages)))
        steps = {name: each.checkpoint.record["step"] for name, each in stages.items() if each.checkpoint}
        prompts = write_samples(runs[0], steps, draft) if len(runs) == 1 else None
        (draft / CARD_FILE).write_text(model_card(models, steps, classes, adapted, prompts), encoding="utf-8")
    return sources


def _save(folder: Path, models: Models, whole: bool) -> None:
    if models.clip is not None:  # Never by reference to a folder, which could be the run's own.
        dalle2_clip_adapters.save_clip(models.clip, folder / CLIP, refer="none" if whole else "hub")
    for name, model in (PRIOR, models.prior), (DECODER, models.decoder):
        if model:
            model.save_pretrained(folder / name, refer="none" if whole else "any")


def _build(stages: Mapping[str, TrainedStage], clip: Clip | None, classes: Sequence[type]) -> Models:
    def build(kind: Any, name: str, **parts: Any) -> Any:
        with uninitialized():
            model = kind.from_config(kind.config_class.model_validate(stages[name].config), **parts)
        _fill(model, "", stages[name])
        return model

    clip = build(dalle2_clip_adapters.CLIP, CLIP) if CLIP in stages else clip
    needed = {f"{name} from {each.source}": each.config.get("clip_identity") for name, each in stages.items()}
    check_same_clip(**needed, clip=getattr(clip, "identity", None))
    prior = build(DiffusionPrior, PRIOR, classes=classes) if PRIOR in stages else None
    unets = {number: stage for name, stage in stages.items() if (number := layout.unet_number(name))}
    return Models(clip, prior, _cascade(unets, classes) if unets else None)


def _pipeline_defaults(runs: Sequence[Path], unet_count: int) -> DALLE2Config:
    """Those of the last run that has any, for as many Unets as are exported."""
    config = DALLE2Config()
    for run in runs:
        if (run / PIPELINE_FILE).is_file():
            config = read_pipeline(run)
        elif (run / RUN_FILE).is_file():  # A run writes pipeline.json only at its end.
            config = DALLE2Config(**read_json(run / RUN_FILE).get("config", {}).get("drawing", {}))
    scale = config.cond_scale
    return config.replace(cond_scale=scale[:unet_count]) if isinstance(scale, tuple) else config


def _trained_stages(run: Path, best: bool) -> dict[str, TrainedStage]:
    """A checkpoint is never older than the finished model, so it replaces that."""
    stages: dict[str, TrainedStage] = {}
    for part in layout.parts_in(run) - {CLIP}:
        config = layout.model_options(run, part)
        unets = [layout.unet_stage(i + 1) for i in range(len(config.get("unets", ())))]
        stages |= dict.fromkeys(unets if part == DECODER else [part], TrainedStage(config, run / part))
    for folder in sorted((run / CHECKPOINTS).glob("*")):
        name = folder.name
        exported = name in (CLIP, PRIOR) or layout.unet_number(name)
        checkpoint = _checkpoint_in(CheckpointFolder(folder), best) if exported else None
        if checkpoint and (config := checkpoint.record.get("metadata", {}).get("config")):
            part = DECODER if layout.unet_number(name) else name
            # A model that gains a Unet or conditioning waits among the checkpoints until it is whole.
            saved = next((each / part for each in (run, run / CHECKPOINTS) if layout.holds(each, part)), None)
            stages[name] = TrainedStage(config, saved, checkpoint)
            kept = len(layout.model_options(saved.parent, part).get("unets", ())) if saved else 0
            for number in range(1, kept + 1) if kept < len(config.get("unets", ())) else ():
                stages.setdefault(layout.unet_stage(number), TrainedStage(config, saved))
    if not stages and not layout.holds(run, CLIP):
        raise CheckpointError(f"{run} holds no trained model and no checkpoint. Give the folder of a run.")
    return stages


def _checkpoint_in(folder: CheckpointFolder, best: bool) -> Checkpoint | None:
    path = folder.best() if best else None
    return Checkpoint(path) if path else folder.newest_whole()


def _fill(model: nn.Module, path: str, stage: TrainedStage) -> None:
    """Load the module at `path`. A LoRA checkpoint lacks the frozen weights, which the saved model gives."""
    module, prefix = model.get_submodule(path), path and f"{path}."
    if stage.checkpoint is None:
        assert stage.saved
        load_saved(model, stage.saved, only=prefix)
        return
    trained = stage.checkpoint.weights()
    rank = next((len(tensor) for name, tensor in trained.items() if plain_name(name).endswith(DOWN)), None)
    if rank is None:
        load_weights(module, trained, stage.source)
        if stage.saved:
            inherit_origins(model, stage.saved, prefix)
        return
    if stage.saved is None:
        raise CheckpointError(
            f"{stage.source} holds only adapters, and the run has lost the model that they belong to. "
            "Repeat its training command, which restores that."
        )
    absent = load_saved(model, stage.saved, only=prefix, partial=True)
    add_lora(module, rank)
    trainable = {name for name, weight in module.named_parameters() if weight.requires_grad}
    own = module.state_dict()
    needed = [
        name for name in own if name in trained or name in trainable or prefix + plain_name(name) in absent
    ]
    check_fit(trained, {name: own[name] for name in needed}, stage.source)
    module.load_state_dict(trained, strict=False)


def _cascade(unets: Mapping[int, TrainedStage], classes: Sequence[type]) -> Decoder:
    """The cascade that the Unets of one run or several make, as far as it is trained."""
    last = max(unets)
    if missing := set(range(1, last)) - unets.keys():
        raise CheckpointError(
            f"Unet {last} is trained, but no given run holds Unet {min(missing)}. "
            "Name the run that trained it too."
        )
    config = DecoderConfig.model_validate(unets[1].config)
    for number, unet in unets.items():
        for name, value in DecoderConfig.model_validate(unet.config):
            if name not in _FREE_OPTIONS and value != getattr(config, name):
                raise CheckpointError(
                    f"Unet 1 from {unets[1].source} and Unet {number} from {unet.source} have decoders that "
                    f"differ in {name}. Train the Unets of one cascade with one config."
                )
    # Whether a Unet is distilled goes with its weights.
    owners = (unets.get(number, unets[1]) for number in range(1, len(config.unets) + 1))
    students = [
        (each.config.get("distilled") or [None] * len(config.unets))[i] for i, each in enumerate(owners)
    ]
    config = config.replace(distilled=students if any(students) else None)
    if last < len(config.unets):
        log.warning("Only %d of %d Unets are trained, so the export ends there.", last, len(config.unets))
        config = _shortened(config, last)
    with uninitialized():
        decoder = Decoder.from_config(config, classes=classes)
    for number, unet in unets.items():
        _fill(decoder, f"stages.{number - 1}", unet)
    return decoder


def _shortened(config: DecoderConfig, count: int) -> DecoderConfig:
    """The config of the first `count` stages. Defaults that depend on their number are written out."""
    plans = config.stages[:count]
    # Every tuple has one value per Unet, except blur_sigma, which is a range.
    cut: dict[str, Any] = {
        name: value[:count] for name, value in config if isinstance(value, tuple) and name != "blur_sigma"
    }
    cut |= {
        "image_size": None,
        "condition_on_text_encodings": None,
        "beta_schedule": [plan.beta_schedule for plan in plans],
        "random_crop_sizes": [plan.crop_size for plan in plans],
        "use_blur_for_lowres_cond": [plan.blur_lowres for plan in plans],
        "use_bicubic_for_lowres_cond": [plan.bicubic_lowres for plan in plans],
        "use_noise_for_lowres_cond": [plan.noise_lowres for plan in plans],
    }
    return config.replace(**cut)
