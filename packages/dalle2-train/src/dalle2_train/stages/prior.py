"""The prior stage: from text embeddings to image embeddings."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dalle2_prior
from dalle2_prior.config import PriorConfig
from diffusion_core.errors import ConfigError
from diffusion_core.options import Share

from ..layout import CLIP, PRIOR
from .spec import Recipe, RunOptions, Settings, Situation, StageSpec

if TYPE_CHECKING:
    from dalle2_data import Batch

    from ..evaluation.validation import HeldOut
    from .session import Session


class PriorStage(StageSpec):
    """The prior. Absent without text."""

    name = PRIOR
    needs = "The prior needs stored text embeddings, or captions and a CLIP (--clip)."
    built_on = (CLIP,)
    fixes = ("prior.model",)

    model: PriorConfig
    """The model; the widths of its inputs follow the CLIP."""
    shortened_share: Share = 0
    """The share of training captions that lose random words, so that a prompt may leave things open."""

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        is_new = situation.adapts or not situation.origin
        if not situation.has_text or not (is_new or PRIOR in situation.origin):
            preset[PRIOR] = None
        elif not is_new:
            preset[PRIOR]["model"] = situation.origin[PRIOR]
            preset[PRIOR]["train"]["frozen"] = situation.grows
        elif not situation.has_tokens:
            preset[PRIOR]["model"]["net"]["max_text_len"] = 0  # Every kind of network has this option.

    @property
    def inputs(self) -> set[str]:
        return {"image_embeds", "captions" if self.shortened_share else "text"}

    def check(self, config: RunOptions, classes: Sequence[type]) -> "dalle2_prior.DiffusionPrior":
        timesteps = self.model.timesteps
        if max(config.evaluation.prior_timesteps, default=0) > timesteps:
            raise ConfigError(f"evaluation.prior_timesteps should be at most the prior's {timesteps}.")
        if (config.drawing.prior_timesteps or 0) > timesteps:
            raise ConfigError(f"drawing.prior_timesteps should be at most the prior's {timesteps}.")
        if config.drawing.prior_cond_scale != 1 and not self.model.drop_prob:
            raise ConfigError("drawing.prior_cond_scale should be 1, or prior.model.cond_drop_prob above 0.")
        if self.shortened_share and CLIP not in config.specs:
            raise ConfigError("prior.shortened_share needs a CLIP to embed the captions. Add --clip.")
        return dalle2_prior.DiffusionPrior.from_config(self.model, classes=classes)

    def recipe(self, stage: str, session: "Session") -> Recipe:
        from ..trainers import DiffusionPriorTrainer

        config = session.bound_to_clip(self.model)
        inherited = session.saved(PRIOR) if PRIOR in session.inherited else None
        prior = session.build(dalle2_prior.DiffusionPrior, config, inherited, classes=session.classes)
        if config.standardize_embeds and not inherited:
            prior.fit_embed_statistics(*session.some_of(session.image_embed, session.text_embed))
        session.apply_lora(stage, prior)

        def inputs_of(batch: "Batch") -> dict[str, Any]:
            inputs = {"image_embed": session.image_embed(batch)}
            if config.reads_text_encodings:
                inputs["text_embed"], inputs["text_encodings"] = session.text(batch)
            else:
                inputs["text_embed"] = session.text_embed(batch)
            return inputs

        def with_shortened(batch: "Batch") -> dict[str, Any]:
            assert batch.captions
            captions, whole = list(batch.captions), set(batch.captions)
            count = int(self.shortened_share * len(captions) + random.random())
            # "A hot dog" must not teach what "a dog" looks like.
            captions[:count] = [
                each if (short := shortened(each)) in whole else short for each in captions[:count]
            ]
            if count and not config.reads_text_encodings and session.stores_text_embed:
                assert batch.text_embed is not None and session.embedder
                text_embed = batch.text_embed.to(session.runtime.device, copy=True, non_blocking=True)
                text_embed[:count] = session.embedder.text(captions[:count]).text_embed
                return inputs_of(replace(batch, text_embed=text_embed))
            return inputs_of(replace(batch, captions=captions))

        reads_text = config.reads_text_encodings or not session.stores_text_embed
        return Recipe(
            trainer=DiffusionPriorTrainer(prior, setup=session.setup(stage)),
            reading=session.reading(),
            inputs_of=inputs_of,
            validate=validate_prior,
            save=partial(prior.save_pretrained, refer="hub"),
            training_reading=session.tokenizing(reads_text and not self.shortened_share),
            training_inputs_of=with_shortened if self.shortened_share else None,
        )

    def shortfall(self, scores: Mapping[str, float]) -> float:
        """A sample's squared distance from its own image's embedding, as a share of that from the others'."""
        unrelated = scores.get("similarity_to_unrelated_image", 1)
        return (1 - scores["similarity_to_image"]) / (1 - unrelated) if unrelated < 1 else 0


def shortened(caption: str) -> str:
    """The caption without some random words, and most often without few. The loop seeds `random`."""
    words = caption.split()
    if len(words) < 2:
        return caption
    lost = random.sample(range(len(words)), round((len(words) - 1) ** random.random()))
    return " ".join(word for place, word in enumerate(words) if place not in lost)


def validate_prior(held_out: "HeldOut", prior: Any) -> dict[str, float]:
    """The loss, and the cosines of embeddings that are sampled in a few steps."""
    from ..evaluation.batches import generators
    from ..evaluation.validation import QUICK_STEPS

    def sample(prior: Any, batch: "Batch", inputs: dict[str, Any]) -> dict[str, Any]:
        sampled = prior.sample(
            text_embed=inputs["text_embed"],
            text_encodings=inputs.get("text_encodings"),
            num_samples_per_batch=1,
            timesteps=min(QUICK_STEPS, prior.config.timesteps),
            generator=generators(batch, "validation"),
        )
        return {"image_embed": inputs["image_embed"], "text_embed": inputs["text_embed"], "sampled": sampled}

    loss, pairs, columns = held_out.embedded(prior, sample)
    return (loss | pairs.similarities(columns["sampled"])) if pairs else {}


SPEC = PriorStage
