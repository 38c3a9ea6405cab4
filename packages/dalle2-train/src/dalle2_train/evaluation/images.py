"""Drawing with one stage of a decoder, and turning the result into embeddings or small pictures to keep."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from dalle2_clip_adapters.base import ClipModel
from dalle2_unet.stage import Stage
from diffusion_core.seeds import item_generators

from ..pipeline.image_files import to_pil

LARGEST_SIDE = 256


def to_unit_range(stage: Stage, images: Tensor) -> Tensor:
    return images if stage.config.auto_normalize_img else (images + 1) / 2


def draw_stage(
    stage: Stage, generators: Sequence[torch.Generator], lowres: Tensor | None, **options: Any
) -> Tensor:
    """As `Stage.sample`, but always with pictures in [0, 1]. Only an upsampler sees `lowres`."""
    lowres = lowres if stage.plan.lowres_size else None
    if lowres is not None and not stage.config.auto_normalize_img:
        lowres = lowres * 2 - 1
    own = item_generators(generators, len(generators), stage.unet.device)
    return to_unit_range(stage, stage.sample(generators=own, lowres=lowres, **options)).float()


def embed_pictures(clip: ClipModel, pictures: Tensor) -> Tensor:
    """On the host. Drawn pictures may be out of range, or not finite."""
    return clip.embed_image(pictures.nan_to_num().clamp(0, 1)).image_embed.float().cpu()


def thumbnails(images: Tensor) -> list[Image.Image]:
    pictures = to_pil(images.nan_to_num())
    for picture in pictures:
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE), Image.Resampling.LANCZOS)
    return pictures


def strip(images: Tensor) -> Image.Image:
    """The pictures side by side."""
    pictures = thumbnails(images)
    width, height = pictures[0].size
    row = Image.new(pictures[0].mode, (width * len(pictures), height))
    for column, picture in enumerate(pictures):
        row.paste(picture, (column * width, 0))
    return row
