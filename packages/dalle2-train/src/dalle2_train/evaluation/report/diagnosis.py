"""What the model can do, and which stage holds it back, in plain words."""

from collections.abc import Iterator

from ...layout import CLIP, PRIOR, VQGAN, unet_number
from ..record import COLLECTION, FORGETTING, NEW_CAPTIONS, PIPELINE, Parts
from . import outcome, stages
from .advice import Advice
from .findings import Finding, Level, worst
from .names import part_title

DRAWS, GENERALISES = OUTCOMES = part_title(COLLECTION), part_title(NEW_CAPTIONS)
_IN_A_SENTENCE = {
    "Prior": "the prior",
    "VQGAN": "the VQGAN",
    part_title(PIPELINE): "the whole pipeline",
    part_title(FORGETTING): "the fine-tuning",
}


def diagnose(parts: Parts, advice: Advice | None = None) -> dict[str, Finding]:
    """By title: the outcomes, then each part's worst finding in the order that a prompt passes through."""
    advice, collection, findings = advice or Advice(), parts.get(COLLECTION, {}), {}
    by_heart = outcome.learns_by_heart(collection, advice)
    if collection:
        findings[DRAWS] = outcome.draws_collection(collection, advice)
        if parts.get(NEW_CAPTIONS) and (by_heart or not advice.own_clip):
            findings[GENERALISES] = outcome.generalises(parts, parts[NEW_CAPTIONS], advice)
        # Blobs lie near to every image, and noise to none, so only likenesses can be told from copies.
        elif "novelty" in collection and findings[DRAWS].level in ("fair", "good"):
            findings[GENERALISES] = outcome.invents(collection)
    for name in parts:
        if found := list(_findings(name, parts, advice, by_heart)):
            findings[part_title(name)] = worst(found)
    # One that training stopped has no model, and so no scores.
    for name in advice.diverged:
        evidence = "Its training loss ended far above its best."
        findings[part_title(name)] = Finding("weak", "diverged", evidence, advice.lower_rate(name))
    return findings


def _findings(part: str, parts: Parts, advice: Advice, by_heart: bool) -> Iterator[Finding]:
    """With `by_heart`, stages answer for the training images. What they miss of others is one outcome."""
    scores, collection, number = parts[part], parts.get(COLLECTION, {}), unet_number(part)
    if not (number or part in (CLIP, PRIOR, VQGAN, PIPELINE, FORGETTING)):
        return
    if share := scores.get("non_finite"):
        evidence = f"{share:.0%} of its output holds infinities or NaN."
        remedy = "" if part == PIPELINE else advice.lower_rate(part)
        yield Finding("weak", "gives non-finite values", evidence, remedy)
    if part == CLIP:
        yield from stages.clip(scores, advice, by_heart)
    elif part == PRIOR and by_heart:
        yield stages.prior_by_heart(collection, advice)
    elif part == PRIOR:
        yield from stages.prior(scores, advice)
    elif part == VQGAN:  # It is judged like a Unet, by its reconstructions of the real images.
        yield from stages.unet(scores, "latents", advice.improve(part))
    elif part == FORGETTING:
        yield stages.forgetting(scores)
    elif number == 1 and by_heart:
        yield from stages.unet_by_heart(scores, collection, advice)
    elif number == 1:
        yield from stages.unet(scores, "embedding", advice.improve(part))
        yield from stages.unet_texture(collection, advice)
    elif number:
        yield from stages.unet(scores, "low-resolution image", advice.improve(part, by_heart))
    elif not by_heart:
        yield from stages.follows_captions(scores, "A generated image is", "")


def summary(findings: dict[str, Finding]) -> tuple[Level, str]:
    """What the model does, and the part to work on, with its remedy.

    Of equally bad parts it names the costliest, or else the first, because the later ones build on it. After
    fine-tuning it goes on to say what was kept, which the new data's images cannot show.
    """
    parts = {title: finding for title, finding in findings.items() if title not in OUTCOMES}
    if not parts:
        return "unclear", "There is nothing to judge yet."
    tuning = parts.get(part_title(FORGETTING))
    tuning_first = sorted(parts.items(), key=lambda item: item[1] is not tuning)
    title, part = min(tuning_first, key=lambda item: item[1].rank)
    subject = _IN_A_SENTENCE.get(title, title)
    sentences = [
        _outcomes(findings.get(DRAWS), findings.get(GENERALISES)),
        {
            "weak": f"The weak link is {subject}: it {part.verdict}.",
            "unclear": f"No stage is clearly weak, but {subject} {part.verdict}.",
            "fair": f"The most is to be gained in {subject}, which {part.verdict}.",
            "good": "" if DRAWS in findings else "These checks found no fault in any stage.",
        }[part.level],
    ]
    if tuning:
        sentences += [tuning.evidence, tuning.remedy]
    if part is not tuning:
        sentences.append(part.remedy)
    level = worst([part, findings.get(DRAWS, part)]).level
    # To draw its collection may be all that a model is for.
    if level == "good" and (further := findings.get(GENERALISES)) and further.level in ("weak", "fair"):
        level = "fair"
        sentences.append(further.remedy)
    return level, " ".join(filter(None, sentences))


def _outcomes(draws: Finding | None, further: Finding | None) -> str:
    if draws is None:
        return ""
    if further is None or "unclear" in (draws.level, further.level):
        return f"The model {draws.verdict}."
    link = "and" if (draws.level == "weak") == (further.level == "weak") else "but"
    return f"The model {draws.verdict}, {link} it {further.verdict}."
