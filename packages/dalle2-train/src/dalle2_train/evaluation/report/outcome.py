"""The two questions that come first: does the model draw its collection, and does it generalise?"""

from collections.abc import Iterator

from ..record import PIPELINE, Parts, Scores
from .advice import MORE_IMAGES, Advice
from .findings import Finding, Level, bounds, graded, level_of, worst


def recognition_level(scores: Scores, prefix: str = "") -> Level:
    return level_of(scores, f"{prefix}recognisable", weak=0.7, good=0.9)


def recognition_evidence(scores: Scores, prefix: str = "") -> str:
    return (
        f"{scores[f'{prefix}recognisable']:.0%} of its images are recognisable. They lie "
        f"{scores[f'{prefix}distance']:.2f} times as far from the real image as the mean image does, and "
        f"{scores[f'{prefix}nearest_is_right']:.0%} are nearest to the right one of 100."
    )


def learns_by_heart(scores: Scores, advice: Advice) -> bool:
    """Whether to hold the run to its training images, pixel by pixel."""
    return "recognisable" in scores and (not advice.varies or recognition_level(scores) == "good")


def draws_collection(scores: Scores, advice: Advice) -> Finding:
    if not learns_by_heart(scores, advice):
        unclear = Finding(
            "unclear", "cannot be compared with your collection", "That takes more or larger images."
        )
        return worst([*_resembles(scores), *_agrees(scores)] or [unclear])
    few = scores["recognisable"] < 0.25
    return graded(
        recognition_level(scores),
        f"For {scores['pictures']:.0f} training captions, {recognition_evidence(scores)}",
        advice.collection,
        weak="does not draw your collection" if few else "draws only part of your collection",
        fair="draws most of your collection",
        good="draws your collection",
    )


def texture(scores: Scores, prefix: str = "") -> tuple[Level, str]:
    """The level, and the evidence."""
    name = f"{prefix}texture_distance"
    # Real images score up to about one standard error.
    return level_of(scores, name, weak=0.5, good=min(0.2 + scores[f"{name}_error"], 0.4)), (
        f"Their texture distance from your images is {scores[name]:.2f}: real images have 0, and real "
        "images that are blurred to blobs have 1."
    )


def _resembles(scores: Scores) -> Iterator[Finding]:
    if "texture_distance" not in scores:
        return
    level, evidence = texture(scores)
    but = ""
    if "recognisable" in scores:
        but = " (but not the images themselves)"
        evidence += (
            f" Only {scores['recognisable']:.0%} are recognisable as their caption's image, which is no "
            "fault after fine-tuning or with augmentation."
        )
    yield graded(
        level,
        f"It drew {scores['pictures']:.0f} images. {evidence}",
        "",
        weak="draws images that are unlike your collection",
        fair="draws rough likenesses of your collection",
        good=f"draws images like your collection{but}",
    )


def _agrees(scores: Scores) -> Iterator[Finding]:
    # In photographs, the nearest pixels say too little of the subject.
    if "neighbour_agrees" in scores and bounds(scores, "real_neighbour_agrees")[0] > 0.5:
        real = scores["real_neighbour_agrees"]
        yield graded(
            level_of(scores, "neighbour_agrees", weak=0.6 * real, good=0.85 * real),
            f"The nearest training image has the prompt as its caption for {scores['neighbour_agrees']:.0%} "
            f"of the generated images, and for {real:.0%} of the real ones.",
            "",
            weak="does not draw what your captions say",
            fair="often strays from your captions",
            good="draws what your captions say",
        )


def generalises(parts: Parts, scores: Scores, advice: Advice) -> Finding:
    """For held-out captions, where each caption names one image."""
    share = scores["recognisable"]
    evidence = f"For {scores['pictures']:.0f} held-out captions, {recognition_evidence(scores)}"
    if scores["new_words"]:
        evidence += f" {scores['new_words']:.0%} of these captions have a word that no training caption has."
        if "known_words_recognisable" in scores:
            evidence += f" Of the others' images, {scores['known_words_recognisable']:.0%} are recognisable."
    verdicts = {"weak": "does not generalise to new captions", "fair": "generalises to some new captions"}
    level = level_of(scores, "recognisable", weak=0.25, good=0.8)
    # A caption does not fix a photograph's pixels. A CLIP that has not seen this data can judge its subject.
    if level != "good" and not advice.own_clip and "first_of_100" in (judged := parts.get(PIPELINE, {})):
        real, first = judged["real_first_of_100"], judged["first_of_100"]
        if first > share and bounds(judged, "real_first_of_100")[0] > 0.25:
            level = level_of(judged, "first_of_100", weak=0.25 * real, good=0.8 * real)
            evidence = (
                f"The pretrained CLIP picks the right one of the held-out captions for {first:.0%} of the "
                f"generated images, and for {real:.0%} of the real ones."
            )
    return graded(level, evidence, advice.new_captions, **verdicts, good="generalises to new captions")


def invents(scores: Scores) -> Finding:
    """Where many images share a caption, to generalise is to draw further ones."""
    return graded(
        level_of(scores, "novelty", weak=0.5, good=0.7),
        f"A generated image lies {scores['novelty']:.2f} times as far from the nearest of "
        f"{scores['searched']:,.0f} training images as a real one lies from the nearest other.",
        MORE_IMAGES,
        weak="copies its training images",
        fair="stays close to its training images",
        good="does not copy its training images",
    )
