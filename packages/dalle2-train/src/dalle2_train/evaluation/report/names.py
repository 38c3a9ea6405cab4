"""What the report calls each part and metric."""

import re
from collections.abc import Mapping

from ...layout import unet_number

_PARTS = {
    "clip": "CLIP",
    "prior": "Prior",
    "vqgan": "VQGAN",
    "decoder": "Decoder",
    "pipeline": "Caption to image",
    "forgetting": "Fine-tuning",
    "collection": "Your collection",
    "new_captions": "Beyond your collection",
}

# In the order of the tables. A metric that is not listed, such as an FID, already has its full name.
METRICS = {
    "recognisable": "Recognisable images",
    "nearest_is_right": "Nearest to the right image of 100",
    "distance": "Distance to the real image (the mean image has 1)",
    "texture_distance": "Texture distance (real images have 0, blobs 1)",
    "known_words_recognisable": "Recognisable images, for captions of known words",
    "new_words": "Captions with a word that was not trained on",
    "reconstruction_recognisable": "From real embeddings: recognisable images",
    "reconstruction_nearest_is_right": "From real embeddings: nearest to the right image",
    "reconstruction_distance": "From real embeddings: distance to the real image",
    "reconstruction_texture_distance": "From real embeddings: texture distance",
    "lost_by_prior": "Recognisable images that the prior loses",
    "prior_distance": "The prior's distance to the real embedding (the mean has 1)",
    "neighbour_agrees": "Nearest training image has the same caption",
    "real_neighbour_agrees": "The same for real images",
    "novelty": "Distance to the nearest training image (real images have 1)",
    "kept": "Share of their match that the old prompts keep",
    "match": "Match rate among captions",
    "first_of_100": "Own caption comes first, of up to 100",
    "picture_match": "Match rate among the real images",
    "training_match": "Match rate on training data",
    "real_match": "Match rate of the real images",
    "real_first_of_100": "Own caption comes first for the real images",
    "base_match": "Match rate of the base",
    "similarity_to_base": "Cosine to the base's image from the same noise",
    "image_to_text_recall_at_1": "Recall at 1, image to caption",
    "image_to_text_recall_at_5": "Recall at 5, image to caption",
    "text_to_image_recall_at_1": "Recall at 1, caption to image",
    "text_to_image_recall_at_5": "Recall at 5, caption to image",
    "loss": "Loss",
    "similarity_to_image": "Cosine to the true image",
    "baseline_similarity": "Baseline: the text's cosine to the true image",
    "control_similarity": "Control: cosine to the true image, from unrelated captions",
    "similarity_to_text": "Cosine to the text",
    "similarity_to_unrelated_image": "Cosine to an unrelated image",
    "gain_over_text": "Gain over the text baseline",
    "variety": "Variety (100% is as real)",
    "roughness": "Roughness",
    "real_roughness": "Roughness of the real images",
    "non_finite": "Images with non-finite values",
    "clip_score": "CLIP score (this run's CLIP)",
    "real_clip_score": "CLIP score of the real images",
    "pictures": "Images generated",
    "searched": "Training images searched",
}
_SHARES = (
    r"(match|recognisable|is_right|agrees|of_100)$|_recall_at_"
    r"|^(kept|gain_over_text|variety|non_finite|new_words|lost_by_prior)"
)


def part_title(name: str) -> str:
    number = unet_number(name)
    return f"Unet {number}" if number else _PARTS.get(name, name)


def metric_title(name: str) -> str:
    stepped = re.fullmatch(r"(\w+)_in_(\d+)_steps", name)
    return f"{metric_title(stepped[1])}, in {stepped[2]} steps" if stepped else METRICS.get(name, name)


def figure(metric: str, scores: Mapping[str, float]) -> str:
    """A score with its standard error, if it has one."""
    if metric not in scores:
        return ""
    value, error = scores[metric], scores.get(f"{metric}_error")
    if re.search(_SHARES, metric):
        return f"{value:.1%}" + ("" if error is None else f" ± {100 * error:.1f}")
    if metric in METRICS and metric.endswith(("distance", "novelty")):
        return f"{value:.2f}" + ("" if error is None else f" ± {error:.2f}")
    if "similarity" in metric:
        return f"{value:.3f}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
