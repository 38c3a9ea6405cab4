"""Joining the stages of one run or several into models, and writing those."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_prior import DiffusionPrior
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path, read_json
from diffusion_core.pretrained import load_weights

from ... import layout
from ..config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from ..parts import Models, save_models
from .model_card import model_card
from .stages import TrainedStage, assemble, trained_stages


def export(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    clip: Clip | None = None,
    classes: Sequence[type] = (),
) -> dict[str, Path]:
    """Write the newest EMA weights of one run or several into the new folder `out`, with a model card.

    `clip` and `classes` are as in `DALLE2.from_pretrained`. Returns where each stage came from.
    """
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path())):
        raise InputError(f"{out} is in use already, and an export replaces nothing. Name a new folder.")
    if not folders:
        raise InputError("runs is empty. Give the folder of a run, or several.")
    stages = dict(sorted(ChainMap(*map(trained_stages, reversed(folders))).items()))
    # The other stages learned the finished CLIP's embeddings, whatever its checkpoints hold.
    finished = [run / layout.CLIP for run in folders if layout.holds(run, layout.CLIP)]
    if finished or clip is not None:
        stages.pop(layout.CLIP, None)
    sources = {name: stage.source for name, stage in stages.items()}
    if finished and clip is None:
        clip, sources = load_clip(finished[-1], classes=classes), {layout.CLIP: finished[-1], **sources}
    models = _build(stages, clip, classes)
    with atomic_path(out) as draft:
        save_models(draft, models)
        if models.decoder:
            write_pipeline(draft, _pipeline_defaults(folders, len(models.decoder.stages)))
        steps = {name: stage.step for name, stage in stages.items() if stage.step}
        (draft / "README.md").write_text(model_card(models, steps, classes), encoding="utf-8")
    return sources


def _build(stages: Mapping[str, TrainedStage], clip: Clip | None, classes: Sequence[type]) -> Models:
    def build(kind: Any, name: str, **parts: Any) -> Any:
        model = kind.from_config(kind.config_class.model_validate(stages[name].config), **parts)
        load_weights(model, stages[name].weights(), stages[name].source)
        return model

    clip = build(CLIP, layout.CLIP) if layout.CLIP in stages else clip
    identities = {
        f"{name} from {each.source}": each.config.get("clip_identity") for name, each in stages.items()
    }
    check_same_clip(**identities, clip=getattr(clip, "identity", None))
    prior = build(DiffusionPrior, layout.PRIOR, classes=classes) if layout.PRIOR in stages else None
    unets = {number: stage for name, stage in stages.items() if (number := layout.unet_number(name))}
    return Models(clip, prior, assemble(unets, classes) if unets else None)


def _pipeline_defaults(runs: Sequence[Path], unet_count: int) -> DALLE2Config:
    """Those of the last run that has any, for as many Unets as are exported."""
    config = next(filter(None, map(_defaults_of, reversed(runs))), DALLE2Config())
    if isinstance(config.cond_scale, tuple):
        return config.replace(cond_scale=config.cond_scale[:unet_count])
    return config


def _defaults_of(run: Path) -> DALLE2Config | None:
    """A run writes `pipeline.json` at its end. Until then, its config holds the defaults."""
    if (run / PIPELINE_FILE).is_file():
        return read_pipeline(run)
    if (run / layout.RUN_FILE).is_file():
        return DALLE2Config(**read_json(run / layout.RUN_FILE).get("config", {}).get("drawing", {}))
    return None
