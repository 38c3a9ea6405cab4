"""Which stage is weak, in plain words. docs/evaluation.md gives the reasons for the thresholds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ...layout import CLIP, PRIOR, VQGAN, unet_number
from ..record import FORGETTING, Parts, Scores
from .names import part_title

Level = Literal["weak", "unclear", "fair", "good"]
LEVELS: tuple[Level, ...] = ("weak", "unclear", "fair", "good")

CHANCE = 0.5
STANDARD_ERRORS = 1.65  # A one-sided bound of 95%.
FEWEST_IMAGES = 4
TRAIN_LONGER = "Unless it is overfitting, train it longer with more --minutes or --steps."
NEW_VQGAN = "Training its Unet longer cannot fix that. Start a new run with a larger vqgan.train.share."
PRESERVE = (
    "To keep more, fine-tune into a new folder without --no-preserve, and if need be with "
    "--set tuning.ratio=3 and more --minutes."
)
_IN_A_SENTENCE = {
    "Prior": "the prior",
    "VQGAN": "the VQGAN",
    part_title("pipeline"): "the whole pipeline",
    part_title(FORGETTING): "the fine-tuning",
}


@dataclass(frozen=True)
class Finding:
    level: Level
    verdict: str
    """A predicate, such as "ignores its embedding"."""
    evidence: str
    remedy: str = ""


_ONE_CAPTION = Finding("unclear", "cannot be judged", "That takes at least two different captions.")


def diagnose(parts: Parts) -> dict[str, Finding]:
    """The worst finding of each part, by its title and in the order that a prompt passes through them."""
    return {
        part_title(name): min(_findings(name, scores), key=lambda finding: LEVELS.index(finding.level))
        for name, scores in parts.items()
        if name in (CLIP, PRIOR, VQGAN, "pipeline", FORGETTING) or unet_number(name)
    }


def _findings(part: str, scores: Scores) -> Iterator[Finding]:
    if share := scores.get("non_finite"):
        evidence = f"{share:.0%} of its output holds infinities or NaN."
        remedy = "Train anew in fp32, or with a lower learning rate."
        yield Finding("weak", "gives non-finite values", evidence, remedy)
    if part == CLIP:
        yield from _clip(scores)
    elif part == PRIOR:
        yield from _prior(scores)
    elif part == VQGAN:  # It is judged like a Unet, by its reconstructions of the real images.
        for finding in _unet(scores, "latents"):
            yield replace(finding, remedy=NEW_VQGAN) if finding.level in ("weak", "fair") else finding
    elif part == FORGETTING:
        yield _forgetting(scores)
    elif number := unet_number(part):
        yield from _unet(scores, "embedding" if number == 1 else "low-resolution image")
    else:
        remedy = "Improve the stages before it, or raise --guidance."
        yield _follows_captions(scores, "A generated image is", remedy)


def summary(findings: dict[str, Finding]) -> tuple[Level, str]:
    """One sentence. Of equally bad parts it names the first, because the later ones build on it.

    After fine-tuning it goes on to say what was kept, which the new data's images cannot show.
    """
    if not findings:
        return "unclear", "There is nothing to judge yet."
    tuning_first = sorted(findings.items(), key=lambda item: item[0] != part_title(FORGETTING))
    title, worst = min(tuning_first, key=lambda item: LEVELS.index(item[1].level))
    subject = _IN_A_SENTENCE.get(title, title)
    sentence = {
        "weak": f"The weak link is {subject}: it {worst.verdict}.",
        "unclear": f"No stage is clearly weak, but {subject} {worst.verdict}.",
        "fair": f"Every stage works. The most is to be gained in {subject}, which {worst.verdict}.",
        "good": "Every stage does its job.",
    }[worst.level]
    if tuning := findings.get(part_title(FORGETTING)):
        sentence = f"{sentence} {tuning.evidence} {tuning.remedy}".rstrip()
    return worst.level, sentence


def _bounds(scores: Scores, name: str) -> tuple[float, float]:
    margin = STANDARD_ERRORS * scores.get(f"{name}_error", float("inf"))
    return scores[name] - margin, scores[name] + margin


def _match_level(scores: Scores, name: str, weak_below: float, good_from: float) -> Level:
    low, high = _bounds(scores, name)
    if high < weak_below:
        return "weak"
    if scores[name] < weak_below or low <= CHANCE:
        return "unclear"
    return "good" if scores[name] >= good_from else "fair"


def _graded(level: Level, evidence: str, weak: tuple[str, str], fair: tuple[str, str], good: str) -> Finding:
    """`weak` and `fair` are a verdict and its remedy."""
    unclear = "cannot be judged on so few samples", "More images would settle it."
    verdict, remedy = {"weak": weak, "unclear": unclear, "fair": fair, "good": (good, "")}[level]
    return Finding(level, verdict, evidence, remedy)


def _clip(scores: Scores) -> Iterator[Finding]:
    if "match" not in scores:
        yield _ONE_CAPTION
        return
    level = _match_level(scores, "match", weak_below=0.8, good_from=0.95)
    evidence = (
        f"A real image is nearer to its own caption than to another {scores['match']:.0%} of the time; "
        "chance is 50%."
    )
    at_best = _bounds(scores, "match")[1]
    if "training_match" in scores and _bounds(scores, "training_match")[0] > at_best + 0.1:
        yield Finding(
            "fair" if level == "good" else level,
            "knows its training images far better than new ones",
            f"{evidence} On training images it is {scores['training_match']:.0%}.",
            "More time will not help. Add images, or start a new run on a pretrained CLIP with --clip.",
        )
    new_run = (
        "Start a new run: on more images, on a pretrained CLIP with --clip or, unless it is overfitting, "
        "with more time."
    )
    yield _graded(
        level,
        evidence,
        weak=("hardly tells which caption belongs to an image", new_run),
        fair=("confuses some captions", f"{new_run} Or write captions that tell the images apart."),
        good="matches images with their captions",
    )


def _follows_captions(scores: Scores, what: str, remedy: str) -> Finding:
    """Compares the match rate with that of the real images, since the CLIP can see no more than that."""
    if "match" not in scores or "real_match" not in scores:
        return _ONE_CAPTION
    lead = scores["real_match"] - CHANCE
    evidence = (
        f"{what} nearer to its own caption than to another {scores['match']:.0%} of the time; for real "
        f"images it is {scores['real_match']:.0%}, and chance is 50%."
    )
    if _bounds(scores, "real_match")[0] < 0.6:
        return Finding("unclear", "cannot be judged until CLIP clearly matches the real images", evidence)
    return _graded(
        _match_level(scores, "match", weak_below=CHANCE + 0.5 * lead, good_from=CHANCE + 0.9 * lead),
        evidence,
        weak=("largely ignores the caption", remedy),
        fair=("loses some of the caption", remedy),
        good="follows the caption",
    )


def _forgetting(scores: Scores) -> Finding:
    if "kept" not in scores or _bounds(scores, "base_match")[0] < 0.6:
        evidence = (
            "The CLIP cannot tell what was forgotten, so compare the old prompts' images in the report."
        )
        return Finding("unclear", "cannot be judged", evidence)
    kept = scores["kept"]
    evidence = f"The base's prompts keep {min(max(kept, 0), 1):.0%} of their match with their images."
    if _bounds(scores, "kept")[1] < 0.75:
        return Finding("weak", "has made the model forget its old prompts", evidence, PRESERVE)
    if kept < 0.9:
        return Finding("fair", "has changed what some old prompts draw", evidence, PRESERVE)
    return Finding("good", "has kept the old prompts", evidence)


def _prior(scores: Scores) -> Iterator[Finding]:
    if "gain_over_text" in scores and _bounds(scores, "gain_over_text")[1] < 0.05:
        evidence = (
            f"Its embeddings have a cosine of {scores['similarity_to_image']:.2f} to the true image's, and "
            f"the text's own has {scores['baseline_similarity']:.2f}. Allowing for their variety, the "
            f"gain is {scores['gain_over_text']:.0%}."
        )
        yield Finding("weak", "is no better than the text baseline", evidence, TRAIN_LONGER)
    yield _follows_captions(scores, "An embedding that it samples is", TRAIN_LONGER)
    if scores.get("variety", 1) < 0.4:
        evidence = (
            f"Two samples for one caption differ {scores['variety']:.0%} as much as a sample and the truth."
        )
        remedy = "If it is overfitting, add images. If not, sample the prior with more steps."
        yield Finding("fair", "gives nearly the same embedding for a caption every time", evidence, remedy)


def _unet(scores: Scores, condition: str) -> Iterator[Finding]:
    if scores["pictures"] < FEWEST_IMAGES or "real_roughness" not in scores:
        yield Finding("unclear", "cannot be judged", f"That takes at least {FEWEST_IMAGES} real images.")
        return
    yield from _texture(scores)
    if "picture_match" in scores:
        evidence = (
            f"Given a real image's {condition}, its output is nearer to that image than to another "
            f"{scores['picture_match']:.0%} of the time; chance is 50%."
        )
        yield _graded(
            _match_level(scores, "picture_match", weak_below=0.75, good_from=0.93),
            evidence,
            weak=(f"largely ignores its {condition}", TRAIN_LONGER),
            fair=(f"follows its {condition} only loosely", f"{TRAIN_LONGER} Or raise --guidance."),
            good=f"follows its {condition}",
        )
    if scores.get("variety", 1) < 0.3:
        evidence = f"Its images differ from each other {scores['variety']:.0%} as much as real ones."
        yield Finding("weak", "generates nearly the same image every time", evidence, TRAIN_LONGER)
    evidence = "Figures cannot tell whether they also make sense: look at the samples."
    yield Finding("good", "generates images with about the texture and variety of real ones", evidence)


def _texture(scores: Scores) -> Iterator[Finding]:
    (low, high), (real_low, real_high) = _bounds(scores, "roughness"), _bounds(scores, "real_roughness")
    evidence = (
        f"Neighbouring pixels differ by {scores['roughness']:.3f} on average, and by "
        f"{scores['real_roughness']:.3f} in the real images."
    )
    # The added floors spare flat artwork, where a trace of grain is already many times the real roughness.
    if low > 1.5 * real_high + 0.04:
        yield Finding("weak", "generates noise", evidence, TRAIN_LONGER)
    elif low > 1.3 * real_high + 0.01:
        yield Finding("fair", "generates grainy images", evidence, f"{TRAIN_LONGER} Or lower --guidance.")
    elif high < 0.25 * real_low:
        yield Finding("weak", "generates nearly blank images", evidence, TRAIN_LONGER)
    elif high < 0.6 * real_low:
        yield Finding("fair", "generates blurred images", evidence, TRAIN_LONGER)
