"""An inference-only folder from the newest weights of one run or several, finished or not."""

import logging
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

import dalle2_clip_adapters
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike, atomic_path, read_json
from diffusion_core.model_folder import WEIGHTS_FILE
from diffusion_core.pretrained import load_weights, read_tensors

from .. import layout
from ..engine.checkpoints.folder import CheckpointFolder
from ..layout import CHECKPOINTS, CLIP, DECODER, PRIOR, RUN_FILE
from .config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from .parts import Models, save_models

log = logging.getLogger(__name__)

# Runs may differ in these and still have trained Unets of one cascade.
_FREE_OPTIONS = {"sampler", "sample_timesteps", "ddim_sampling_eta", "clip_identity"}

# The model card, in the form that the Hugging Face Hub shows.
_CARD = """\
---
pipeline_tag: {task}
tags: [unclip, dalle2, diffusion]
---

# An unCLIP (DALL-E 2) model

These are weights for inference, written by `dalle2-train export`.

| Part | Class | Parameters |
|---|---|---|
{parts}

{facts}

## Use

`FOLDER` stands for this folder.

{command}Each part loads with its own package alone:

```python
{loads}
```

## Limits

The model generates what resembles its training images, shares their biases, and can repeat them.
Before you publish it, state here what those images were, and the licence.
"""
_LOADING = {
    CLIP: "from dalle2_clip_adapters import load_clip\nclip = load_clip",
    PRIOR: "from dalle2_prior import DiffusionPrior\nprior = DiffusionPrior.from_pretrained",
    DECODER: "from dalle2_unet import Decoder\ndecoder = Decoder.from_pretrained",
}


class TrainedStage(NamedTuple):
    source: Path
    config: dict[str, Any]  # Of the whole model, also for one Unet.
    weights: Callable[[], dict[str, Tensor]]
    step: int | None = None


def export(
    run: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    clip: Clip | PathLike | None = None,
    classes: Sequence[type] = (),
) -> dict[str, Path]:
    """Write the newest EMA weights of a run, or of a list of runs, and a model card to the new folder `out`.

    `clip` and `classes` are as in `DALLE2.from_pretrained`. Returns where each stage came from.
    """
    runs, out = [Path(run)] if isinstance(run, str | os.PathLike) else list(map(Path, run)), Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path())):
        raise InputError(f"{out} is in use already, and an export replaces nothing. Name a new folder.")
    if not runs:
        raise InputError("run is an empty list. Give the folder of a run, or several.")
    stages = dict(sorted(ChainMap(*map(_trained_stages, reversed(runs))).items()))
    # The other stages learned the finished CLIP's embeddings, whatever its checkpoints hold.
    if clip is None and (finished := [run / CLIP for run in runs if layout.holds(run, CLIP)]):
        clip = finished[-1]
    if clip is not None:
        stages.pop(CLIP, None)
    sources = {name: stage.source for name, stage in stages.items()}
    if isinstance(clip, str | os.PathLike):
        clip, sources = dalle2_clip_adapters.load_clip(clip, classes=classes), {CLIP: Path(clip), **sources}
    models = _build(stages, clip, classes)
    with atomic_path(out) as draft:
        save_models(draft, models)
        if models.decoder:
            write_pipeline(draft, _pipeline_defaults(runs, len(models.decoder.stages)))
        steps = {name: stage.step for name, stage in stages.items() if stage.step}
        (draft / "README.md").write_text(_model_card(models, steps, classes), encoding="utf-8")
    return sources


def _build(stages: Mapping[str, TrainedStage], clip: Clip | None, classes: Sequence[type]) -> Models:
    def build(kind: Any, name: str, **parts: Any) -> Any:
        model = kind.from_config(kind.config_class.model_validate(stages[name].config), **parts)
        load_weights(model, stages[name].weights(), stages[name].source)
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


def _trained_stages(run: Path) -> dict[str, TrainedStage]:
    """A checkpoint is never older than the finished model, so it replaces that."""
    stages = {}
    for part in layout.parts_in(run) - {CLIP}:
        config = layout.model_options(run, part)
        unets = {layout.unet_stage(i + 1): f"stages.{i}." for i in range(len(config.get("unets", ())))}
        for name, prefix in (unets if part == DECODER else {part: ""}).items():
            stages[name] = TrainedStage(run / part, config, partial(_tensors_under, prefix, run / part))
    for folder in sorted((run / CHECKPOINTS).glob("*")):
        exported = folder.name in (CLIP, PRIOR) or layout.unet_number(folder.name)
        checkpoint = CheckpointFolder(folder).newest_whole() if exported else None
        if checkpoint and (config := checkpoint.record.get("metadata", {}).get("config")):
            step = checkpoint.record["step"]
            stages[folder.name] = TrainedStage(Path(checkpoint.path), config, checkpoint.weights, step)
    if not stages and not layout.holds(run, CLIP):
        raise CheckpointError(f"{run} holds no trained model and no checkpoint. Give the folder of a run.")
    return stages


def _tensors_under(prefix: str, folder: Path) -> dict[str, Tensor]:
    tensors = read_tensors(folder / WEIGHTS_FILE)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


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
    if last < len(config.unets):
        log.warning("Only %d of %d Unets are trained, so the export ends there.", last, len(config.unets))
        config = _shortened(config, last)
    decoder = Decoder.from_config(config, classes=classes)
    for number, unet in unets.items():
        load_weights(decoder.stages[number - 1], unet.weights(), unet.source)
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
        "use_noise_for_lowres_cond": [plan.noise_lowres for plan in plans],
    }
    return config.replace(**cut)


def _model_card(models: Models, steps: Mapping[str, int], classes: Sequence[type]) -> str:
    """`steps` are the training steps of the stages for which they are known."""
    clip, prior, decoder = models
    parts = {name: model for name, model in models._asdict().items() if model is not None}
    facts = []
    if decoder:
        sizes = ", then ".join(f"{stage.size[1]} by {stage.size[0]}" for stage in decoder.config.stages)
        facts.append(f"- Images: {sizes} pixels; channels: {decoder.config.channels}.")
    if steps:
        facts.append(f"- Training steps: {'; '.join(f'{name} {count:,}' for name, count in steps.items())}.")
    for identity in {model.config.clip_identity for model in (prior, decoder) if model} - {None}:
        facts.append(f"- Identity of the CLIP that the parts need: `{identity}`.")
    unconditional = decoder and decoder.config.unconditional
    prompt = "" if unconditional else '"your prompt" ' + ("--clip NAME " if clip is None else "")
    generates = not classes and (unconditional or (prior and decoder))
    own = f", classes=[{', '.join(each.__name__ for each in classes)}]" if classes else ""
    return _CARD.format(
        task="unconditional-image-generation" if unconditional else "text-to-image",
        parts="\n".join(_table_row(name, model) for name, model in parts.items()),
        facts="\n".join(facts),
        command=f"```\ndalle2-train generate FOLDER {prompt}--out pictures\n```\n\n" if generates else "",
        loads="\n\n".join(f'{_LOADING[name]}("FOLDER/{name}"{own})' for name in parts),
    )


def _table_row(name: str, model: object) -> str:
    count = f"{sum(p.numel() for p in model.parameters()):,}" if isinstance(model, nn.Module) else "unknown"
    return f"| `{name}` | {type(model).__name__} | {count} |"
