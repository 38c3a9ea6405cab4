"""The final evaluation of a run folder, with the scores of its CLIP and its prior."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dalle2_data import Batch, Source
from dalle2_prior import DiffusionPrior
from diffusion_core.clip import Clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.pretrained import load_weights
from diffusion_core.seeds import seeded

from .. import layout
from ..engine.checkpoints.folder import CheckpointFolder
from ..engine.loop import seed_from
from ..engine.ranks import on_main
from ..engine.runtime import Runtime
from ..pipeline.config import read_pipeline
from ..pipeline.dalle2 import DALLE2
from ..pipeline.parts import Models, load_models
from . import batches
from .batches import Results, at_most, compared, embed_source, pairs_of
from .collection import Collection, Drawings
from .config import EvaluationConfig
from .decoder import DecoderEvaluator
from .forgetting import Forgetting
from .metrics import non_finite
from .networks import load_metrics
from .record import (
    COLLECTION,
    FORGETTING,
    NEW_CAPTIONS,
    Evaluation,
    Parts,
    Scores,
    steps_trained,
    write_evaluation,
)

FEWEST_HELD_OUT = 4
PRIOR_STEPS = 64  # As in Ramesh et al. (2022).


class _Training(NamedTuple):
    """The collection, and the few of its samples that are drawn, with their embeddings."""

    collection: Collection
    source: Source
    samples: Batch

    @classmethod
    def read(
        cls, train: Source | None, models: Models, config: EvaluationConfig, runtime: Runtime
    ) -> "_Training | None":
        if not (train and config.prompt_count and models.decoder and _draws_alone(models, train)):
            return None
        collection = Collection.read(train, models.decoder, config.batch_size, runtime)
        source = at_most(train, config.prompt_count)
        samples = embed_source(models.clip, source, config.batch_size, runtime)
        return cls(collection, source, samples) if collection and samples else None


@dataclass
class _Scored:
    """The scores of prior and decoder, and what holds the images that they rest on."""

    parts: Parts
    held_out: DecoderEvaluator | None = None
    training: DecoderEvaluator | None = None  # Without training data, this is `held_out`.
    collection: Collection | None = None
    drawings: Drawings | None = None
    forgetting: Forgetting | None = None

    def write(self, run: Path, count: int) -> dict[str, Any]:
        """Saves the images, and returns the fields of the evaluation that name them."""
        collection = self.collection
        return {
            "comparisons": self.held_out.write_comparisons(run, collection) if self.held_out else [],
            "collection": collection.write(run, self.drawings, count) if collection and self.drawings else (),
            "old_prompts": self.forgetting.write(run) if self.forgetting else (),
        }


@torch.no_grad()
def evaluate_run(
    run_folder: PathLike,
    held_out: Source | None,
    config: EvaluationConfig,
    runtime: Runtime,
    *,
    train: Source | None = None,
    online: bool = False,
    clip: Clip | PathLike | None = None,
    classes: Sequence[type] = (),
) -> Evaluation:
    """Score the finished parts of a run, and write `evaluation.json` with its images.

    Every process calls this. `train` is the collection that the images are compared with, and stands in where
    almost nothing is held out. `online` also scores the online weights of the last checkpoints. `clip` and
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
    samples = embed_source(models.clip, source, config.batch_size, runtime) if source else None
    if source is None or samples is None:
        raise InputError(f"There are no usable samples to evaluate {run} on. Give some with --data.")

    training = _Training.read(train, models, config, runtime)

    def score(models: Models) -> _Scored:
        _, prior, decoder = models
        scored = _Scored({layout.PRIOR: prior_scores(prior, samples, config, runtime)} if prior else {})
        if decoder is None:
            return scored
        pipeline = DALLE2(prior=prior, decoder=decoder, **dict(read_pipeline(run)))
        scored.held_out = scored.training = DecoderEvaluator(pipeline, source, samples, config, runtime)
        scored.parts |= scored.held_out.scores(metrics)
        if training and _draws_alone(models, training.source):
            collection = scored.collection = training.collection
            scored.training = DecoderEvaluator(pipeline, training.source, training.samples, config, runtime)
            if drawings := scored.training.drawings(with_embeddings=True):
                scored.drawings, scored.parts[COLLECTION] = drawings, collection.scores(drawings)
            if collection.has_own_captions and not stand_in and (new := scored.held_out.drawings()):
                scored.parts[NEW_CAPTIONS] = collection.held_out_scores(new)
        if forgetting := Forgetting.of(run, pipeline, config.batch_size, runtime):
            scored.forgetting, scored.parts[FORGETTING] = forgetting, forgetting.scores(samples)
        return scored

    scored = score(models)
    parts = scored.parts
    if models.clip:
        parts = {layout.CLIP: clip_scores(samples)} | parts
    if models.clip and train and not stand_in:
        some = at_most(train, config.validation_samples)
        seen = training.samples if training else embed_source(models.clip, some, config.batch_size, runtime)
        if seen and (pairs := pairs_of(compared(seen))):
            parts[layout.CLIP] |= pairs.match(pairs.image_embed, "training_match")
    if models.prior:
        notices += _prior_notices(models.prior, config)
    scores = {"ema": parts}
    if online:
        latest = Models(*(_with_online_weights(run, *named) for named in models._asdict().items()))
        again = latest.clip and embed_source(latest.clip, source, config.batch_size, runtime)
        if online_parts := ({layout.CLIP: clip_scores(again)} if again else {}) | score(latest).parts:
            scores["online"] = online_parts
        else:
            notices.append("The online weights are left out: the run holds no checkpoints.")
    for metric in metrics:
        if not any(metric.name in part for part in parts.values()):
            decoder = "a conditional decoder" if metric.paired else "a decoder"
            notices.append(f"{metric.name} is left out: it needs two samples and {decoder}.")
    evaluation = Evaluation(
        held_out=not stand_in,
        samples=len(samples),
        distinct_captions=len(set(samples.captions or ())),
        steps=on_main(lambda: steps_trained(run)),
        notices=notices,
        scores={weights: _finite(each) for weights, each in scores.items()},
        galleries=scored.training.write_galleries(run) if scored.training else [],
        **on_main(lambda: scored.write(run, config.pictures)),
    )
    on_main(lambda: write_evaluation(run, evaluation))
    return evaluation


def _draws_alone(models: Models, source: Source) -> bool:
    """Whether the models make an image from a caption, or from nothing."""
    if models.decoder is None:
        return False
    return models.decoder.config.unconditional or (models.prior is not None and source.has_captions)


def _with_online_weights(run: Path, part: str, model: Any) -> Any:
    """A copy with the online weights of its last checkpoints, or `None` if one of those is missing.

    A prior or a decoder stays attached to the EMA's CLIP, whose embeddings it learned.
    """
    if not isinstance(model, nn.Module):
        return None
    online: Any = copy.deepcopy(model)
    for number, module in enumerate(online.stages if part == layout.DECODER else [online], start=1):
        stage = layout.unet_stage(number) if part == layout.DECODER else part
        if not (checkpoint := CheckpointFolder(run / layout.CHECKPOINTS / stage).newest_whole()):
            return None
        load_weights(module, checkpoint.weights(ema=False), checkpoint.path)
    return online


def _finite(parts: Parts) -> Parts:
    return {part: {k: v for k, v in scores.items() if math.isfinite(v)} for part, scores in parts.items()}


def clip_scores(samples: Batch) -> Scores:
    pairs = pairs_of(compared(samples))
    return pairs.match(pairs.image_embed) | pairs.retrieval() if pairs else {}


def _prior_notices(prior: DiffusionPrior, config: EvaluationConfig) -> Iterator[str]:
    """Say where the prior's scoring departs from what was asked for."""
    most = prior.config.timesteps
    if max(config.prior_timesteps, default=0) > most:
        yield f"The prior is not scored at more steps than the {most:,} that it has."
    if steps := _scoring_steps(prior):
        yield f"The prior sets no sample_timesteps, so it is scored after {steps} steps and not all {most:,}."


def _scoring_steps(prior: DiffusionPrior) -> int | None:
    """`None` means the prior's own number. Taking every timestep for so many samples would be too slow."""
    config = prior.config
    return PRIOR_STEPS if config.sample_timesteps is None and config.timesteps > PRIOR_STEPS else None


def prior_scores(prior: DiffusionPrior, samples: Batch, config: EvaluationConfig, runtime: Runtime) -> Scores:
    """Score single unguided samples: guidance, or the best of several, would hide what the prior learned."""
    samples = compared(samples)
    if (pairs := pairs_of(samples)) is None:
        raise InputError("Scoring a prior takes captioned images and its CLIP, or stored embeddings of both.")
    own_steps = _scoring_steps(prior)
    other_steps = [steps for steps in config.prior_timesteps if steps <= prior.config.timesteps]

    def results(batch: Batch) -> Results:
        assert batch.image_embed is not None and batch.text_embed is not None
        inputs: dict[str, Any] = {"text_embed": batch.text_embed.to(prior.device)}
        if prior.config.reads_text_encodings:
            text = batches.embedded_text(batch, prior.clip.embed_text if prior.clip else None)
            inputs["text_encodings"] = text.text_encodings.to(prior.device)

        def sample(noise: int, steps: int | None) -> Tensor:
            generator = batches.generators(batch, noise)
            return prior.sample(**inputs, num_samples_per_batch=1, timesteps=steps, generator=generator)

        with seeded(seed_from("loss", batch.keys[0]), prior.device):
            loss = prior(image_embed=batch.image_embed.to(prior.device), **inputs).expand(len(batch))
        columns = {"loss": loss, "first": sample(0, own_steps), "second": sample(1, own_steps)}
        # These start from the first sample's noise, so that only the number of steps differs.
        return Results(batch, columns | {steps: sample(0, steps) for steps in other_steps})

    everyone = batches.gathered(
        [results(batch) for batch in batches.own_share(samples, config.batch_size, runtime)]
    )
    assert everyone
    columns = everyone.columns
    first, second = columns["first"], columns["second"]
    scores = {"loss": columns["loss"].mean().item()} | non_finite(torch.cat([first, second]))
    scores |= pairs.match(first) | pairs.match(pairs.image_embed, "real_match")
    scores |= pairs.first_of_100(first) | pairs.first_of_100(pairs.image_embed, "real_first_of_100")
    scores |= pairs.similarities(first) | pairs.spread(first, second)
    for steps in other_steps:
        stepped = pairs.similarities(columns[steps])
        del stepped["baseline_similarity"]
        scores |= {f"{name}_in_{steps}_steps": value for name, value in stepped.items()}
    return scores
