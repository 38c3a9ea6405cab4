"""The findings about each stage. docs/evaluation.md gives the reasons for the thresholds."""

from collections.abc import Iterator
from dataclasses import replace

from ...layout import CLIP, PRIOR, unet_stage
from ..record import Scores
from .advice import MORE_IMAGES, PRESERVE, Advice
from .findings import Finding, Level, bounds, graded, level_of
from .outcome import recognition_evidence, recognition_level, texture

CHANCE = 0.5
FEWEST_IMAGES = 4
_WIDE = 0.15  # Bounds that lie closer together than this settle that a score near the threshold is not good.
_ONE_CAPTION = Finding("unclear", "cannot be judged", "That takes at least two different captions.")


def _match_level(scores: Scores, name: str, weak_below: float, good_from: float) -> Level:
    low, high = bounds(scores, name)
    if high < weak_below:
        return "weak"
    if low <= CHANCE or (scores[name] < weak_below and high - low > _WIDE):
        return "unclear"
    return "good" if scores[name] >= good_from else "fair"


def clip(scores: Scores, advice: Advice, by_heart: bool) -> Iterator[Finding]:
    """To draw its collection, a run needs a CLIP that knows the training images, and no others."""
    name = "training_match" if by_heart and "training_match" in scores else "match"
    if name not in scores:
        yield _ONE_CAPTION
        return
    level = _match_level(scores, name, weak_below=0.8, good_from=0.95)
    evidence = (
        f"A {'real' if name == 'match' else 'training'} image is nearer to its own caption than to another "
        f"{scores[name]:.0%} of the time; chance is 50%."
    )
    if "training_match" in scores and bounds(scores, "training_match")[0] > bounds(scores, name)[1] + 0.1:
        yield Finding(
            "fair" if level == "good" else level,
            "knows its training images far better than new ones",
            f"{evidence} On training images it is {scores['training_match']:.0%}.",
            MORE_IMAGES,
        )
    yield graded(
        level,
        evidence,
        advice.improve(CLIP, by_heart),
        weak="hardly tells which caption belongs to an image",
        fair="confuses some captions",
        good="matches images with their captions",
    )


def follows_captions(scores: Scores, what: str, remedy: str) -> Iterator[Finding]:
    """Compares with the real images, since the CLIP can see no more in generated ones than in those."""
    if "match" not in scores or "real_match" not in scores:
        yield _ONE_CAPTION
        return
    lead = scores["real_match"] - CHANCE
    evidence = (
        f"{what} nearer to its own caption than to another {scores['match']:.0%} of the time; for real "
        f"images it is {scores['real_match']:.0%}, and chance is 50%."
    )
    if bounds(scores, "real_match")[0] < 0.6:
        yield Finding("unclear", "cannot be judged until CLIP clearly matches the real images", evidence)
        return
    levels = [_match_level(scores, "match", weak_below=CHANCE + 0.5 * lead, good_from=CHANCE + 0.9 * lead)]
    if real := scores.get("real_first_of_100"):
        evidence += (
            f" Its own caption comes first {scores['first_of_100']:.0%} of the time, and theirs {real:.0%}."
        )
        if (high := bounds(scores, "first_of_100")[1]) < 0.8 * real:
            levels.append("weak" if high < 0.5 * real else "fair")
    for level in levels:
        verdicts = "largely ignores the caption", "loses some of the caption", "follows the caption"
        yield graded(level, evidence, remedy, *verdicts)


def forgetting(scores: Scores) -> Finding:
    if "kept" not in scores or bounds(scores, "base_match")[0] < 0.6:
        evidence = (
            "The CLIP cannot tell what was forgotten, so compare the old prompts' images in the report."
        )
        return Finding("unclear", "cannot be judged", evidence)
    kept = scores["kept"]
    evidence = f"The base's prompts keep {min(max(kept, 0), 1):.0%} of their match with their images."
    if bounds(scores, "kept")[1] < 0.75:
        return Finding("weak", "has made the model forget its old prompts", evidence, PRESERVE)
    if kept < 0.9:
        return Finding("fair", "has changed what some old prompts draw", evidence, PRESERVE)
    return Finding("good", "has kept the old prompts", evidence)


def prior(scores: Scores, advice: Advice) -> Iterator[Finding]:
    """On held-out captions."""
    remedy = advice.improve(PRIOR)
    if "gain_over_text" in scores and bounds(scores, "gain_over_text")[1] < 0.05:
        evidence = (
            f"Its embeddings have a cosine of {scores['similarity_to_image']:.2f} to the true image's, and "
            f"the text's own has {scores['baseline_similarity']:.2f}. Allowing for their variety, the "
            f"gain is {scores['gain_over_text']:.0%}."
        )
        yield Finding("weak", "is no better than the text baseline", evidence, remedy)
    yield from follows_captions(scores, "An embedding that it samples is", remedy)
    if scores.get("variety", 1) < 0.4:
        evidence = (
            f"Two samples for one caption differ {scores['variety']:.0%} as much as a sample and the truth."
        )
        yield Finding("fair", "gives nearly the same embedding for a caption every time", evidence, remedy)


def prior_by_heart(collection: Scores, advice: Advice) -> Finding:
    """What is lost where the prior's embedding takes the place of the real one."""
    drawn, ceiling = collection["recognisable"], collection["reconstruction_recognisable"]
    evidence = (
        f"{drawn:.0%} of the images are recognisable from its embeddings, and {ceiling:.0%} from real ones."
    )
    level = level_of(collection, "lost_by_prior", weak=0.3, good=0.1)
    if "prior_distance" in collection:
        share = collection["prior_distance"]
        evidence += (
            f" Its embeddings lie {share:.2f} times as far from the real one as the mean embedding does."
        )
        # A Unet that draws little has little to lose, and would hide a poor prior.
        if recognition_level(collection, "reconstruction_") == "weak" and level in ("good", "unclear"):
            level = level_of(collection, "prior_distance", weak=0.7, good=0.4)
    finding = graded(
        _with_blame(level, collection, ceiling - drawn),
        evidence,
        advice.improve(PRIOR, by_heart=True),
        weak="has not learned which image a training caption means",
        fair="has learned the training captions only roughly",
        good="knows which image a training caption means",
    )
    return replace(finding, cost=ceiling - drawn)


def unet_by_heart(scores: Scores, collection: Scores, advice: Advice) -> Iterator[Finding]:
    """Given the real embeddings, the first Unet cannot be blamed for the prior."""
    cost, remedy = 1 - collection["reconstruction_recognisable"], advice.improve(unet_stage(1), by_heart=True)
    yield from (finding for finding in roughness(scores, remedy) if finding.level == "weak")
    finding = graded(
        _with_blame(recognition_level(collection, "reconstruction_"), collection, cost),
        f"Given training images' embeddings, {recognition_evidence(collection, 'reconstruction_')}",
        remedy,
        weak="draws many training images poorly, even from their real embeddings",
        fair="draws some training images poorly, even from their real embeddings",
        good="draws the training images from their embeddings",
    )
    yield replace(finding, cost=cost)


def _with_blame(level: Level, collection: Scores, cost: float) -> Level:
    """Two small losses can add up to a fault. The stage that loses more then answers for it."""
    is_at_fault = (
        recognition_level(collection) in ("weak", "fair") and 2 * cost >= 1 - collection["recognisable"]
    )
    return "fair" if is_at_fault and level != "weak" else level


def unet_texture(collection: Scores, advice: Advice) -> Iterator[Finding]:
    if "texture_distance" in collection:
        given = " from real embeddings" if "reconstruction_texture_distance" in collection else ""
        level, evidence = texture(collection, "reconstruction_" if given else "")
        yield graded(
            level,
            f"It drew {collection['pictures']:.0f} images{given}. {evidence}",
            advice.improve(unet_stage(1)),
            weak="draws shapes that are unlike those of your images",
            fair="draws the shapes of your images only roughly",
            good="draws the shapes of your images",
        )


def unet(scores: Scores, condition: str, remedy: str) -> Iterator[Finding]:
    """On held-out images."""
    if scores["pictures"] < FEWEST_IMAGES or "real_roughness" not in scores:
        yield Finding("unclear", "cannot be judged", f"That takes at least {FEWEST_IMAGES} real images.")
        return
    yield from roughness(scores, remedy)
    if "picture_match" in scores:
        yield graded(
            _match_level(scores, "picture_match", weak_below=0.75, good_from=0.93),
            f"Given a real image's {condition}, its output is nearer to that image than to another "
            f"{scores['picture_match']:.0%} of the time; chance is 50%.",
            remedy,
            weak=f"largely ignores its {condition}",
            fair=f"follows its {condition} only loosely",
            good=f"follows its {condition}",
        )
    if scores.get("variety", 1) < 0.3:
        evidence = f"Its images differ from each other {scores['variety']:.0%} as much as real ones."
        yield Finding("weak", "generates nearly the same image every time", evidence, remedy)
    evidence = "Figures cannot tell whether they also make sense: look at the samples."
    yield Finding("good", "generates images with about the texture and variety of real ones", evidence)


def roughness(scores: Scores, remedy: str) -> Iterator[Finding]:
    (low, high), (real_low, real_high) = bounds(scores, "roughness"), bounds(scores, "real_roughness")
    evidence = (
        f"Neighbouring pixels differ by {scores['roughness']:.3f} on average, and by "
        f"{scores['real_roughness']:.3f} in the real images."
    )
    # The added floors spare flat artwork, where a trace of grain is already many times the real roughness.
    if low > 1.5 * real_high + 0.04:
        yield Finding("weak", "generates noise", evidence, remedy)
    elif low > 1.3 * real_high + 0.01:
        yield Finding("fair", "generates grainy images", evidence, remedy)
    elif high < 0.25 * real_low:
        yield Finding("weak", "generates nearly blank images", evidence, remedy)
    elif high < 0.6 * real_low:
        yield Finding("fair", "generates blurred images", evidence, remedy)
