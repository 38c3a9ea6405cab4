"""Joining the runs' stages into models, and writing those."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_prior import DiffusionPrior
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path, read_json
from diffusion_core.pretrained import Pretrained
from diffusion_core.weights import load_weights

from ... import layout
from ..config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from .cascade import assemble
from .model_card import model_card
from .stages import TrainedStage, trained_stages


def export_runs(runs: Sequence[Path], out: Path) -> list[str]:
    """Write all of `out` or none of it. Returns lines that say where each part came from."""
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path())):
        raise InputError(f"{out} is in use already, and an export replaces nothing. Name a new folder.")
    stages = {name: stage for run in runs for name, stage in trained_stages(run).items()}
    # The other stages learned the finished CLIP's embeddings, whatever its checkpoints hold.
    clip = next((run / layout.CLIP for run in reversed(runs) if layout.holds(run, layout.CLIP)), None)
    if clip:
        stages.pop(layout.CLIP, None)
    stages = dict(sorted(stages.items()))
    models = _models(stages, clip)
    with atomic_path(out) as draft:
        for name, model in models.items():
            model.save_pretrained(draft / name)
        if decoder := models.get(layout.DECODER):
            write_pipeline(draft, _pipeline_defaults(runs, len(decoder.config.unets)))
        steps = {name: stage.step for name, stage in stages.items() if stage.step}
        (draft / "README.md").write_text(model_card(models, steps), encoding="utf-8")
    lines = [f"clip: {clip}"] if clip else []
    lines += [f"{name}: {stage.source}" for name, stage in stages.items()]
    return [*lines, f"Wrote {', '.join(models)} and a model card to {out}."]


def _models(stages: Mapping[str, TrainedStage], clip: Path | None) -> dict[str, Pretrained]:
    models: dict[str, Pretrained] = {layout.CLIP: load_clip(clip)} if clip else {}
    kinds: dict[str, type[Pretrained]] = {layout.CLIP: CLIP, layout.PRIOR: DiffusionPrior}
    for name, kind in kinds.items():
        if stage := stages.get(name):
            models[name] = kind.from_config(kind.config_class.model_validate(stage.config))
            load_weights(models[name], stage.weights(), stage.source)
    identities = {
        f"{name} from {stage.source}": stage.config.get("clip_identity") for name, stage in stages.items()
    }
    check_same_clip(**identities, clip=getattr(models.get(layout.CLIP), "identity", None))
    if unets := {number: stage for name, stage in stages.items() if (number := layout.unet_number(name))}:
        models[layout.DECODER] = assemble(unets)
    return models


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
        return DALLE2Config.model_validate(read_json(run / layout.RUN_FILE).get("config", {}).get("drawing"))
    return None
