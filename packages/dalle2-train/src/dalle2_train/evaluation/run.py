"""The final evaluation of a run folder."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dalle2_data import Source
from diffusion_core.clip import Clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.pretrained import load_weights

from .. import layout
from ..engine.checkpoints.folder import CheckpointFolder
from ..engine.ranks import on_main
from ..engine.runtime import Runtime
from ..pipeline.config import read_pipeline
from ..pipeline.dalle2 import DALLE2
from ..pipeline.parts import Models, load_models
from .availability import load_metrics
from .batches import Results, at_most, identities
from .config import EvaluationConfig
from .final.decoder import PIPELINE, DecoderEvaluator
from .final.embeddings import clip_scores, embed_source, prior_notices, prior_scores
from .record import Comparison, Evaluation, Gallery, Parts, steps_trained, write_evaluation, write_images

FEWEST_HELD_OUT = 4


@torch.no_grad()
def evaluate_run(
    run_folder: PathLike,
    held_out: Source | None,
    config: EvaluationConfig,
    runtime: Runtime,
    *,
    train: Source | None = None,
    online: bool = False,
    clip: Clip | None = None,
    classes: Sequence[type] = (),
) -> Evaluation:
    """Score the finished parts of a run, and write `evaluation.json` with its images.

    Every process calls this. `train` shows whether the CLIP overfits, and is scored itself where almost
    nothing is held out. `online` also scores the online weights of the last checkpoints. `clip` and
    `classes` are as in `DALLE2.from_pretrained`.
    """
    run = Path(run_folder)
    if not layout.parts_in(run):
        raise CheckpointError(f"{run} holds no finished model. Repeat its training command to finish one.")
    models = load_models(run, clip, classes)
    for model in models:
        if isinstance(model, nn.Module):
            model.to(runtime.device)
    metrics, notices = load_metrics(config, runtime.device)
    stand_in = train is not None and (held_out is None or held_out.count < FEWEST_HELD_OUT)
    whole = train if stand_in else held_out
    source = at_most(whole, config.samples) if whole and whole.count else None
    samples = embed_source(models.clip, source, config, runtime) if source else None
    if source is None or samples is None:
        raise InputError(f"There are no usable samples to evaluate {run} on. Give some with --data.")

    def score(models: Models) -> tuple[Parts, DecoderEvaluator | None, Results | None]:
        """The scores of prior and decoder, with the decoder's evaluator and the images that it compared."""
        _, prior, decoder = models
        parts = {layout.PRIOR: prior_scores(prior, samples, config, runtime)} if prior else {}
        if decoder is None:
            return parts, None, None
        pipeline = DALLE2(prior=prior, decoder=decoder, **dict(read_pipeline(run)))
        evaluator = DecoderEvaluator(pipeline, source, samples, config, runtime)
        if comparisons := evaluator.comparisons():
            parts |= evaluator.scores(comparisons)
            for (part, name), value in evaluator.network_scores(metrics).items():
                parts[part][name] = value
        return parts, evaluator, comparisons

    parts, evaluator, comparisons = score(models)
    if models.clip:
        seen = None
        if train and not stand_in:
            seen = embed_source(models.clip, at_most(train, config.validation_samples), config, runtime)
        parts = {layout.CLIP: clip_scores(samples, seen)} | parts
    if models.prior:
        notices += prior_notices(models.prior, config)
    scores = {"ema": parts}
    if online:
        latest = _with_online_weights(run, models)
        embedded = latest.clip and embed_source(latest.clip, source, config, runtime)
        if online_parts := ({layout.CLIP: clip_scores(embedded)} if embedded else {}) | score(latest)[0]:
            scores["online"] = online_parts
        else:
            notices.append("The online weights are left out: the run holds no checkpoints.")
    for metric in metrics:
        if not any(metric.name in part for part in parts.values()):
            decoder = "a conditional decoder" if metric.paired else "a decoder"
            notices.append(f"{metric.name} is left out: it needs two samples and {decoder}.")
    galleries = evaluator.galleries() if evaluator else []

    def write() -> Evaluation:
        evaluation = Evaluation(
            held_out=not stand_in,
            samples=len(samples),
            distinct_captions=len(set(samples.captions or ())),
            steps=steps_trained(run),
            notices=notices,
            scores={weights: _finite(each) for weights, each in scores.items()},
            comparisons=_saved(run, comparisons, evaluator.conditional) if comparisons and evaluator else [],
            galleries=[
                Gallery(prompt=prompt, pictures=write_images(run, images)) for prompt, images in galleries
            ],
        )
        write_evaluation(run, evaluation)
        return evaluation

    return on_main(write)


def _with_online_weights(run: Path, models: Models) -> Models:
    """Copies with the online weights of their last checkpoints. A model without a checkpoint is left out.

    The prior and the decoder stay attached to the EMA's CLIP, whose embeddings they learned.
    """

    def restored(model: Any, *stages: str) -> Any:
        checkpoints = [CheckpointFolder(run / layout.CHECKPOINTS / stage).newest_whole() for stage in stages]
        if model is None or not all(checkpoints):
            return None
        model = copy.deepcopy(model)
        for module, checkpoint in zip(
            getattr(model, "stages", [model]), filter(None, checkpoints), strict=True
        ):
            load_weights(module, checkpoint.weights(ema=False), checkpoint.path)
        return model

    clip, prior, decoder = models
    unets = [layout.unet_stage(stage.plan.number) for stage in decoder.stages] if decoder else []
    return Models(restored(clip, layout.CLIP), restored(prior, layout.PRIOR), restored(decoder, *unets))


def _saved(run: Path, comparisons: Results, conditional: bool) -> list[Comparison]:
    samples, generated = comparisons
    columns = {
        "real": samples.images,
        "reconstruction": generated[layout.DECODER] if conditional else None,
        "drawn": generated.get(PIPELINE),
    }
    files = {kind: write_images(run, images) for kind, images in columns.items() if images is not None}
    return [
        Comparison(caption=caption, **{kind: names[row] for kind, names in files.items()})
        for row, (_, caption) in enumerate(identities(samples))
    ]


def _finite(parts: Parts) -> Parts:
    return {part: {k: v for k, v in scores.items() if math.isfinite(v)} for part, scores in parts.items()}
