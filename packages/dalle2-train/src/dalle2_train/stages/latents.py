"""Encoding the training images once, for a Unet that works in a pretrained autoencoder's latents."""

import math
import shutil
from functools import partial
from typing import Any

from torch import Tensor

from dalle2_data import Batch
from dalle2_data.embeddings.store import read_manifest
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_unet.stage import DecoderStage
from diffusion_core.clip import fingerprint

from ..engine import ranks
from ..engine.batches import to_device
from ..layout import LATENTS
from ..sizes import shown
from .session import Session, write_together

_PIXELS_AT_ONCE = 1 << 20


def stored_latents(session: Session, stage: DecoderStage) -> dict[str, Any]:
    """Writes the latents that the run lacks. Returns the readers' keywords that give them in place of images.

    There are none if an image is not the same at each step, or is needed anyway: by an upsampler, which
    degrades it anew, or by the CLIP. A VQGAN of our own is cheap enough to run at each step.
    """
    data, plan, device = session.config.data, stage.plan, session.runtime.device
    varies = data.augmentation and (data.augmentation.crop_scale or data.augmentation.flip_prob)
    needs_images = (
        plan.lowres_size or plan.distilled or data.embeddings == "on_the_fly" or stage.config.channels != 3
    )
    if plan.vae is None or plan.vae.kind != "diffusers-autoencoder" or varies or needs_images:
        return {}
    folder = session.folder / LATENTS
    identity = f"{fingerprint(stage.vae)} {shown(plan.size)} {data.fit} {session.train.fingerprint}"

    def drop_stale() -> None:
        """The autoencoder, the size and the data may change until the Unet has a checkpoint."""
        manifest = read_manifest(folder.as_posix())
        if manifest and manifest.clip_identity != identity:
            shutil.rmtree(folder)

    def encode(batch: Batch) -> tuple[Tensor, None]:
        images = to_device(batch.images, device)
        return stage.encode(images if stage.config.auto_normalize_img else images * 2 - 1).flatten(1), None

    ranks.on_main(drop_stale)
    stage.to(device)
    reading = {"batch_size": max(_PIXELS_AT_ONCE // math.prod(plan.size), 1), "workers": data.workers}
    write = partial(
        write_embeddings, session.train, folder, encode, identity, image_size=plan.size, **reading
    )
    write_together(write, folder, session.runtime, LATENTS if session.config.tracker.console else None)
    return {"image_size": None, "latents": folder}
