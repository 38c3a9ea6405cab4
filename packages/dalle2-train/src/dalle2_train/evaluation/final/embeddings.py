"""The final scores of the CLIP and the prior, which need embeddings alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_prior import DiffusionPrior
from diffusion_core.clip import Clip
from diffusion_core.errors import InputError

from ...engine.batches import to_device
from ...engine.runtime import Runtime
from ...engine.seeds import seed_from, seeded
from ..batches import Results, embedded, embedded_text, gathered, generators, own_scan, own_share, take
from ..config import EvaluationConfig
from ..metrics.matching import Pairs, non_finite
from ..record import Scores

# Every sample is compared with every other, so memory grows with the square of this.
MOST_COMPARED = 2000
# As in Ramesh et al. (2022).
PRIOR_STEPS = 64


def embed_source(
    clip: Clip | None, source: Source, config: EvaluationConfig, runtime: Runtime
) -> Batch | None:
    """Give every process all usable samples of `source`, shuffled, with embeddings in place of images."""
    size = clip.image_size if clip and source.has_images else None
    channels = clip.image_channels if clip else 3
    batches = own_scan(source, config.batch_size, runtime, image_size=size, channels=channels)
    on_device = (replace(batch, images=to_device(batch.images, runtime.device)) for batch in batches)
    everyone = gathered([Results(embedded(batch, clip), {}) for batch in on_device])
    return everyone.samples if everyone else None


def pairs_of(samples: Batch) -> Pairs | None:
    if samples.image_embed is None or samples.text_embed is None or samples.text_embed.ndim != 2:
        return None
    return Pairs(samples.image_embed, samples.text_embed, samples.keys, samples.captions)


def compared(samples: Batch) -> Batch:
    return take(samples, range(min(len(samples), MOST_COMPARED)))


def clip_scores(samples: Batch | None, training: Batch | None = None) -> Scores:
    """The match rate on `training` samples shows whether the CLIP overfits."""
    scores: Scores = {}
    if samples and (pairs := pairs_of(compared(samples))):
        scores |= pairs.match(pairs.image_embed) | pairs.retrieval()
    if training and (pairs := pairs_of(compared(training))):
        scores |= pairs.match(pairs.image_embed, "training_match")
    return scores


def prior_notices(prior: DiffusionPrior, config: EvaluationConfig) -> Iterator[str]:
    """Say where `prior_scores` departs from what was asked for."""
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
            text = embedded_text(batch, prior.clip.embed_text if prior.clip else None)
            inputs["text_encodings"] = text.text_encodings.to(prior.device)

        def sample(noise: int, steps: int | None) -> Tensor:
            generator = generators(batch, noise)
            return prior.sample(**inputs, num_samples_per_batch=1, timesteps=steps, generator=generator)

        with seeded(seed_from("loss", batch.keys[0]), prior.device):
            loss = prior(image_embed=batch.image_embed.to(prior.device), **inputs).expand(len(batch))
        columns = {"loss": loss, "first": sample(0, own_steps), "second": sample(1, own_steps)}
        # These start from the first sample's noise, so that only the number of steps differs.
        return Results(batch, columns | {steps: sample(0, steps) for steps in other_steps})

    everyone = gathered([results(batch) for batch in own_share(samples, config.batch_size, runtime)])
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
