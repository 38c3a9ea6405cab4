"""The CLIP stage. A run trains a CLIP of its own unless it is given a pretrained one."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import model_validator
from typing_extensions import Self

import dalle2_clip_adapters
from dalle2_clip_adapters.trainable.config import CLIPConfig

from ..layout import CLIP
from .spec import Footprint, Recipe, RunOptions, Settings, Situation, StageSpec, Training

if TYPE_CHECKING:
    from dalle2_data import Batch

    from ..evaluation.validation import HeldOut
    from .session import Session


class ClipStage(StageSpec):
    """The CLIP, either `pretrained` or a `model`. Absent without captions, or with stored embeddings."""

    name = CLIP
    needs = "A CLIP trains on images with captions, and not with --clip or --from."

    pretrained: str | None = None
    """A name, Hub id or folder to load the CLIP from, which skips its training."""
    model: CLIPConfig | None = None
    """The CLIP to train."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.pretrained is None) == (self.model is None):
            raise ValueError("give either pretrained (--clip) or model")
        return self

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        if not situation.trains_clip:
            preset[CLIP] = {} if situation.has_clip else None

    @property
    def trainings(self) -> dict[str, Training]:
        return super().trainings if self.model else {}

    @property
    def inputs(self) -> set[str]:
        return {"images", "captions"} if self.model else set()

    def check(self, config: RunOptions, classes: Sequence[type]) -> Any:
        return self.model and dalle2_clip_adapters.CLIP.from_config(self.model)

    def footprint(self, stage: str, model: Any) -> Footprint:
        patch = model.config.visual_patch_size if model.config.visual_type == "vit" else 1
        return Footprint(model, model.image_size**2, (model.image_size // patch) ** 2)

    def recipe(self, stage: str, session: "Session") -> Recipe:
        from dalle2_clip_adapters.tokenizer import unpadded

        from ..trainers import ClipTrainer
        from .session import text_of, tokenizing

        clip = session.build(dalle2_clip_adapters.CLIP, self.model)

        def inputs_of(batch: "Batch") -> dict[str, Any]:
            text: Any = text_of(batch)
            if session.runtime.compiles and batch.tokens is None:
                text = clip.tokenize(text)  # The compiler treats strings as constants.
            elif not session.runtime.compiles and batch.tokens is not None:
                text = text[:, : int(unpadded(text).sum(1).max())]  # On a GPU, finding the end would wait.
            return {"text": text, "images": batch.images, "return_loss": True}

        return Recipe(
            trainer=ClipTrainer(clip, setup=session.setup(stage)),
            reading={"image_size": clip.image_size, "channels": clip.image_channels},
            inputs_of=inputs_of,
            validate=validate_clip,
            save=clip.save_pretrained,
            training_reading=tokenizing(clip, session.config.data.workers),
        )

    def shortfall(self, scores: Mapping[str, float]) -> float:
        """The share of images that lie nearer to another caption than to their own."""
        return 1 - scores.get("image_to_text_recall_at_1", 1)


def validate_clip(held_out: "HeldOut", clip: Any) -> dict[str, float]:
    """The loss, the retrieval recall and the match rate."""

    def embed(clip: Any, batch: "Batch", inputs: dict[str, Any]) -> dict[str, Any]:
        image, text = clip.embed_image(inputs["images"]), clip.embed_text(inputs["text"])
        return {"image_embed": image.image_embed, "text_embed": text.text_embed}

    loss, pairs, _ = held_out.embedded(clip, embed)
    return (loss | pairs.retrieval() | pairs.match(pairs.image_embed)) if pairs else {}


SPEC = ClipStage
