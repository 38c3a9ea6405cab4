"""The final evaluation of a run folder."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from dalle2_data import Batch, Source
from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..engine.ranks import on_main
from .availability import available_metrics
from .batches import at_most, identities
from .config import EvaluationConfig
from .drawings import Drawings
from .embeddings import clip_scores, embed_source, prior_scores, scoring_steps
from .models import Models
from .networks import NetworkMetric, load_metric
from .pictures import thumbnails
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
    in where next to nothing is held out.
    """
    run = Path(run_folder)
    config, notices = available_metrics(config)
    models = Models.load(run, accelerator, config.cond_scale)
    if models.prior and max(config.prior_timesteps, default=0) > (most := models.prior.config.timesteps):
        notices.append(f"The prior is not scored at more steps than the {most:,} that it has.")
        config = config.replace(prior_timesteps=[steps for steps in config.prior_timesteps if steps <= most])
    if models.prior and (steps := scoring_steps(models.prior)):
        notices.append(
            f"The prior sets no sample_timesteps, so it is scored after {steps} steps and not all "
            f"{models.prior.config.timesteps:,}."
        )
    stand_in = train is not None and (held_out is None or held_out.count < FEWEST_HELD_OUT)
    source = train if stand_in else held_out
    source = source and at_most(source, config.samples)
    samples = embed_source(models, source, config) if source and source.count else None
    if source is None or samples is None:
        raise InputError(f"There are no usable samples to evaluate {run} on. Give some with --data.")

    metrics = [load_metric(option, config).to(accelerator.device) for option in config.downloaded_metrics]
    judged = _Judged.of(models, source, samples, config, metrics)
    clip = clip_scores(samples) if models.clip else {}
    if models.clip and train and not stand_in:
        seen = embed_source(models, at_most(train, config.validation_samples), config)
        clip |= clip_scores(seen, "training_match")
    scores = {"ema": ({"clip": clip} if models.clip else {}) | judged.parts}
    if online or config.online:
        online_models, online_clip = models.online(run)
        parts = _Judged.of(online_models, source, samples, config, metrics).parts
        if online_clip:
            parts = {
                "clip": clip_scores(embed_source(replace(models, clip=online_clip), source, config))
            } | parts
        if parts:
            scores["online"] = parts
        else:
            notices.append("The online weights are left out: the run holds no checkpoints.")
    scored = {name for part in judged.parts.values() for name in part}
    notices += [
        f"{metric.name} is left out: it needs two samples and a{' conditional' * metric.paired} decoder."
        for metric in metrics
        if metric.name not in scored
    ]
    galleries = Drawings(models, source, samples, config).galleries() if models.decoder else []

    def write() -> Evaluation:
        evaluation = Evaluation(
            held_out=not stand_in,
            samples=len(samples),
            distinct_captions=len(set(samples.captions or ())),
            steps=steps_trained(run),
            notices=notices,
            scores={weights: _finite(parts) for weights, parts in scores.items()},
            comparisons=judged.comparisons(run),
            galleries=[Gallery(prompt=prompt, pictures=_written(run, drawn)) for prompt, drawn in galleries],
        )
        write_evaluation(run, evaluation)
        return evaluation

    return on_main(write)


@dataclass
class _Judged:
    """The scores of one set of weights behind the CLIP, and the pictures to show."""

    parts: Parts = field(default_factory=dict)
    shown: Batch | None = None
    pictures: dict[str, Tensor | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        models: Models,
        source: Source,
        samples: Batch,
        config: EvaluationConfig,
        metrics: list[NetworkMetric],
    ) -> "_Judged":
        parts = {"prior": prior_scores(models, samples, config)} if models.prior else {}
        drawings = Drawings(models, source, samples, config)
        if not (models.decoder and (redrawn := drawings.redraw())):
            return cls(parts)
        shown, drawn = redrawn
        parts |= drawings.scores(shown, drawn)
        for name, scores in drawings.network_scores(metrics).items():
            parts[name] |= scores
        reconstructions = drawn["decoder"] if models.conditional else None
        pictures = {"real": shown.images, "reconstruction": reconstructions, "drawn": drawn.get("pipeline")}
        return cls(parts, shown, pictures)

    def comparisons(self, run: Path) -> list[Comparison]:
        files = {kind: _written(run, images) for kind, images in self.pictures.items() if images is not None}
        return [
            Comparison(caption=caption, **{kind: names[row] for kind, names in files.items()})
            for row, (_, caption) in enumerate(identities(self.shown) if self.shown else ())
        ]


def _written(run: Path, images: Tensor) -> list[str]:
    return [write_picture(run, picture) for picture in thumbnails(images)]


def _finite(parts: Parts) -> Parts:
    return {part: {k: v for k, v in scores.items() if math.isfinite(v)} for part, scores in parts.items()}
