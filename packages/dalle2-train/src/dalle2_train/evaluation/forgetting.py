"""What a fine-tuned model has kept: the base's prompts are generated again, from the same noise."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dalle2_data import Batch

from ..engine.runtime import Runtime
from ..pipeline.dalle2 import DALLE2
from .base_samples import draw_samples, read_samples, samples_file
from .batches import compared
from .metrics import cosines, estimate, numbered, paired_cosines
from .record import BeforeAndAfter, Scores, write_images

MOST_SHOWN = 24


@dataclass(frozen=True)
class Forgetting:
    before: Batch
    after: Batch

    @classmethod
    def of(cls, run: Path, pipeline: DALLE2, batch_size: int, runtime: Runtime) -> "Forgetting | None":
        """`None` unless the run holds images of a base. Every process calls this."""
        if not (pipeline.prior and pipeline.clip and samples_file(run, "evaluation").exists()):
            return None
        before = read_samples(run, "evaluation")
        if not before.captions:
            return None
        return cls(before, draw_samples(pipeline, before.captions, "evaluation", batch_size, runtime))

    def scores(self, new: Batch) -> Scores:
        """The rivals of a prompt are the other old prompts, and the captions of the `new` data."""
        before, after, new = self.before, self.after, compared(new)
        assert before.captions and before.text_embed is not None
        assert before.image_embed is not None and after.image_embed is not None
        prompts, texts = before.captions, before.text_embed
        if new.captions and new.text_embed is not None:
            prompts, texts = prompts + new.captions, torch.cat([texts, new.text_embed])
        scores = {"similarity_to_base": paired_cosines(before.image_embed, after.image_embed).mean().item()}
        return scores | kept_match(before.image_embed, after.image_embed, texts, numbered(prompts))

    def write(self, run: Path) -> list[BeforeAndAfter]:
        assert self.before.captions and self.before.images is not None and self.after.images is not None
        files = (write_images(run, images[:MOST_SHOWN]) for images in (self.before.images, self.after.images))
        rows = zip(self.before.captions, *files, strict=False)
        return [BeforeAndAfter(prompt=prompt, base=base, tuned=tuned) for prompt, base, tuned in rows]


def kept_match(before: Tensor, after: Tensor, texts: Tensor, labels: Tensor) -> Scores:
    """Both match rates, and the share of the base's lead over chance that is `kept`.

    Row i of `before` and `after` was generated from row i of `texts`. Equal texts have equal `labels`.
    """
    distinct = list({label: row for row, label in enumerate(labels.tolist())}.values())
    if len(distinct) < 2:
        return {}

    def leads(embed: Tensor) -> Tensor:
        similarity = cosines(embed, texts[distinct])
        own = similarity.take_along_dim(labels[: len(embed), None], dim=1)
        return (own - similarity).sign().sum(1) / (len(distinct) - 1) / 2

    old, now = leads(before), leads(after)
    scores = estimate("match", 0.5 + now, (0, 1)) | estimate("base_match", 0.5 + old, (0, 1))
    # The two share their noise, so the error of their difference is far below that of either.
    return scores | estimate("kept", 1 + (now - old) / old.mean()) if old.mean() > 0 else scores
