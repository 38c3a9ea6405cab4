"""The prior stage: from text embeddings to image embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import dalle2_prior
from dalle2_prior.config import PriorConfig
from diffusion_core.errors import ConfigError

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
        return {"image_embeds", "text"}

    def check(self, config: RunOptions, classes: Sequence[type]) -> "dalle2_prior.DiffusionPrior":
        timesteps = self.model.timesteps
        if max(config.evaluation.prior_timesteps, default=0) > timesteps:
            raise ConfigError(f"evaluation.prior_timesteps should be at most the prior's {timesteps}.")
        if config.drawing.prior_cond_scale != 1 and not self.model.drop_prob:
            raise ConfigError("drawing.prior_cond_scale should be 1, or prior.model.cond_drop_prob above 0.")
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

        return Recipe(
            trainer=DiffusionPriorTrainer(prior, setup=session.setup(stage)),
            reading=session.reading(),
            inputs_of=inputs_of,
            validate=validate_prior,
            save=partial(prior.save_pretrained, refer="hub"),
            training_reading=session.tokenizing(config.reads_text_encodings or not session.stores_text_embed),
        )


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
