"""The final evaluation of a run folder."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from dalle2_data import Source
from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..engine.ranks import on_main
from .availability import load_metrics
from .batches import Results, at_most, identities
from .config import EvaluationConfig
from .final.drawings import Drawings
from .final.embeddings import clip_scores, embed_source, prior_notices, prior_scores
from .final.models import Models
from .images import thumbnails
from .metrics.networks import NetworkMetric
from .record import Comparison, Evaluation, Gallery, Parts, steps_trained, write_evaluation, write_picture

FEWEST_HELD_OUT = 4


@torch.no_grad()
def evaluate_run(
    run_folder: PathLike,
    held_out: Source | None,
    config: EvaluationConfig,
    accelerator: Accelerator,
    *,
    train: Source | None = None,
    online: bool = False,
) -> Evaluation:
    """Scores the finished parts of a run, and writes `evaluation.json` with its pictures.

    Every process of a job calls this. `train` shows whether the CLIP learned its data by heart, and stands
    in where next to nothing is held out. `online` also scores the last checkpoints' online weights.
    """
    run = Path(run_folder)
    models = Models.load(run, accelerator)
    metrics, notices = load_metrics(config, accelerator.device)
    stand_in = train is not None and (held_out is None or held_out.count < FEWEST_HELD_OUT)
    source = train if stand_in else held_out
    source = source and at_most(source, config.samples)
    samples = embed_source(models, source, config) if source and source.count else None
    if source is None or samples is None:
        raise InputError(f"There are no usable samples to evaluate {run} on. Give some with --data.")

    drawings = Drawings(models, source, samples, config)
    parts, redrawn = _judge(drawings, metrics)
    if models.clip:
        seen = None
        if train and not stand_in:
            seen = embed_source(models, at_most(train, config.validation_samples), config)
        parts = {"clip": clip_scores(samples, seen)} | parts
    if models.prior:
        notices += prior_notices(models.prior, config)
    scores = {"ema": parts}
    if online and (online_parts := _judge_online(run, drawings, metrics)):
        scores["online"] = online_parts
    elif online:
        notices.append("The online weights are left out: the run holds no checkpoints.")
    for metric in metrics:
        if not any(metric.name in part for part in parts.values()):
            decoder = "a conditional decoder" if metric.paired else "a decoder"
            notices.append(f"{metric.name} is left out: it needs two samples and {decoder}.")
    galleries = drawings.galleries() if models.decoder else []

    def write() -> Evaluation:
        evaluation = Evaluation(
            held_out=not stand_in,
            samples=len(samples),
            distinct_captions=len(set(samples.captions or ())),
            steps=steps_trained(run),
            notices=notices,
            scores={weights: _finite(each) for weights, each in scores.items()},
            comparisons=_comparisons(run, redrawn, models.conditional) if redrawn else [],
            galleries=[Gallery(prompt=prompt, pictures=_written(run, drawn)) for prompt, drawn in galleries],
        )
        write_evaluation(run, evaluation)
        return evaluation

    return on_main(write)


def _judge(drawings: Drawings, metrics: list[NetworkMetric]) -> tuple[Parts, Results | None]:
    """The scores of the models behind the CLIP, and the pictures that the decoder redrew."""
    models = drawings.models
    parts = {"prior": prior_scores(models, drawings.samples, drawings.config)} if models.prior else {}
    redrawn = drawings.redraw() if models.decoder else None
    if redrawn:
        parts |= drawings.scores(redrawn)
        for name, scores in drawings.network_scores(metrics).items():
            parts[name] |= scores
    return parts, redrawn


def _judge_online(run: Path, drawings: Drawings, metrics: list[NetworkMetric]) -> Parts:
    models, clip = drawings.models.online(run)
    parts, _ = _judge(replace(drawings, models=models), metrics)
    if clip is None:
        return parts
    samples = embed_source(replace(models, clip=clip), drawings.source, drawings.config)
    return {"clip": clip_scores(samples)} | parts


def _comparisons(run: Path, redrawn: Results, conditional: bool) -> list[Comparison]:
    samples, drawn = redrawn
    pictures = {
        "real": samples.images,
        "reconstruction": drawn["decoder"] if conditional else None,
        "drawn": drawn.get("pipeline"),
    }
    files = {kind: _written(run, images) for kind, images in pictures.items() if images is not None}
    return [
        Comparison(caption=caption, **{kind: names[row] for kind, names in files.items()})
        for row, (_, caption) in enumerate(identities(samples))
    ]


def _written(run: Path, images: Tensor) -> list[str]:
    return [write_picture(run, picture) for picture in thumbnails(images)]


def _finite(parts: Parts) -> Parts:
    return {part: {k: v for k, v in scores.items() if math.isfinite(v)} for part, scores in parts.items()}
