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
}

# In the order of the tables. A metric that is not listed, such as an FID, already has its full name.
METRICS = {
    "kept": "Share of their match that the old prompts keep",
    "match": "Match rate among captions",
    "picture_match": "Match rate among the real images",
    "training_match": "Match rate on training data",
    "real_match": "Match rate of the real images",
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
}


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
    if re.search(r"match$|^kept|_recall_at_|^gain_over_text|^variety|^non_finite", metric):
        return f"{value:.1%}" + ("" if error is None else f" ± {100 * error:.1f}")
    if "similarity" in metric:
        return f"{value:.3f}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
