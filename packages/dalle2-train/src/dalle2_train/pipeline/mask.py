"""The file that says which part of an image to inpaint."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dalle2_data.files.images import Frame, fit, open_picture
from diffusion_core.errors import InputError


def read_mask(path: Path, image: Path, size: tuple[int, int]) -> Tensor:
    """(1, height, width), True where `image` is kept, cropped and scaled as that is.

    The file marks what to inpaint by transparency or, if it has none, by white on black.
    """
    mask, (width, height) = open_picture(path, channels=4), open_picture(image).size
    if abs(mask.width * height / (mask.height * width) - 1) > 0.02:
        raise InputError(
            f"The mask {path} is {mask.width} by {mask.height} pixels, but should have the shape of its "
            f"image, {width} by {height}."
        )
    alpha, grey = np.asarray(mask.getchannel("A")), np.asarray(mask.convert("L"))
    hole = alpha < 128 if (alpha < 128).any() else grey >= 128
    # A pixel that is partly in the hole is inpainted, so that no rim of the old content stays.
    keep = torch.tensor(fit(Image.fromarray(hole).convert("L"), Frame.of(size, 1))) < 0.1 * 255
    if keep.all() or not keep.any():
        raise InputError(
            f"The mask {path} marks {'nothing' if keep.all() else 'all'} of the image's middle, which the "
            "model sees. Make the part to inpaint white on black, or transparent."
        )
    return keep
