"""Scoring the demo's run: a rule reads colour, shape and place from the pixels of generated images."""

import random
from pathlib import Path

import torch

from dalle2_data import Source
from dalle2_data.shapes.scenes import SEEN_PROMPTS, UNSEEN_PROMPTS
from dalle2_data.shapes.scoring import score
from diffusion_core.files import atomic_path, write_json

from ..pipeline.dalle2 import DALLE2
from ..pipeline.images import image_grid

FORMAT_VERSION = 1
_UNSEEN_REPEATS = 4
_SHOWN_SEEN, _SHOWN_UNSEEN, _COLUMNS = 16, 8, 8


def score_run(run: Path, data: Source, model: DALLE2) -> dict[str, float]:
    """Generate an image for every prompt. Writes `scores.json`, and `grid.png` with some of them."""
    generator, chooser = torch.Generator().manual_seed(0), random.Random(0)
    seen = chooser.sample(SEEN_PROMPTS, len(SEEN_PROMPTS))
    unseen = chooser.sample(UNSEEN_PROMPTS, len(UNSEEN_PROMPTS)) * _UNSEEN_REPEATS
    images = model(seen + unseen, generator=generator, max_batch_size=64, progress=False).cpu()
    of_seen, of_unseen = images[: len(seen)], images[len(seen) :]
    real = next(data.scan(500, image_size=images.shape[-1]))
    assert real.images is not None and real.captions is not None
    trials = {
        "seen": (of_seen, seen),
        "unseen": (of_unseen, unseen),
        "training": (real.images, real.captions),
        "shuffled": (of_seen, chooser.sample(seen, len(seen))),
    }
    scores = {name: round(score(*trial).float().mean().item(), 4) for name, trial in trials.items()}
    write_json(run / "scores.json", scores | {"format_version": FORMAT_VERSION})

    captions = seen[:_SHOWN_SEEN] + [f"{prompt} (never trained on)" for prompt in unseen[:_SHOWN_UNSEEN]]
    shown = torch.cat((of_seen[:_SHOWN_SEEN], of_unseen[:_SHOWN_UNSEEN]))
    with atomic_path(run / "grid.png") as draft:
        image_grid(shown, captions, _COLUMNS).save(draft)
    return scores
