"""What makes a run from `--from` a distillation: its students' config, and fewer steps for the prior."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from dalle2_prior import DiffusionPrior
from dalle2_unet.config.decoder import DistilledConfig, per_unet
from dalle2_unet.stage import DecoderStage
from diffusion_core.clip import EmbeddedText
from diffusion_core.distillation import on_one_path, student_times
from diffusion_core.errors import ConfigError, InputError
from diffusion_core.seeds import seeded

from ..engine import ranks
from ..layout import CLIP, DECODER, PRIOR, holds
from ..stages.session import Session
from .config import RunConfig
from .old_prompts import captions_in, old_prompts
from .origin import Inheritance
from .request import Request

_MOST_PROMPTS = 128
_PRIOR_STEPS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def check_origin(request: Request, inheritance: Inheritance) -> None:
    """Refuses a model that is distilled already, and a distillation that has nothing to distil."""
    decoder, name = inheritance.models.get(DECODER), request.get("init_from")
    if decoder and any(plan.distilled for plan in decoder.config.stages):
        raise InputError(
            f"{name} is distilled, and cannot train on. Start from the model that it was distilled from; "
            "after fine-tuning that, distil again."
        )
    if decoder is None and request.get("distill") is not None:
        raise InputError(
            "There is no decoder to distil. Give `dalle2-train distill` a model that generates images."
        )


def with_students(config: RunConfig, request: Request, inheritance: Inheritance) -> RunConfig:
    """A new run's config. If it distils, each Unet that is not frozen is a student, and only those train."""
    if not config.distill:
        return config
    spec: Any = config.specs.get(DECODER)
    teacher: Any = inheritance.models.get(DECODER)
    drawing = inheritance.drawing
    if spec is None or spec.extends(teacher.config) or request.get("tuning"):
        raise ConfigError(
            "Distilling needs data with images, and changes nothing else of a model. Fine-tune it first."
        )
    if request.get("drawing.cond_scale") is not None:
        raise ConfigError("A student takes no drawing.cond_scale. Give the scale to fold in as --guidance.")
    count, folded = len(teacher.stages), config.distill.cond_scale
    scales = per_unet("distill.cond_scale", drawing.cond_scale if folded is None else folded, count)
    students = [
        None
        if training.frozen
        else _student(stage, config.distill.sample_steps, scale, drawing.guidance_rescale)
        for stage, training, scale in zip(teacher.stages, spec.train, scales, strict=True)
    ]
    left = [1.0 if student else scale for student, scale in zip(students, scales, strict=True)]
    changes = {
        DECODER: spec.replace(model=spec.model.replace(distilled=students)),
        "drawing": config.drawing.replace(cond_scale=left if set(left) != {1} else 1.0),
        "tuning": None,
    }
    if prior := config.specs.get(PRIOR):
        changes[PRIOR] = prior.replace(train=prior.train.replace(frozen=True))
    if CLIP in config.specs and config.data.embeddings == "once" and not request.get("data.embeddings"):
        # A student sees few samples, and each costs its teacher far more than its CLIP.
        changes["data"] = config.data.replace(embeddings="on_the_fly")
    return config.replace(**changes)


def _student(stage: DecoderStage, steps: int, scale: float, rescale: float) -> DistilledConfig:
    unet, number = stage.unet.config, stage.plan.number
    if stage.inpaints:
        raise InputError(
            f"Unet {number} is made for inpainting, and cannot be distilled. Take a plain decoder."
        )
    if not (unet.cond_on_image_embeds or unet.cond_on_text_encodings):
        if number == 1 and scale != 1:
            raise ConfigError("This model takes no prompt, so it has no guidance. Leave out --guidance.")
        scale = 1.0
    last = [0] * stage.has_last_step  # That network keeps the timestep that it was tuned for.
    times = student_times(stage.diffusion.scheduler, stage.plan.objective, max(steps - len(last), 1))
    times = sorted({*times, *last}, reverse=True)
    if len(times) < steps:
        raise ConfigError(f"The noise schedule of Unet {number} is too short for {steps} steps. Give fewer.")
    return DistilledConfig(times=tuple(times), cond_scale=scale, guidance_rescale=rescale)


def cut_prior_steps(session: Session, say: Callable[[str], None]) -> None:
    """Gives the run's defaults the fewest steps that the prior needs. Every process calls this."""
    config = session.config
    if not config.distill or config.drawing.prior_timesteps or not (embedder := session.embedder):
        return
    if not ranks.on_main(lambda: holds(session.folder, PRIOR)):
        return

    def measure() -> tuple[int, int]:
        assert config.distill
        prior = DiffusionPrior.from_pretrained(session.folder / PRIOR, classes=session.classes)
        count = min(config.evaluation.samples, _MOST_PROMPTS)
        prompts = (
            captions_in(session.train) or old_prompts(str(config.init_from), embedder.clip, [], count)[0]
        )
        spread_out = prompts[:: max(len(prompts) // count, 1)] or [""]
        text = embedder.text(list(islice(cycle(spread_out), count)))
        own = prior.config.sample_timesteps or prior.config.timesteps
        scale, tolerance = config.drawing.prior_cond_scale, config.distill.prior_tolerance
        with seeded(config.seed, session.runtime.device):
            return own, fewest_steps(prior.to(session.runtime.device), text, own, scale, tolerance)

    own, steps = ranks.on_main(measure)
    say(
        f"prior: {steps} steps do the work of its {own}." if steps < own else f"prior: keeps its {own} steps."
    )
    session.config = config.replace(drawing=config.drawing.replace(prior_timesteps=steps))


def fewest_steps(prior: DiffusionPrior, text: EmbeddedText, own: int, scale: float, tolerance: float) -> int:
    """The first count whose embeddings are distributed as those of `own` steps are, within `tolerance`."""
    counts = [count for count in _PRIOR_STEPS if count < own]
    embed, encodings = (torch.cat((x, x)) for x in text)
    rule = on_one_path(prior.config.sampler or "ddim", prior.noise_scheduler, [*counts, own], embed.shape)

    def pairs(steps: int) -> Tensor:
        samples = prior.sample(
            text_embed=embed,
            text_encodings=encodings if prior.config.reads_text_encodings else None,
            num_samples_per_batch=1,
            cond_scale=scale,
            timesteps=steps,
            sampler=rule,
            generator=torch.Generator().manual_seed(0),
        )
        return samples.float().unflatten(0, (2, -1))

    reference = pairs(own)
    return next((count for count in counts if drift(pairs(count), reference) < tolerance), own)


def drift(pairs: Tensor, reference: Tensor) -> float:
    """How far each prompt's mean and deviation have moved, as a share of the deviation over all prompts.

    Both hold two samples for each prompt, (2, prompts, width), from the same noise.
    """
    first, second = pairs - reference
    own, right = (each.var(0).mean().sqrt() for each in (pairs, reference))
    squared = (first * second).mean().clamp_min(0) + (own - right) ** 2
    return float((squared / reference.var((0, 1)).mean()).sqrt())
