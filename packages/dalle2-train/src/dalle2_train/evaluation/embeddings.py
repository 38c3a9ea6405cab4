"""The final scores of the CLIP and the prior, which need embeddings alone."""

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from dalle2_prior import DiffusionPrior
from diffusion_core.errors import InputError

from ..engine.seeds import seed_from, seeded
from .batches import gathered, generators, own_share, take
from .config import EvaluationConfig
from .matching import Pairs, non_finite
from .models import Models
from .record import Scores

# Every sample is compared with every other, so memory grows with the square of this.
MOST_COMPARED = 2000
# As in Ramesh et al. (2022).
PRIOR_STEPS = 64


def embed_source(models: Models, source: Source, config: EvaluationConfig) -> Batch | None:
    """All usable samples of `source` with their embeddings, on every process, in a mixed order."""
    accelerator, clip = models.accelerator, models.clip
    batches = source.scan(
        config.batch_size,
        image_size=clip.image_size if clip and source.has_images else None,
        channels=clip.image_channels if clip else 3,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
    )
    everyone = gathered([(models.embedded(batch), {}) for batch in batches])
    return everyone[0] if everyone else None


def pairs_of(samples: Batch) -> Pairs | None:
    if samples.image_embed is None or samples.text_embed is None or samples.text_embed.ndim != 2:
        return None
    return Pairs(samples.image_embed, samples.text_embed, samples.keys, samples.captions)


def compared(samples: Batch) -> Batch:
    return take(samples, range(min(len(samples), MOST_COMPARED)))


def clip_scores(samples: Batch | None, name: str = "match") -> Scores:
    pairs = pairs_of(compared(samples)) if samples else None
    if pairs is None:
        return {}
    return pairs.match(pairs.image_embed, name) | (pairs.retrieval() if name == "match" else {})


def scoring_steps(prior: DiffusionPrior) -> int | None:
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

    def draw(batch: Batch) -> dict[str, Tensor]:
        inputs = models.text_inputs(batch)
        assert batch.image_embed is not None
        with seeded(seed_from("loss", batch.keys[0]), prior.device):
            loss = prior(image_embed=batch.image_embed.to(prior.device), **inputs)
        # The other step counts start from the first draw's noise, so that only the steps differ.
        own = scoring_steps(prior)
        wanted = {"first": (0, own), "second": (1, own)} | {str(n): (0, n) for n in config.prior_timesteps}
        return {"loss": loss.expand(len(batch))} | {
            name: prior.sample(
                **inputs, num_samples_per_batch=1, timesteps=steps, generator=generators(batch, seed)
            )
            for name, (seed, steps) in wanted.items()
        }

    everyone = gathered(
        [(each, draw(each)) for each in own_share(samples, config.batch_size, models.accelerator)]
    )
    assert everyone
    draws = everyone[1]
    scores = {"loss": draws["loss"].mean().item()} | non_finite(torch.cat([draws["first"], draws["second"]]))
    scores |= pairs.match(draws["first"]) | pairs.match(pairs.image_embed, "real_match")
    scores |= pairs.similarities(draws["first"]) | pairs.spread(draws["first"], draws["second"])
    for steps in config.prior_timesteps:
        stepped = pairs.similarities(draws[str(steps)])
        scores |= {
            f"{name}_in_{steps}_steps": x for name, x in stepped.items() if name != "baseline_similarity"
        }
    return scores
