"""The finished parts of a run, and what each draws for a batch of held-out samples."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from dalle2_clip_adapters import load_clip
from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Batch
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config.decoder import per_unet
from dalle2_unet.images import resize
from dalle2_unet.stage import Stage
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.guidance import Guidance
from diffusion_core.weights import load_weights

from ... import layout
from ...engine.checkpoints.folder import CheckpointFolder
from ...pipeline.config import DALLE2Config, read_pipeline
from ..batches import generators
from ..images import draw_stage, embed_pictures


@dataclass(frozen=True)
class Models:
    """Any of the three may be absent. Methods take batches on the host, and return tensors on the device."""

    clip: ClipModel | None
    prior: DiffusionPrior | None
    decoder: Decoder | None
    drawing: DALLE2Config
    accelerator: Accelerator

    @classmethod
    def load(cls, run: Path, accelerator: Accelerator) -> "Models":
        if not layout.parts_in(run):
            raise CheckpointError(
                f"{run} holds no finished model. Repeat its training command to finish one."
            )
        clip = load_clip(run / layout.CLIP).to(accelerator.device) if layout.holds(run, layout.CLIP) else None

        def load(kind: Any, part: str) -> Any:
            if not layout.holds(run, part):
                return None
            return kind.from_pretrained(run / part, clip=clip).to(accelerator.device)

        prior, decoder = load(DiffusionPrior, layout.PRIOR), load(Decoder, layout.DECODER)
        return cls(clip, prior, decoder, read_pipeline(run), accelerator)

    def online(self, run: Path) -> tuple["Models", ClipModel | None]:
        """The prior and decoder with their last checkpoints' online weights, where they have any.

        They keep the averaged CLIP, whose embeddings they learned; the online one is returned beside them.
        """

        def restored(name: str, module: nn.Module) -> bool:
            checkpoint = CheckpointFolder(run / layout.CHECKPOINTS / name).newest_whole()
            if checkpoint is not None:
                load_weights(module, checkpoint.weights(ema=False), checkpoint.path)
            return checkpoint is not None

        clip, prior, decoder = copy.deepcopy((self.clip, self.prior, self.decoder))
        stages = decoder.stages if decoder else ()
        if not (clip and restored(layout.CLIP, clip)):
            clip = None
        if not (prior and restored(layout.PRIOR, prior)):
            prior = None
        if not all(restored(layout.unet_stage(each.plan.number), each) for each in stages):
            decoder = None
        return replace(self, prior=prior, decoder=decoder), clip

    @property
    def conditional(self) -> bool:
        return self.decoder is not None and not self.decoder.config.unconditional

    def embedded(self, batch: Batch) -> Batch:
        """With the embeddings that the data does not bring, and without the pictures."""
        image_embed, text_embed = batch.image_embed, batch.text_embed
        if self.clip and batch.images is not None:
            image_embed = embed_pictures(self.clip, batch.images)
        if self.clip and batch.captions:
            text_embed = self.clip.embed_text(batch.captions).text_embed.float().cpu()
        return replace(batch, images=None, image_embed=image_embed, text_embed=text_embed)

    def text_inputs(self, batch: Batch) -> dict[str, Any]:
        """The prior's keywords for the batch's texts."""
        assert self.prior and batch.text_embed is not None
        encodings = self._text_encodings(batch) if self.prior.config.reads_text_encodings else None
        return {"text_embed": batch.text_embed.to(self.prior.device), "text_encodings": encodings}

    def from_embeddings(self, batch: Batch) -> list[Tensor]:
        """What each Unet in turn draws, given the real pictures' embeddings."""
        return self._cascade(batch, batch.image_embed, "reconstruction")

    def from_captions(self, batch: Batch) -> Tensor:
        """What a user gets for the captions; or for nothing, from an unconditional decoder."""
        image_embed = None
        if self.prior:
            image_embed = self.prior.sample(
                **self.text_inputs(batch),
                num_samples_per_batch=self.drawing.prior_num_samples,
                cond_scale=self.drawing.prior_cond_scale,
                generator=generators(batch, ("prior", "caption")),
            )
        return self._cascade(batch, image_embed, "caption")[-1]

    def draw(
        self, stage: Stage, batch: Batch, image_embed: Tensor | None, lowres: Tensor | None, purpose: str
    ) -> Tensor:
        assert self.decoder
        device, number = self.decoder.device, stage.plan.number
        scale = per_unet("cond_scale", self.drawing.cond_scale, len(self.stages))[number - 1]
        options: dict[str, Any] = {"guidance": Guidance(scale, self.drawing.guidance_rescale)}
        if stage.unet.config.cond_on_image_embeds and image_embed is not None:
            options["image_embed"] = image_embed.to(device)
        if stage.unet.config.cond_on_text_encodings:
            options["text_encodings"] = self._text_encodings(batch)
        lowres = None if lowres is None else lowres.to(device)
        with self.accelerator.autocast():
            return draw_stage(stage, generators(batch, (purpose, number)), lowres, **options)

    @property
    def stages(self) -> Sequence[Stage]:
        return list(self.decoder.stages) if self.decoder else []

    @property
    def latent_stage(self) -> Stage | None:
        """The first that draws in an autoencoder's latents."""
        return next((stage for stage in self.stages if stage.vae), None)

    def autoencoded(self, stage: Stage, batch: Batch) -> Tensor:
        """The real pictures after the stage's autoencoder: the best that its Unet could draw."""
        assert stage.vae and batch.images is not None
        real = resize(batch.images.to(stage.vae.device), stage.plan.size)
        return stage.vae.decode(stage.vae.encode(real)).float()

    def _cascade(self, batch: Batch, image_embed: Tensor | None, purpose: str) -> list[Tensor]:
        pictures: list[Tensor] = []
        for stage in self.stages:
            pictures.append(self.draw(stage, batch, image_embed, pictures[-1] if pictures else None, purpose))
        return pictures

    def _text_encodings(self, batch: Batch) -> Tensor:
        if self.clip and batch.captions:
            return self.clip.embed_text(batch.captions).text_encodings
        if batch.text_embed is None:
            raise InputError("These models read text, but the data has none. Give --data with captions.")
        stored = batch.text_embed.to(self.accelerator.device)
        return stored if stored.ndim == 3 else stored[:, None]
