"""Operations on padded (batch, length) token ids. None reads a value, so none waits for a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_readable(ids: Tensor) -> bool:
    """Whether there are values, and looking at them neither waits for a GPU nor breaks a compiled graph."""
    return ids.is_cpu and ids.numel() > 0 and not torch.compiler.is_compiling()


def unpadded(ids: Tensor, pad: int = 0) -> Tensor:
    """True up to each row's last token. Only a trailing 0 is padding: elsewhere it is CLIP's "!"."""
    return (ids != pad).flip(1).cumsum(1).flip(1) > 0


def between(ids: Tensor, start: int, end: int) -> Tensor:
    """True on the text itself, whether or not it has its start and end tokens."""
    return unpadded(ids) & (ids != start) & ((ids == end).cumsum(1) == 0)


def frame(ids: Tensor, keep: Tensor, start: int, end: int, length: int) -> Tensor:
    """Rows of `length` ids: the start token, as many of those to `keep` as fit, the end token, zeros."""
    order = (~keep).to(torch.uint8).argsort(dim=1, stable=True)
    packed = (ids * keep).gather(1, order)[:, : length - 2]
    rows = F.pad(F.pad(packed, (1, 0), value=start), (0, length - 1 - packed.shape[1]))
    return rows.scatter(1, keep.sum(1, keepdim=True).clamp(max=length - 2) + 1, end)
