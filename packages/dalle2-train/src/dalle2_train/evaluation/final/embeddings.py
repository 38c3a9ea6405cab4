"""The final scores of the CLIP and the prior, which need embeddings alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_prior import DiffusionPrior
from diffusion_core.errors import InputError

from ...engine.seeds import seed_from, seeded
from ..batches import Results, gathered, generators, own_scan, own_share, take
from ..config import EvaluationConfig
from ..metrics.matching import Pairs, non_finite
from ..record import Scores
from .models import Models

# Every sample is compared with every other, so memory grows with the square of this.
MOST_COMPARED = 2000
# As in Ramesh et al. (2022).
PRIOR_STEPS = 64


def embed_source(models: Models, source: Source, config: EvaluationConfig) -> Batch | None:
    """All usable samples of `source` with their embeddings, on every process, in a mixed order."""
    clip = models.clip
    batches = own_scan(
        source,
        config.batch_size,
        models.accelerator,
        image_size=clip.image_size if clip and source.has_images else None,
        channels=clip.image_channels if clip else 3,
    )
    everyone = gathered([Results(models.embedded(batch), {}) for batch in batches])
    return everyone.samples if everyone else None


def pairs_of(samples: Batch) -> Pairs | None:
    if samples.image_embed is None or samples.text_embed is None or samples.text_embed.ndim != 2:
        return None
    return Pairs(samples.image_embed, samples.text_embed, samples.keys, samples.captions)


def compared(samples: Batch) -> Batch:
    return take(samples, range(min(len(samples), MOST_COMPARED)))


def clip_scores(samples: Batch | None, training: Batch | None = None) -> Scores:
    """The match rate on `training` samples shows whether the CLIP learned them by heart."""
    scores: Scores = {}
    if samples and (pairs := pairs_of(compared(samples))):
        scores |= pairs.match(pairs.image_embed) | pairs.retrieval()
    if training and (pairs := pairs_of(compared(training))):
        scores |= pairs.match(pairs.image_embed, "training_match")
    return scores


def prior_notices(prior: DiffusionPrior, config: EvaluationConfig) -> Iterator[str]:
    """Where `prior_scores` departs from what was asked for."""
    most = prior.config.timesteps
    if max(config.prior_timesteps, default=0) > most:
        yield f"The prior is not scored at more steps than the {most:,} that it has."
    if steps := _scoring_steps(prior):
        yield f"The prior sets no sample_timesteps, so it is scored after {steps} steps and not all {most:,}."


def _scoring_steps(prior: DiffusionPrior) -> int | None:
    """None for the prior's own. Two draws for each of many samples cannot take every timestep."""
    config = prior.config
    return PRIOR_STEPS if config.sample_timesteps is None and config.timesteps > PRIOR_STEPS else None


def prior_scores(models: Models, samples: Batch, config: EvaluationConfig) -> Scores:
    """Of single unguided draws: guidance, or the best of several, would hide what the prior learned."""
    prior, samples = models.prior, compared(samples)
    pairs = pairs_of(samples)
    if prior is None or pairs is None:
        raise InputError(
            "Scoring a prior takes captioned pictures and its CLIP, or stored embeddings of both."
        )

    other_steps = [steps for steps in config.prior_timesteps if steps <= prior.config.timesteps]

    def results(batch: Batch) -> Results:
        inputs = models.text_inputs(batch)

        def draw(noise: int, steps: int | None) -> Tensor:
            generator = generators(batch, noise)
            return prior.sample(**inputs, num_samples_per_batch=1, timesteps=steps, generator=generator)

        assert batch.image_embed is not None
        with seeded(seed_from("loss", batch.keys[0]), prior.device):
            loss = prior(image_embed=batch.image_embed.to(prior.device), **inputs)
        own_steps = _scoring_steps(prior)
        columns = {"loss": loss.expand(len(batch)), "first": draw(0, own_steps), "second": draw(1, own_steps)}
        # From the first draw's noise, so that only the steps differ.
        return Results(batch, columns | {steps: draw(0, steps) for steps in other_steps})

    everyone = gathered(
        [results(batch) for batch in own_share(samples, config.batch_size, models.accelerator)]
    )
    assert everyone
    columns = everyone.columns
    first, second = columns["first"], columns["second"]
    scores = {"loss": columns["loss"].mean().item()} | non_finite(torch.cat([first, second]))
    scores |= pairs.match(first) | pairs.match(pairs.image_embed, "real_match")
    scores |= pairs.similarities(first) | pairs.spread(first, second)
    for steps in other_steps:
        stepped = pairs.similarities(columns[steps])
        del stepped["baseline_similarity"]
        scores |= {f"{name}_in_{steps}_steps": value for name, value in stepped.items()}
    return scores
