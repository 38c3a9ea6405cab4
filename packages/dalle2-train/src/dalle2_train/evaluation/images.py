"""Turning generated images, which may not be finite, into embeddings and thumbnails."""

from PIL import Image
from torch import Tensor

from diffusion_core.clip import Clip

from ..pipeline.image_files import to_pil

LARGEST_SIDE = 256


def embed_images(clip: Clip, images: Tensor) -> Tensor:
    """The embeddings are returned on the CPU."""
    return clip.embed_image(images.nan_to_num().clamp(0, 1)).image_embed.float().cpu()


def thumbnails(images: Tensor) -> list[Image.Image]:
    small = to_pil(images.nan_to_num())
    for image in small:
        image.thumbnail((LARGEST_SIDE, LARGEST_SIDE), Image.Resampling.LANCZOS)
    return small
